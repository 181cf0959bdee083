#include "llmc/train/before_and_after.h"

#include <algorithm>
#include <filesystem>

#include "llmc/data/packed_rows.h"
#include "llmc/data/prepared_folder.h"
#include "llmc/io/standard_streams.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/store/model_source.h"

namespace llmc {
namespace {

constexpr size_t kPrompts = 3, kShownPromptTokens = 48;
constexpr int kAnswerTokens = 64;

using Texts = std::vector<std::vector<int>>;

// What comes before the first reply, of conversations that leave room for an answer.
Texts held_out_prompts(const std::string& shard, int context) {
    Texts prompts;
    for_each_example(ShardReader(shard), [&](const Example& example) {
        std::vector<int> prompt(example.ids.begin(),
                                std::find_if_not(example.ids.begin(), example.ids.end(), is_prompt));
        std::transform(prompt.begin(), prompt.end(), prompt.begin(), without_mark);
        const bool suits = is_in_conversation(example.ids[0]) && static_cast<int>(prompt.size()) < context;
        if (suits && std::count(prompts.begin(), prompts.end(), prompt) == 0) prompts.push_back(prompt);
        return prompts.size() < kPrompts;
    });
    return prompts;
}

// Each ends with its end token, if it came to one.
Texts answers_of(const Weights& weights, const Texts& prompts, const std::vector<int>& stops, WeightFormat format) {
    const std::unique_ptr<Model> model = load_packed(weights, format);
    size_t longest = 0;
    for (const std::vector<int>& prompt : prompts) longest = std::max(longest, prompt.size());
    const int capacity = std::min(static_cast<int>(longest) + kAnswerTokens, weights.config.max_seq_len);
    Decoder decoder(*model, {static_cast<int>(prompts.size()), capacity});
    std::vector<Sequence> sequences;
    sequences.reserve(prompts.size());
    for (const std::vector<int>& prompt : prompts)
        sequences.push_back(decoder.prefill(static_cast<int>(sequences.size()), prompt, {0.0f}));
    const int steps = capacity - static_cast<int>(longest);
    const std::vector<int> drawn = decoder.extend(sequences, steps);
    Texts answers;
    for (auto first = drawn.begin(); first != drawn.end(); first += steps) {
        const auto stop = std::find_first_of(first, first + steps, stops.begin(), stops.end());
        answers.emplace_back(first, stop == first + steps ? stop : stop + 1);
    }
    return answers;
}

// Later lines are indented under the first. A model may have more ids than its tokenizer.
std::string shown(const Tokenizer& tokenizer, const std::vector<int>& ids, size_t most = SIZE_MAX) {
    std::string bytes = ids.size() > most ? "..." : "", text;
    for (size_t i = ids.size() - std::min(most, ids.size()); i < ids.size(); i++)
        bytes += ids[i] < tokenizer.vocab_size() ? tokenizer.token_bytes(ids[i]) : "";
    bytes.erase(bytes.find_last_not_of('\n') + 1);
    for (const char byte : to_valid_utf8(bytes, Controls::kEscape))
        text += byte == '\n' ? "\n        " : std::string(1, byte);
    return text + "\n";
}

}  // namespace

bool print_before_and_after(const TrainFlags& flags) {
    const std::string folder = prepared_folder_of(matching_files(flags.train_data[0]).at(0));
    const bool chats = !read_prepared_record(folder).chat_template.empty();
    const std::vector<std::string> shards = matching_files(flags.val_data[0]);
    if (!flags.given(flags.model) || is_descriptor(flags.model) || shards.empty() ||
        !ShardReader(shards[0]).has_conversations())
        return chats;
    std::error_code absent;
    for (const std::string& place : {flags.model, parent_directory(flags.model)}) {
        if (std::filesystem::equivalent(place, flags.out, absent)) return chats;  // the run moved those weights aside
    }
    ModelSource before = open_model(flags.model);
    const ModelSource after = open_model(flags.out);
    const Texts prompts = held_out_prompts(shards[0], after.weights.config.max_seq_len);
    if (prompts.empty() || !fit_context(before.weights.config, after.weights.config)) return chats;

    const Tokenizer tokenizer = model_tokenizer(after);
    std::vector<int> stops = after.generation.stop_tokens();
    stops.push_back(tokenizer.end_of_text());
    const Texts old_answers = answers_of(before.weights, prompts, stops, flags.lora.frozen_format);
    const Texts new_answers = answers_of(after.weights, prompts, stops, flags.lora.frozen_format);
    for (size_t i = 0; i < prompts.size(); i++) {
        print("\nprompt: " + shown(tokenizer, prompts[i], kShownPromptTokens) +
              "before: " + shown(tokenizer, old_answers[i]) + "after:  " + shown(tokenizer, new_answers[i]));
    }
    return chats;
}

}  // namespace llmc
