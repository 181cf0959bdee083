#include "llmc/infer/loaded_model.h"

#include "llmc/base/error.h"
#include "llmc/io/progress.h"

namespace llmc {
namespace {

ModelSource open_on_device(const ModelFlags& flags) {
    if (flags.model.empty()) fail("--model is needed: a file, a folder, or a hub name such as openai-community/gpt2");
    device::Options options;
    options.threads = flags.threads;
    options.tf32 = false;
    device::open(options);
    return open_model(flags.model);
}

constexpr int64_t kUncounted = 256 << 20;  // a GPU's workspaces, graphs and kernels

int64_t bytes_for(const ModelConfig& config, WeightFormat format, const DecoderPlan& plan) {
    return static_cast<int64_t>(memory_needed(config, plan)) + bytes_added_by_packing(config, format, plan.pass_rows);
}

}  // namespace

std::vector<std::pair<std::string, WeightFormat>> weight_formats() {
    using Format = WeightFormat;
    return {{"native", Format::Native}, {"bf16", Format::BF16}, {"int8", Format::Int8}, {"int4", Format::Int4}};
}

void ModelFlags::declare(CommandLine& command_line) {
    command_line.section("Model");
    command_line.text("-m --model", "NAME", "an llm.c .bin, a run's folder, a Hugging Face folder, or a hub name",
                      model);
    command_line.text("--tokenizer", "NAME", "a tokenizer to use instead of the model's own", tokenizer);
    command_line.on_repeat(CommandLine::Repeat::kRefused, {"--model", "--tokenizer"});
    command_line.choice<WeightFormat>("--weights",
                                      "how matrices are held; native is fp32 on the CPU and the build's type on a GPU",
                                      weights, weight_formats());
    command_line.integer("--threads", "CPU threads; 0 is one per core", threads, 0, 4096);
}

DecoderPlan with_pass_that_fits(const ModelConfig& config, WeightFormat format, DecoderPlan plan, int64_t free) {
    while (plan.pass_rows > kMostRowsPacked && bytes_for(config, format, plan) + kUncounted > free)
        plan.pass_rows = std::max(plan.pass_rows / 2, kMostRowsPacked);
    return plan;
}

DecoderPlan with_pages(const ModelConfig& config, WeightFormat format, DecoderPlan plan, int64_t tokens) {
    const bool on_gpu = device::info().backend != "cpu";
    const auto with = [&](int64_t pages) {
        DecoderPlan sized = plan;
        sized.pages = static_cast<int>(pages);
        sized.capacity = static_cast<int>(std::min<int64_t>(plan.capacity, pages * kPagePositions));
        return sized;
    };
    if (tokens > 0) return with(ceil_div(tokens, kPagePositions));

    const auto free = static_cast<int64_t>(device::free_bytes());
    const auto needed = [&](int64_t pages) { return bytes_for(config, format, with(pages)); };
    const int64_t spare = free - needed(1), limit = free - (on_gpu ? std::max(spare / 10, kUncounted) : spare / 2);
    int64_t fits = 1, too_many = std::min<int64_t>(int64_t{plan.slots} * plan.pages_per_slot(), INT32_MAX - 1) + 1;
    while (too_many - fits > 1) {
        const int64_t middle = (fits + too_many) / 2;
        (needed(middle) <= limit ? fits : too_many) = middle;
    }
    return with(fits);
}

LoadedModel::LoadedModel(const ModelFlags& flags)
    : format_(flags.weights),
      source_(open_on_device(flags)),
      tokenizer_(model_tokenizer(source_, flags.tokenizer)),
      stop_tokens_(source_.generation.stop_tokens()) {
    if (tokenizer_.end_of_text() >= 0) stop_tokens_.push_back(tokenizer_.end_of_text());
}

int LoadedModel::start_token() const {
    if (tokenizer_.begin_of_text() >= 0) return tokenizer_.begin_of_text();
    if (tokenizer_.end_of_text() >= 0) return tokenizer_.end_of_text();
    for (const int id : stop_tokens_) {
        if (id >= 0 && id < config().vocab_size) return id;
    }
    fail("%s names no end-of-text token, so there is none to start a text from", tokenizer_.source().c_str());
}

std::vector<int> LoadedModel::encode_prompt(std::string_view text) const {
    std::vector<int> ids = tokenizer_.encode_prompt(text);
    if (ids.empty()) ids.push_back(start_token());
    return ids;
}

LogitsProcessors LoadedModel::suggested_processors() const {
    LogitsProcessors processors;
    for (const char* name : {"repetition_penalty", "min_p"}) {
        if (const Json* value = generation().values.find(name)) processors.read(name, *value, config().vocab_size);
    }
    return processors;
}

Request LoadedModel::chat_settings(const SamplingRule& otherwise) const {
    Request request;
    request.rule = generation().has_sampling() ? generation().sampling({}) : otherwise;
    request.processors = suggested_processors();
    request.starts_text = true;
    request.stop_tokens = stop_tokens_;
    request.stop_strings = generation().stop_strings();
    return request;
}

OutputCheck LoadedModel::output_check(const std::vector<std::string>& inputs) const {
    OutputCheck check;
    for (const std::string& path : {source_.path, tokenizer_.source()}) check.add_input(path);
    for (const std::string& path : inputs) check.add_input(path);
    return check;
}

Model& LoadedModel::load(DecoderPlan& plan, const char* advice) {
    if (plan.pages == 0)
        plan = with_pass_that_fits(config(), format_, plan, static_cast<int64_t>(device::free_bytes()));
    return load(memory_needed(config(), plan), advice, plan.pass_rows);
}

Model& LoadedModel::load(size_t bytes_needed, const char* advice, int pass_rows) {
    bytes_needed += bytes_added_by_packing(config(), format_, pass_rows);
    if (const size_t free = device::free_bytes(); bytes_needed > free) {
        fail("this needs %s of memory, and %s has %s free. %s", format_bytes(bytes_needed).c_str(),
             device::info().name.c_str(), format_bytes(free).c_str(), advice);
    }
    model_ = load_packed(requiring_finite(source_.weights, source_.path), format_);
    return *model_;
}

}  // namespace llmc
