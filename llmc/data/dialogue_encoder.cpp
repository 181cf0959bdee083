#include "llmc/data/dialogue_encoder.h"

#include <algorithm>

#include "llmc/base/error.h"
#include "llmc/formats/shard.h"
#include "llmc/io/utf8.h"
#include "llmc/text/tokenizer_config.h"

namespace llmc {
namespace {

template <class Sequence>
size_t common_prefix(const Sequence& a, const Sequence& b) {
    return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

// Marks ids of which the first `prompt` are given, and the rest learned.
std::vector<int> marked_after(std::vector<int> ids, size_t prompt) {
    for (size_t i = 0; i < ids.size(); i++) {
        ids[i] = i < prompt ? as_prompt(in_conversation(ids[i])) : in_conversation(ids[i]);
    }
    return ids;
}

}  // namespace

Tokenizer with_chat_template(const Tokenizer& tokenizer, const std::string& source) {
    TokenizerConfig config = tokenizer.config();
    if (config.chat_templates[kDefaultTemplate] == source) return tokenizer;
    config.chat_templates = {{kDefaultTemplate, source}};
    return {tokenizer.vocabulary(), config, tokenizer.source()};
}

struct DialogueEncoder::Rendered {
    jinja::Text text;
    std::vector<std::pair<size_t, size_t>> spans;  // the bytes to learn, in order
    bool lacks_end = false;                        // the template ends a turn with no special token
};

const ChatTemplate& DialogueEncoder::chat_template() const {
    const std::lock_guard<std::mutex> lock(parsing_);
    try {
        if (!template_) template_.emplace(tokenizer_);
    } catch (const Error& error) {
        throw std::runtime_error(error.what());
    }
    return *template_;
}

// What the model is to write is what the template adds to the prompt that it would be given for this turn.
DialogueEncoder::Rendered DialogueEncoder::render_turn(const Conversation& whole, size_t turn) const {
    const std::vector<Json>& messages = whole.messages.elements();
    Conversation part{Json::array(), whole.tools, whole.variables, true};
    for (size_t i = 0; i < turn; i++) part.messages.push(messages[i]);
    const jinja::Text prompt = chat_template().render(part);
    part.messages.push(messages[turn]);
    part.add_generation_prompt = false;
    jinja::Text text = chat_template().render(part);

    // The prompt may end with more than a finished turn has, such as an opened <think>, but with no more of the input.
    size_t start = common_prefix(prompt.bytes, text.bytes);
    if (std::any_of(prompt.marks.begin() + static_cast<ptrdiff_t>(start), prompt.marks.end(),
                    [](char mark) { return mark & jinja::kFromInput; })) {
        // Mistral's puts the system message into the last message if that is the user's, and otherwise drops it.
        if (turn > 1 && messages[0].at("role").string() == "system") {
            part.messages = Json::array(std::vector<Json>(messages.begin() + 1, messages.end()));
            const Rendered alone = render_turn(part, turn - 1);
            text = prompt;
            text.append(alone.text, alone.spans[0].first);
            return {text, {{prompt.size(), text.size()}}, alone.lacks_end};
        }
        fail(
            "the chat template writes the messages before a reply differently once the reply is there, so the reply "
            "cannot be found; give --chat-template one that marks replies with {%% generation %%}");
    }
    while (start > 0 && start < text.size() && (text.bytes[start] & 0xC0) == 0x80) start--;  // to a whole character

    // Generation stops at the end token, so the white space that follows it is the next prompt's.
    const jinja::Text trimmed = text.slice(0, std::max(start, text.bytes.find_last_not_of(" \t\r\n") + 1));
    const std::vector<int> reply = chat_template().encode(trimmed.slice(start));
    const bool ends = !reply.empty() && tokenizer_.is_special(reply.back());
    if (ends) text = trimmed;
    return {text, {{start, text.size()}}, !ends};
}

std::vector<DialogueEncoder::Rendered> DialogueEncoder::render(const Dialogue& dialogue) const {
    Conversation whole = dialogue.conversation;
    whole.add_generation_prompt = false;
    const std::vector<Json>& messages = whole.messages.elements();
    std::vector<size_t> replies;
    for (size_t i = 0; i < messages.size(); i++) {
        if (messages[i].at("role").string() == "assistant") replies.push_back(i);
    }
    const auto is_trained = [&](size_t i) { return dialogue.trained[i]; };

    // A template that marks the replies is followed, as far as its marks can be told apart.
    Rendered marked{chat_template().render(whole), {}};
    const auto spans = generation_spans(marked.text);
    const bool all = std::all_of(replies.begin(), replies.end(), is_trained);
    for (size_t i = 0; i < spans.size(); i++) {
        if (all || (spans.size() == replies.size() && is_trained(replies[i]))) marked.spans.push_back(spans[i]);
    }
    if (!marked.spans.empty()) return {marked};

    // Otherwise each turn is rendered as the last. One that a later turn's text begins with is learned as part of that.
    std::vector<Rendered> examples;
    for (const size_t turn : replies) {
        if (!is_trained(turn)) continue;
        Rendered next = render_turn(whole, turn);
        if (!examples.empty() && starts_with(next.text.bytes, examples.back().text.bytes)) {
            next.spans.insert(next.spans.begin(), examples.back().spans.begin(), examples.back().spans.end());
            examples.pop_back();
        }
        examples.push_back(std::move(next));
    }
    return examples;
}

// The text is encoded whole. A token that a span has any part of is learned, as in transformers' assistant mask.
std::vector<int> DialogueEncoder::mark(const Rendered& rendered) const {
    const std::vector<int> ids = chat_template().encode(rendered.text);
    // Normalisers and tokens that swallow spaces change lengths, so a place is found by encoding the text before it.
    const auto tokens_before = [&](size_t byte, bool with_cut_token) {
        if (byte == rendered.text.size()) return ids.size();
        const std::vector<int> before = chat_template().encode(rendered.text.slice(0, byte));
        const size_t same = common_prefix(before, ids);
        return std::min(ids.size(), same + (with_cut_token && same < before.size()));
    };
    std::vector<int> marked = marked_after(ids, ids.size());
    size_t end = 0;
    for (const auto& [first_byte, end_byte] : rendered.spans) {
        end = tokens_before(end_byte, true);
        for (size_t i = std::max<size_t>(tokens_before(first_byte, false), 1); i < end; i++) {
            marked[i] = in_conversation(ids[i]);
        }
    }
    marked.resize(end);  // nothing is learned from the rest
    if (rendered.lacks_end) marked.push_back(in_conversation(tokenizer_.end_of_text()));
    if (marked.size() < 2 || is_prompt(marked.back())) fail("the chat template leaves nothing of the reply to learn");
    return marked;
}

// Encoded as a prompt and a completion are. Without a prompt, it is what the two texts begin with.
std::vector<std::vector<int>> DialogueEncoder::encode_plain_preference(const Json& row) const {
    const int end = tokenizer_.end_of_text();
    const std::string prompt = row.string_or("prompt", "");
    std::vector<int> opening = tokenizer_.encode_prompt(prompt);
    if (opening.empty()) opening = {end};
    std::vector<std::vector<int>> both;
    for (const char* key : {"chosen", "rejected"}) {
        std::vector<int>& ids = both.emplace_back(opening);
        const std::vector<int> answer = tokenizer_.encode(row.at(key).string(), SpecialTokens::kRecognise,
                                                          prompt.empty() ? Follows::kNothing : Follows::kText);
        ids.insert(ids.end(), answer.begin(), answer.end());
        if (answer.empty() || answer.back() != end) ids.push_back(end);
    }
    const size_t shared = std::min({common_prefix(both[0], both[1]), both[0].size() - 1, both[1].size() - 1});
    for (std::vector<int>& ids : both) ids = marked_after(ids, prompt.empty() ? shared : opening.size());
    return both;
}

DialogueEncoder::Examples DialogueEncoder::encode(const Json& row) const {
    Examples examples;
    if (is_plain_preference(row, options_)) {
        examples = {encode_plain_preference(row), 0, true};
        for (const char* key : {"prompt", "chosen", "rejected"})
            examples.text_bytes += static_cast<int64_t>(row.string_or(key, "").size());
    } else {
        const std::vector<Dialogue> dialogues = read_dialogues(row, options_);
        examples.is_preference = dialogues.size() == 2;
        try {
            for (const Dialogue& dialogue : dialogues) {
                for (const Rendered& rendered : render(dialogue)) {
                    examples.ids.push_back(mark(rendered));
                    examples.text_bytes += static_cast<int64_t>(rendered.text.size());
                }
            }
        } catch (const Error& error) {
            fail("%s: %s", row.where().c_str(), error.what());
        }
        // A template's own marks may take in the white space after the token.
        const std::vector<int>& ids = examples.ids.back();
        for (auto id = ids.rbegin(); !is_prompt(*id) && examples.end_of_turn < 0; ++id) {
            const int token = without_mark(*id);
            if (tokenizer_.is_special(token)) examples.end_of_turn = token;
            if (tokenizer_.token_bytes(token).find_first_not_of(" \t\r\n") != std::string::npos) break;
        }
    }
    if (!examples.is_preference) return examples;
    if (examples.ids.size() != 2) {
        fail("%s: its two conversations differ in several turns, which this chat template cannot show together",
             row.where().c_str());
    }
    std::vector<int>& pair = examples.ids[0];
    pair.push_back(as_prompt(tokenizer_.end_of_text()));
    pair.insert(pair.end(), examples.ids[1].begin(), examples.ids[1].end());
    examples.ids.pop_back();
    return examples;
}

}  // namespace llmc
