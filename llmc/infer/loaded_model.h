// What the commands that run a trained model share: their flags, and the steps from a name to weights on the device.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "llmc/infer/generator.h"
#include "llmc/io/command_line.h"
#include "llmc/io/output_check.h"
#include "llmc/store/model_source.h"

namespace llmc {

// Not tuned. A cache for all of a long context would take more memory than the model.
constexpr int kUsualChatContext = 8192;
// For a model that suggests nothing. They are the settings of the trainer's samples.
constexpr SamplingRule kPlainChatSampling{0.7f, 40};

// As users name them.
std::vector<std::pair<std::string, WeightFormat>> weight_formats();

struct ModelFlags {
    std::string model, tokenizer;
    WeightFormat weights = WeightFormat::Native;
    int threads = 0;

    void declare(CommandLine& command_line);
};

// The plan with a paged cache of so many tokens. For 0, that is what its slots can fill, as far as the free memory
// goes: all but a tenth on a GPU, and half on a CPU. The capacity is lowered to what the pages hold.
DecoderPlan with_pages(const ModelConfig& config, WeightFormat format, DecoderPlan plan, int64_t tokens = 0);
// The plan with the largest pass that fits in `free` bytes, or else with a small one. Smaller passes read prompts more
// slowly.
DecoderPlan with_pass_that_fits(const ModelConfig& config, WeightFormat format, DecoderPlan plan, int64_t free);

// Construction opens the files and the device, so that a caller can check its input before the slow `load`.
class LoadedModel {
  public:
    explicit LoadedModel(const ModelFlags& flags);

    const ModelConfig& config() const { return source_.weights.config; }
    const Tokenizer& tokenizer() const { return tokenizer_; }  // its config() has the chat templates
    const GenerationConfig& generation() const { return source_.generation; }
    const std::vector<int>& stop_tokens() const { return stop_tokens_; }
    // What comes before a text: the begin-of-text token if the tokenizer adds one, or else end-of-text.
    int start_token() const;
    // Tokenizer::encode_prompt, but an empty text becomes the start token.
    std::vector<int> encode_prompt(std::string_view text) const;

    // Those of them that transformers has, as the model's settings give them.
    LogitsProcessors suggested_processors() const;
    // The stops and the sampling that the model suggests, or `otherwise` if it suggests no sampling at all.
    Request chat_settings(const SamplingRule& otherwise) const;

    // A check of outputs that knows the model's files, and these others, as inputs.
    OutputCheck output_check(const std::vector<std::string>& inputs) const;

    // `bytes_needed` is memory_needed for the caller's plan. If the device has less, the Error ends with `advice`.
    Model& load(size_t bytes_needed, const char* advice, int pass_rows = INT32_MAX);
    // The same for a Decoder. A plan without pages first gets smaller passes, if it fits only so.
    Model& load(DecoderPlan& plan, const char* advice);

  private:
    const WeightFormat format_;
    const ModelSource source_;
    const Tokenizer tokenizer_;
    std::vector<int> stop_tokens_;
    std::unique_ptr<Model> model_;
};

}  // namespace llmc
