// Flags for every command: declare them with their help text, then parse. Mistakes throw an Error that names the flag.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <string>
#include <utility>
#include <vector>

namespace llmc {

// Strict readers for a flag's value. A whole number may be written as 1e4 or 10_000.
int64_t parse_integer(const std::string& flag, const std::string& text, int64_t least, int64_t most);
double parse_real(const std::string& flag, const std::string& text, double least, double most);
bool parse_boolean(const std::string& flag, const std::string& text);  // 0, 1, true, false, yes, no, on, off
size_t parse_choice(const std::string& flag, const std::string& text, const std::vector<std::string>& words);

// `names` is one or more spellings, such as "-b --batch-size". A value follows its flag, or is joined to a long one by
// `=`. Help shows a target's value at declaration as the default.
class CommandLine {
  public:
    using Setter = std::function<void(const std::string& flag, const std::string& value)>;

    // `usage` opens the help text.
    explicit CommandLine(std::string usage) : usage_(std::move(usage)) {}

    void section(const std::string& title);
    // A flag with a value, for what the typed forms below do not cover. An empty `shown_default` shows none.
    void custom(const std::string& names, const std::string& placeholder, const std::string& help,
                const std::string& shown_default, Setter set);
    void text(const std::string& names, const std::string& placeholder, const std::string& help, std::string& target);
    void real(const std::string& names, const std::string& help, float& target, double least, double most);
    void boolean(const std::string& names, const std::string& help, bool& target);  // takes 0 or 1
    void toggle(const std::string& names, const std::string& help, bool& target);   // takes no value

    template <class Int>
    void integer(const std::string& names, const std::string& help, Int& target, int64_t least,
                 int64_t most = sizeof(Int) < 8 ? std::numeric_limits<int>::max() : INT64_MAX) {
        custom(names, "N", help, std::to_string(target), [&target, least, most](const auto& flag, const auto& value) {
            target = static_cast<Int>(parse_integer(flag, value, least, most));
        });
    }

    template <class Value>
    void choice(const std::string& names, const std::string& help, Value& target,
                const std::vector<std::pair<std::string, Value>>& options) {
        std::vector<std::string> words;
        std::string placeholder, shown;
        for (const auto& [word, value] : options) {
            words.push_back(word);
            placeholder += (placeholder.empty() ? "" : "|") + word;
            if (shown.empty() && value == target) shown = word;
        }
        custom(names, placeholder, help, shown, [&target, options, words](const auto& flag, const auto& value) {
            target = options[parse_choice(flag, value, words)].second;
        });
    }

    // What it means to give a flag again, with another value. An override, the default, draws a notice: a script may
    // put its own settings first and its user's last. A flag that names what to read should take all, or refuse.
    enum class Repeat { kOverrides, kAdds, kRefused };
    void on_repeat(Repeat repeat, const std::vector<std::string>& names);
    void override_in_silence() { notes_overrides_ = false; }  // as llm.c's programs do

    // Words that are not flags go here, up to `most` of them; so do `-` and everything after `--`.
    void positionals(std::vector<std::string>& target, size_t most = SIZE_MAX);

    // Returns false, having printed the help to stdout, if --help was asked for.
    bool parse(const std::vector<std::string>& arguments);
    // Whether the flag with this spelling was on the command line, under any of its names.
    bool given(const std::string& name) const;
    std::string help() const;

  private:
    struct Flag {
        std::vector<std::string> names;  // none for a section title
        std::string placeholder;         // empty if it takes no value
        std::string help;
        Setter set;
        bool given = false;
        Repeat repeat = Repeat::kOverrides;
        std::string value{};  // the last that was given
    };
    void take(Flag& flag, const std::string& name, const std::string& value) const;
    size_t index_of(const std::string& name) const;
    [[noreturn]] void refuse_unknown(const std::string& name) const;

    std::string usage_;
    std::vector<Flag> flags_;
    std::vector<std::string>* positionals_ = nullptr;
    size_t most_positionals_ = 0;
    bool notes_overrides_ = true;
};

}  // namespace llmc
