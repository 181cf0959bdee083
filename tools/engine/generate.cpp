// llmx generate: continues one prompt, or a file of them.
#include <unistd.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/data/reading.h"
#include "llmc/formats/logits_file.h"
#include "llmc/infer/prompt_file.h"
#include "llmc/infer/speed_report.h"
#include "llmc/io/progress.h"
#include "llmc/io/standard_streams.h"
#include "llmc/text/tokenizer_config.h"
#include "tools/engine/commands.h"
#include "tools/engine/sampling_flags.h"

namespace llmc {
namespace {

constexpr const char* kUsage =
    R"(usage: llmx generate --model NAME [--prompt TEXT | --prompts FILE] [--device cpu|cuda] [options]

Prints the continuation on stdout as it is made, and the speed on stderr.)";

enum class Settings { Auto, Model, None };

struct Options {
    ModelFlags model;
    std::string prompt, prompt_file, prompts, logits;
    InputOptions reading;
    Request request;
    int64_t seed = 1337;
    int batch = 0;
    bool ids = false, ignore_eot = false;
    Settings settings = Settings::Auto;
    std::set<std::string> typed;  // of the flags that a model's settings may stand in for
};

bool parse_flags(const std::vector<std::string>& arguments, Options& o) {
    CommandLine flags(kUsage);
    o.model.declare(flags);
    flags.section("Input");
    flags.text("-p --prompt", "TEXT", "the text to continue; without one, the model starts a new text", o.prompt);
    flags.text("--prompt-file", "FILE", "take the prompt from a file; - is stdin", o.prompt_file);
    flags.text("--prompts", "FILE", "rows with a \"prompt\" each, answered as JSON Lines; - is stdin", o.prompts);
    declare_input_flags(flags, o.reading);
    flags.integer("-b --batch", "prompts to run at once; 0 chooses", o.batch, 0, 4096);
    declare_sampling_flags(flags, o.request, o.seed);
    flags.choice<Settings>("--generation-config", "take defaults from the model; auto: those of train --text",
                           o.settings,
                           {{"auto", Settings::Auto}, {"model", Settings::Model}, {"none", Settings::None}});
    flags.section("Stopping");
    flags.integer("-n --max-tokens", "the most new tokens", o.request.max_tokens, 0);
    declare_stop_flag(flags, o.request);
    flags.toggle("--ignore-eot", "go on past end-of-text", o.ignore_eot);
    flags.toggle("--slide", "when the context is full, forget its older half and go on", o.request.slide);
    flags.section("Output");
    flags.toggle("--ids", "print the new ids, separated by spaces; with --prompts, add them to each row", o.ids);
    flags.text("--logits", "FILE", "write the logits of each new token as a NumPy array", o.logits);
    flags.on_repeat(CommandLine::Repeat::kRefused, {"--prompt", "--prompt-file", "--prompts"});
    if (!flags.parse(arguments)) return false;

    if (flags.given("--prompt") + flags.given("--prompt-file") + flags.given("--prompts") > 1) {
        fail("give only one of --prompt, --prompt-file and --prompts");
    }
    for (const auto& [flag, path] : {std::pair{"--prompt-file", o.prompt_file}, std::pair{"--prompts", o.prompts}}) {
        if (flags.given(flag) && path.empty()) fail("%s needs a file's name", flag);
    }
    for (const char* flag : {"--temperature", "--top-k", "--top-p", "--max-tokens", "--stop"}) {
        if (flags.given(flag)) o.typed.insert(flag);
    }
    for (const ProcessorField& field : kProcessorFields) {
        if (flags.given(field.flag)) o.typed.insert(field.flag);
    }
    for (const char* flag : {"--format", "--no-quoting", "--skip-bad-rows"}) {
        if (flags.given(flag) && o.prompts.empty()) fail("%s goes with --prompts", flag);
    }
    if (flags.given("--encoding") && o.prompts.empty() && o.prompt_file.empty()) {
        fail("--encoding goes with --prompt-file or --prompts");
    }
    o.request.rule.rng = rng_from_seed(o.seed);
    o.request.keep_logits = !o.logits.empty();
    return true;
}

std::vector<PromptRow> read_rows(const Options& o, const LoadedModel& model) {
    Request request = o.request;
    request.processors.check(model.config().vocab_size);
    if (!o.ignore_eot) request.stop_tokens = model.stop_tokens();
    if (!o.prompts.empty()) return read_prompt_file(o.prompts, o.reading, model, request);

    request.prompt = model.encode_prompt(o.prompt_file.empty() ? o.prompt : read_text(o.prompt_file, o.reading.text));
    const int context = model.config().max_seq_len;
    if (request.prompt.size() > static_cast<size_t>(context)) {
        const std::string problem =
            format("the prompt has %zu tokens, and the model's context holds %d", request.prompt.size(), context);
        if (!request.slide) fail("%s. Shorten it, or pass --slide to use its end", problem.c_str());
        std::fprintf(stderr, "%s; using its end\n", problem.c_str());
    }
    check_request(request, model.config(), context);
    return {{Json(), request}};
}

// A prompt with a special token in it was probably written in the template's form.
void point_to_chat(const Tokenizer& tokenizer, const std::vector<int>& prompt) {
    const auto is_special = [&](int id) { return id != tokenizer.begin_of_text() && tokenizer.is_special(id); };
    if (tokenizer.config().chat_templates.empty() || std::any_of(prompt.begin(), prompt.end(), is_special)) return;
    notice("this is a chat model, and generate continues the text as it is; llmx chat applies its template");
}

// Settings that change what transformers draws, with the value at which each does nothing.
void note_unimplemented(const Json& settings) {
    constexpr std::pair<const char*, double> kNeutral[] = {{"typical_p", 1},       {"epsilon_cutoff", 0},
                                                           {"eta_cutoff", 0},      {"no_repeat_ngram_size", 0},
                                                           {"num_beams", 1},       {"min_length", 0},
                                                           {"min_new_tokens", 0},  {"bad_words_ids", 0},
                                                           {"suppress_tokens", 0}, {"begin_suppress_tokens", 0},
                                                           {"sequence_bias", 0}};
    for (const auto& [key, neutral] : kNeutral) {
        const Json* value = settings.find(key);
        if (value == nullptr || (value->is_number() && value->number() == neutral)) continue;
        notice("the model's %s is not applied: generate does not implement it", key);
    }
}

// The model's settings fill in what neither a flag nor the row gives. Unasked, its sampling counts only where none is
// given at all, so that --temperature alone keeps meaning no top-k and no top-p.
void follow_model(const Options& o, const LoadedModel& model, std::vector<PromptRow>& rows) {
    const GenerationConfig& generation = model.generation();
    const Json& settings = generation.values;
    const bool follows = o.settings == Settings::Model || (o.settings == Settings::Auto && generation.is_default);
    if (o.settings == Settings::None) return;
    if (follows) note_unimplemented(settings);
    const LogitsProcessors suggested = follows ? model.suggested_processors() : LogitsProcessors();
    for (PromptRow& row : rows) {
        const auto is_open = [&](const char* flag, const char* field) {
            return o.typed.count(flag) == 0 && row.own_settings.count(field) == 0;
        };
        const bool temperature = is_open("--temperature", "temperature"), top_k = is_open("--top-k", "top_k"),
                   top_p = is_open("--top-p", "top_p");
        const bool samples =
            generation.has_sampling() && (o.settings == Settings::Model || (temperature && top_k && top_p));
        if (!follows) {
            if (samples) notice_once("the model suggests sampling settings, which --generation-config model would use");
            continue;
        }
        Request& request = row.request;
        if (samples) {
            const SamplingRule rule = generation.sampling({});
            if (temperature) request.rule.temperature = rule.temperature;
            if (top_k) request.rule.top_k = rule.top_k;
            if (top_p) request.rule.top_p = rule.top_p;
            if (o.settings == Settings::Auto) {
                notice_once(format("using the model's own --temperature %g --top-k %d --top-p %g", rule.temperature,
                                   rule.top_k, rule.top_p));
            }
        }
        for (const ProcessorField& field : kProcessorFields) {
            if (is_open(field.flag, field.name)) request.processors.*field.member = suggested.*field.member;
        }
        if (is_open("--max-tokens", "max_tokens")) {
            request.max_tokens =
                static_cast<int>(settings.integer_or("max_new_tokens", request.max_tokens, 0, INT32_MAX));
        }
        if (is_open("--stop", "stop")) request.stop_strings = generation.stop_strings();
    }
}

// No more cache than the rows can fill, and for several rows no more pages than fit.
DecoderPlan plan_for(const std::vector<PromptRow>& rows, const ModelConfig& config, WeightFormat weights, int batch) {
    int64_t positions = 0;
    for (const PromptRow& row : rows) positions = std::max(positions, positions_wanted(row.request));
    const int wanted = batch > 0 ? batch : device::info().backend == "cpu" ? 16 : 64;
    const DecoderPlan plan{static_cast<int>(std::min<size_t>(wanted, rows.size())),
                           static_cast<int>(std::min<int64_t>(positions, config.max_seq_len))};
    if (plan.slots == 1) return plan;
    // Pages let prompts share passes and prefixes. If even one sequence does not fit, loading says so.
    DecoderPlan paged = with_pages(config, weights, plan);
    paged.capacity = plan.capacity, paged.pages = std::max(paged.pages, plan.pages_per_slot());
    return paged;
}

using KeepLogits = std::function<void(const Update&)>;

void stream_one(Generator& generator, bool ids, const KeepLogits& keep_logits) {
    const bool terminal = ::isatty(STDOUT_FILENO) != 0;
    const char* separator = "";
    while (!generator.idle()) {
        const Update update = generator.step().at(0);
        std::string shown;
        if (ids) {
            for (const int id : update.tokens) shown += std::exchange(separator, " ") + std::to_string(id);
        } else {
            shown = terminal ? to_valid_utf8(update.text, Controls::kEscape) : update.text;
        }
        print(update.finish != Finish::NotYet && (ids || terminal) ? shown + "\n" : shown);
        keep_logits(update);
        if (update.finish == Finish::ContextFull) {
            std::fputs("stopped because the model's context is full; --slide goes on past it\n", stderr);
        } else if (update.finish == Finish::EndOfText && terminal) {  // a model of short paragraphs may stop at once
            std::fputs("stopped because the model ended its text; --ignore-eot goes on past that\n", stderr);
        }
    }
}

// Rows end in any order, and each is printed once all before it have been.
void answer_rows(Generator& generator, const std::vector<PromptRow>& rows, bool ids, const KeepLogits& keep_logits) {
    Progress progress("prompts", static_cast<int64_t>(rows.size()));
    std::map<int64_t, Update> wholes;
    int64_t printed = 0;
    while (!generator.idle()) {
        for (const Update& update : generator.step()) {
            Update& whole = wholes[update.request];
            whole.tokens.insert(whole.tokens.end(), update.tokens.begin(), update.tokens.end());
            whole.logits.insert(whole.logits.end(), update.logits.begin(), update.logits.end());
            whole.text += update.text;
            whole.finish = update.finish;
        }
        for (; wholes[printed].finish != Finish::NotYet; wholes.erase(printed++)) {
            progress.clear();
            print(result_line(rows[printed], wholes[printed], ids));
            keep_logits(wholes[printed]);
        }
        progress.update(printed);
    }
}

}  // namespace

int generate_command(const std::vector<std::string>& arguments) {
    Options o;
    if (!parse_flags(arguments, o)) return 0;
    LoadedModel loaded(o.model);
    const ModelConfig& config = loaded.config();
    const OutputCheck outputs = loaded.output_check({o.prompt_file, o.prompts});
    if (!o.logits.empty()) o.logits = outputs.file("--logits", o.logits, is_logits_file);
    std::vector<PromptRow> rows = read_rows(o, loaded);
    point_to_chat(loaded.tokenizer(), rows[0].request.prompt);
    follow_model(o, loaded, rows);
    std::optional<LogitsFile> logits;
    if (!o.logits.empty()) logits.emplace(o.logits, config.vocab_size);
    const KeepLogits keep_logits = [&](const Update& update) {
        if (logits) logits->append(update.logits.data(), static_cast<int64_t>(update.tokens.size()));
    };

    DecoderPlan plan = plan_for(rows, config, o.model.weights, o.batch);
    const Model& model = loaded.load(plan, "Lower --batch or --max-tokens");
    Generator generator(model, loaded.tokenizer(), plan);
    if (device::info().backend != "cpu") generator.warm_up();
    for (const PromptRow& row : rows) generator.submit(row.request);
    if (o.prompts.empty()) {
        stream_one(generator, o.ids, keep_logits);
    } else {
        answer_rows(generator, rows, o.ids, keep_logits);
    }
    if (logits) logits->commit();
    std::fprintf(stderr, "%s\n", speed_report(generator.counts(), config, o.model.weights, device::info()).c_str());
    return 0;
}

}  // namespace llmc
