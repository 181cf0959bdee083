// llmx eval: a model's loss on a text, or its accuracy on HellaSwag.
#include <algorithm>
#include <cinttypes>
#include <filesystem>
#include <optional>

#include "llmc/base/error.h"
#include "llmc/data/hellaswag.h"
#include "llmc/formats/logits_file.h"
#include "llmc/infer/evaluate.h"
#include "llmc/infer/loaded_model.h"
#include "llmc/io/progress.h"
#include "tools/engine/commands.h"

namespace llmc {
namespace {

constexpr const char* kUsage =
    R"(usage: llmx eval --model NAME (--text FILE | --hellaswag FILE) [--device cpu|cuda] [options]

Prints the loss, perplexity and bits per byte of a text, or the accuracy on HellaSwag.)";

constexpr int kDefaultContext = 1024;

struct Options {
    ModelFlags model;
    std::string text, hellaswag, logits, choices;
    TextOptions reading;
    int batch = 0, context = 0, stride = 0, limit = 0;
    bool json = false;
};

bool parse_flags(const std::vector<std::string>& arguments, Options& o) {
    CommandLine flags(kUsage);
    o.model.declare(flags);
    flags.section("A text");
    flags.text("--text", "FILE", "the text to score; - is stdin", o.text);
    flags.integer("--context", "tokens in a window; 0 is the model's context, up to 1024", o.context, 0);
    flags.integer("--stride", "tokens from one window to the next; 0 is a whole window", o.stride, 0);
    flags.toggle("--raw", "score the file's bytes as they are, line ends included", o.reading.raw);
    flags.text("--logits", "FILE", "write the logits that predict each token as a NumPy array", o.logits);
    flags.section("HellaSwag");
    flags.text("--hellaswag", "FILE", "its JSON Lines, or llm.c's .bin", o.hellaswag);
    flags.integer("--limit", "score only the first N examples; 0 is all", o.limit, 0);
    flags.text("--choices", "FILE", "write each example's choice and losses as JSON Lines", o.choices);
    flags.section("Both");
    flags.integer("-b --batch --batch-size", "rows to run at once, which does not change the score; 0 chooses", o.batch,
                  0, 1 << 16);
    flags.text("--encoding", "NAME", "of the file, if it is not UTF-8", o.reading.encoding);
    flags.toggle("--json", "print the results as one JSON object", o.json);
    if (!flags.parse(arguments)) return false;

    if (o.text.empty() == o.hellaswag.empty()) fail("give either --text FILE or --hellaswag FILE");
    const std::vector<const char*> of_text = {"--context", "--stride", "--raw", "--logits"};
    const std::vector<const char*> of_hellaswag = {"--limit", "--choices"};
    for (const char* flag : o.text.empty() ? of_text : of_hellaswag) {
        if (flags.given(flag)) fail("%s goes with %s", flag, o.text.empty() ? "--text" : "--hellaswag");
    }
    return true;
}

// Enough rows of T to keep the device busy, within its memory.
int choose_batch(const Options& o, const ModelConfig& config, int T) {
    if (o.batch > 0) return o.batch;
    BatchPlan plan;
    plan.T = T;
    plan.B = std::max(1, (device::info().backend == "cpu" ? 2048 : 16384) / T);
    while (plan.B > 1 && memory_needed(config, plan) > device::free_bytes() / 4 * 3) plan.B /= 2;
    return plan.B;
}

void report(const Json& results, bool json) {
    if (json) return static_cast<void>(std::puts(results.dump().c_str()));
    for (const Json& result : results.members()) {
        std::string name = result.key();
        std::replace(name.begin(), name.end(), '_', ' ');
        if (result.is_integer()) {
            std::printf("%-14s %" PRId64 "\n", name.c_str(), result.integer());
        } else {
            std::printf("%-14s %.4f\n", name.c_str(), result.number());
        }
    }
}

Windows choose_windows(const Options& o, const ModelConfig& config, int64_t targets) {
    if (o.context > config.max_seq_len) fail("--context %d is more than the model's %d", o.context, config.max_seq_len);
    const int context = o.context > 0 ? o.context : std::min(config.max_seq_len, kDefaultContext);
    if (o.stride > context) fail("--stride %d would skip tokens, as a window has %d", o.stride, context);
    return {static_cast<int>(std::min<int64_t>(context, targets)), o.stride > 0 ? o.stride : context};
}

Json evaluate_text(const Options& o, LoadedModel& loaded) {
    const ModelConfig& config = loaded.config();
    const std::string text = read_text(o.text, o.reading);
    std::vector<int> tokens = loaded.tokenizer().encode(text);
    if (tokens.empty()) fail("%s holds no text", o.text.c_str());
    const auto count = static_cast<int64_t>(tokens.size());
    tokens.insert(tokens.begin(), loaded.start_token());

    std::optional<LogitsFile> logits;
    std::function<void(const float*, int64_t)> keep_logits;
    if (!o.logits.empty()) {
        logits.emplace(o.logits, config.vocab_size);
        keep_logits = [&](const float* values, int64_t rows) { logits->append(values, rows); };
    }
    const Windows windows = choose_windows(o, config, count);
    BatchPlan plan;
    plan.T = windows.T;
    plan.B = static_cast<int>(std::min<int64_t>(choose_batch(o, config, windows.T), windows.count(count)));
    Model& model = loaded.load(memory_needed(config, plan), "Lower --batch or --context");
    Progress progress("tokens", count);
    const double nats = text_loss(
        model, tokens, windows, plan.B, [&](int64_t done) { progress.update(done); }, keep_logits);
    if (!std::isfinite(nats)) fail("the loss is not finite: the model's weights are damaged");
    if (logits) logits->commit();

    const double loss = nats / static_cast<double>(count);
    return Json::object()
        .set("tokens", count)
        .set("bytes", text.size())
        .set("loss", loss)
        .set("perplexity", std::exp(loss))
        .set("bits_per_byte", nats / std::log(2.0) / static_cast<double>(text.size()));
}

bool is_choices_file(const std::string& path) {
    int used = 0;
    std::sscanf(first_bytes(path, 64).c_str(), R"({"choice":%*9d,"label":%*9d,"losses":[%n)", &used);
    return used > 0;
}

Json evaluate_hellaswag(const Options& o, LoadedModel& loaded) {
    const ModelConfig& config = loaded.config();
    std::vector<EvalExample> examples = std::filesystem::path(o.hellaswag).extension() == ".bin"
                                            ? read_eval_file(o.hellaswag, config.vocab_size)
                                            : read_hellaswag(o.hellaswag, loaded.tokenizer(), o.reading);
    if (o.limit > 0 && examples.size() > static_cast<size_t>(o.limit)) examples.resize(o.limit);
    int64_t endings = 0;
    for (const EvalExample& example : examples) endings += static_cast<int64_t>(example.endings.size());
    std::optional<OutputFile> choices;
    if (!o.choices.empty()) choices.emplace(o.choices);

    const int T = choice_plan(config, examples, 1).T;
    const auto batch = static_cast<int>(std::min<int64_t>(choose_batch(o, config, T), endings));
    Model& model = loaded.load(memory_needed(config, choice_plan(config, examples, batch)), "Lower --batch");
    Progress progress("endings", endings);
    const ChoiceScore score = choice_score(model, examples, batch, [&](int64_t done) { progress.update(done); });
    progress.clear();
    if (score.truncated > 0) {
        std::fprintf(stderr, "%d examples are longer than the model's context, and were scored without their start\n",
                     score.truncated);
    }
    for (size_t i = 0; i < examples.size(); i++) {
        const std::vector<float>& losses = score.ending_losses[i];
        if (!std::all_of(losses.begin(), losses.end(), [](float loss) { return std::isfinite(loss); })) {
            fail("a loss of example %zu is not finite: the model's weights are damaged", i + 1);
        }
        if (!choices) continue;
        Json row = Json::object().set("choice", score.predictions[i]).set("label", examples[i].label);
        choices->write(row.set("losses", Json::array(losses)).dump() + "\n");
    }
    if (choices) choices->commit();
    return Json::object()
        .set("examples", score.total())
        .set("correct", score.correct)
        .set("accuracy", score.accuracy());
}

}  // namespace

int eval_command(const std::vector<std::string>& arguments) {
    Options o;
    if (!parse_flags(arguments, o)) return 0;
    LoadedModel loaded(o.model);
    const OutputCheck outputs = loaded.output_check({o.text, o.hellaswag});
    if (!o.logits.empty()) o.logits = outputs.file("--logits", o.logits, is_logits_file);
    if (!o.choices.empty()) o.choices = outputs.file("--choices", o.choices, is_choices_file);
    report(o.text.empty() ? evaluate_hellaswag(o, loaded) : evaluate_text(o, loaded), o.json);
    return 0;
}

}  // namespace llmc
