// Hub names where a path may stand. Unlike model_source.h this needs no back end, so `prepare` and `tokenize` use it.
#pragma once

#include <string>

#include "llmc/store/hub.h"

namespace llmc {

// OWNER/NAME for that or a short name such as gpt2. Empty for what is meant as a path, so that a mistyped one is not
// sent to the hub.
std::string hub_name_for(const std::string& name);

// Fetches every file that has a say in the tokenizer.
void fetch_tokenizer(HubSnapshot& snapshot);

// The path for any --tokenizer. A hub name is downloaded first; anything else comes back as it is.
std::string locate_tokenizer(const std::string& name);

}  // namespace llmc
