// The settings by which a GGUF file tells llama.cpp how to turn text into ids, and how to draw and end new text.
#pragma once

#include "llmc/formats/generation_config.h"
#include "llmc/formats/gguf.h"
#include "llmc/text/tokenizer.h"

namespace llmc {

// V is the model's vocabulary. What llama.cpp would do otherwise than the model says is an Error or gets a notice.
void describe_tokenizer(GgufWriter& gguf, const Tokenizer& tokenizer, const GenerationConfig& generation, int V);
void describe_sampling(GgufWriter& gguf, const GenerationConfig& generation);

}  // namespace llmc
