// The path of llmc/store/model_source.h in 0.1, where a program that uses Generator finds open_model.
#pragma once

#include "llmc/store/model_source.h"
