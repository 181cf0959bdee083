// llmx eval: a model's loss on a text, or its accuracy on HellaSwag.
#include <algorithm>
#include <cinttypes>
#include <filesystem>
#include <optional>

#include "llmc/base/error.h"
#include "llmc/data/corpus.h"
#include "llmc/data/hellaswag.h"
#include "llmc/formats/logits_file.h"
#include "llmc/infer/evaluate.h"
#include "llmc/infer/loaded_model.h"
#include "llmc/io/progress.h"
#include "llmc/io/utf8_stream.h"
#include "tools/engine/commands.h"

namespace llmc {
namespace {

constexpr const char* kUsage =
    R"(usage: llmx eval --model NAME (--text INPUT | --hellaswag FILE) [--device cpu|cuda] [options]

Prints the loss, perplexity and bits per byte of a text, or the accuracy on HellaSwag.
An INPUT is whatever `llmx prepare` reads.)";

constexpr int kDefaultContext = 1024;

struct Options {
    ModelFlags model;
    std::string hellaswag, logits, choices;
    std::vector<std::string> text;
    ReadingOptions reading;
    int batch = 0, context = 0, stride = 0, limit = 0;
    bool json = false;
};

bool is_eval_file(const std::string& path) { return std::filesystem::path(path).extension() == ".bin"; }

bool parse_flags(const std::vector<std::string>& arguments, Options& o) {
    CommandLine flags(kUsage);
    o.model.declare(flags);
    flags.section("A text");
    flags.custom("--text", "INPUT", "what to score; - is stdin; may be repeated", "",
                 [&](const auto&, const auto& value) { o.text.push_back(value); });
    flags.integer("--context", "tokens in a window; 0 is the model's context, up to 1024", o.context, 0);
    flags.integer("--stride", "tokens from one window to the next; 0 is a whole window", o.stride, 0);
    flags.text("--logits", "FILE", "write the logits that predict each token as a NumPy array", o.logits);
    flags.section("HellaSwag");
    flags.text("--hellaswag", "FILE", "its rows, or llm.c's .bin", o.hellaswag);
    flags.integer("--limit", "score only the first N examples; 0 is all", o.limit, 0);
    flags.text("--choices", "FILE", "write each example's choice and losses as JSON Lines", o.choices);
    flags.section("Both");
    flags.integer("-b --batch --batch-size", "rows to run at once, which does not change the score; 0 chooses", o.batch,
                  0, 1 << 16);
    flags.toggle("--json", "print the results as one JSON object", o.json);
    flags.section("Reading");
    declare_reading_flags(flags, o.reading);
    flags.on_repeat(CommandLine::Repeat::kAdds, {"--text"});
    flags.on_repeat(CommandLine::Repeat::kRefused, {"--hellaswag"});
    if (!flags.parse(arguments)) return false;

    const bool has_text = !o.text.empty();
    if (has_text != o.hellaswag.empty()) fail("give either --text FILE or --hellaswag FILE");
    const std::vector<const char*> of_text = {"--context", "--stride", "--raw",    "--logits",
                                              "--split",   "--field",  "--special"};
    const std::vector<const char*> of_hellaswag = {"--limit", "--choices"};
    for (const char* flag : has_text ? of_hellaswag : of_text) {
        if (flags.given(flag)) fail("%s goes with %s", flag, has_text ? "--hellaswag" : "--text");
    }
    if (const char* flag = is_eval_file(o.hellaswag) ? given_reading_flag(flags) : nullptr) {
        fail("%s says how to read rows, and %s holds tokens", flag, o.hellaswag.c_str());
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

// A tokenizer may end with added tokens for which the model has no rows.
void require_rows(const std::vector<int>& ids, const LoadedModel& loaded) {
    const int V = loaded.config().vocab_size;
    for (const int id : ids) {
        if (id < V) continue;
        fail("the text has %s, which is the id %d; the model has %d tokens",
             quote(loaded.tokenizer().token_bytes(id)).c_str(), id, V);
    }
}

struct Documents {
    std::vector<ScoredText> texts;
    int64_t bytes = 0, skipped_rows = 0;
};

// Of a pair only the completion is scored, as in training; both parts are encoded as generation would meet them.
Documents read_documents(const Options& o, const LoadedModel& loaded) {
    const ReadingOptions& reading = o.reading;
    Documents read;
    const Tokenizer& tokenizer = loaded.tokenizer();
    Encoder as_text(tokenizer), with_special(tokenizer, SpecialTokens::kRecognise);
    int read_as_text = -1;
    const auto add = [&](std::string_view text, Part part) {
        if (part == Part::kPrompt) {
            const std::vector<int> ids = loaded.encode_prompt(text);
            return read.texts.push_back({ids, static_cast<int64_t>(ids.size())});
        }
        if (part == Part::kDocument) read.texts.emplace_back();
        std::vector<int>& ids = read.texts.back().tokens;
        const bool special = part == Part::kCompletion || reading.special;
        (special ? with_special : as_text).encode(text, ids, what_precedes(part));
        if (!special && read_as_text < 0) read_as_text = tokenizer.first_special_in(text);
        if (part == Part::kDocument) ids = opened_with(loaded.start_token(), std::move(ids));
        read.bytes += static_cast<int64_t>(text.size());
    };
    Corpus corpus(reading, o.text, {}, DocumentSplit::kFile);
    corpus.read("reading", with_special, [&](const TextBatch& batch) { batch.for_each_piece(reading.field, add); });
    for (const ScoredText& text : read.texts) require_rows(text.tokens, loaded);
    tokenizer.note_read_as_text(read_as_text, o.text.size() == 1 ? o.text[0] : "the text");
    read.skipped_rows = corpus.report();
    note_unused_flags(reading, corpus.formats());
    return read;
}

Json evaluate_text(const Options& o, LoadedModel& loaded) {
    const ModelConfig& config = loaded.config();
    const Documents documents = read_documents(o, loaded);
    int64_t count = 0, longest = 0;
    for (const ScoredText& text : documents.texts) {
        count += text.scored();
        longest = std::max(longest, static_cast<int64_t>(text.tokens.size()) - 1);
    }
    if (count == 0) fail("%s holds no text", o.text.size() == 1 ? o.text[0].c_str() : "--text");

    std::optional<LogitsFile> logits;
    std::function<void(const float*, int64_t)> keep_logits;
    if (!o.logits.empty()) {
        logits.emplace(o.logits, config.vocab_size);
        keep_logits = [&](const float* values, int64_t rows) { logits->append(values, rows); };
    }
    const Windows windows = choose_windows(o, config, longest);
    int64_t rows = 0;
    for (const ScoredText& text : documents.texts) rows += windows.count(static_cast<int64_t>(text.tokens.size()) - 1);
    BatchPlan plan;
    plan.T = windows.T;
    plan.B = static_cast<int>(std::min<int64_t>(choose_batch(o, config, windows.T), rows));
    Model& model = loaded.load(memory_needed(config, plan), "Lower --batch or --context");
    Progress progress("tokens", count);
    const double nats = text_loss(
        model, documents.texts, windows, plan.B, [&](int64_t done) { progress.update(done); }, keep_logits);
    if (!std::isfinite(nats)) fail("the loss is not finite: the model's weights are damaged");
    if (logits) logits->commit();

    const double loss = nats / static_cast<double>(count);
    Json results = Json::object().set("tokens", count).set("bytes", documents.bytes);
    results.set("loss", loss).set("perplexity", std::exp(loss));
    results.set("bits_per_byte", nats / std::log(2.0) / static_cast<double>(documents.bytes));
    if (documents.texts.size() > 1) results.set("documents", documents.texts.size());
    if (o.reading.skip_bad_rows) results.set("skipped_rows", documents.skipped_rows);
    return results;
}

bool is_choices_file(const std::string& path) {
    int used = 0;
    std::sscanf(first_bytes(path, 64).c_str(), R"({"choice":%*9d,"label":%*9d,"losses":[%n)", &used);
    return used > 0;
}

Json evaluate_hellaswag(const Options& o, LoadedModel& loaded) {
    const ModelConfig& config = loaded.config();
    std::vector<EvalExample> examples = is_eval_file(o.hellaswag)
                                            ? read_eval_file(o.hellaswag, config.vocab_size)
                                            : read_hellaswag(o.hellaswag, loaded.tokenizer(), o.reading);
    if (o.limit > 0 && examples.size() > static_cast<size_t>(o.limit)) examples.resize(o.limit);
    for (const EvalExample& example : examples) {
        require_rows(example.context, loaded);
        for (const std::vector<int>& ending : example.endings) require_rows(ending, loaded);
    }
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
    OutputCheck outputs = loaded.output_check({o.hellaswag});
    for (const std::string& input : o.text) outputs.add_input(input);
    if (!o.logits.empty()) o.logits = outputs.file("--logits", o.logits, is_logits_file);
    if (!o.choices.empty()) o.choices = outputs.file("--choices", o.choices, is_choices_file);
    report(o.text.empty() ? evaluate_hellaswag(o, loaded) : evaluate_text(o, loaded), o.json);
    return 0;
}

}  // namespace llmc
