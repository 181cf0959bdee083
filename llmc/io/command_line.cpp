#include "llmc/io/command_line.h"

#include <algorithm>
#include <charconv>
#include <cinttypes>
#include <cmath>
#include <numeric>
#include <sstream>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"

namespace llmc {
namespace {

template <class Number>
bool read_whole(std::string text, Number& value) {
    text.erase(std::remove(text.begin(), text.end(), '_'), text.end());
    if (text.size() > 1 && text[0] == '+') text.erase(0, 1);
    const char* end = text.data() + text.size();
    const auto [stop, problem] = std::from_chars(text.data(), end, value);
    return problem == std::errc() && stop == end;
}

size_t edit_distance(const std::string& a, const std::string& b) {
    std::vector<size_t> row(b.size() + 1);
    std::iota(row.begin(), row.end(), size_t{0});
    for (const char letter : a) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= b.size(); j++) {
            const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter != b[j - 1])});
            diagonal = std::exchange(row[j], best);
        }
    }
    return row.back();
}

std::string joined(const std::vector<std::string>& words, const char* separator) {
    std::string text;
    for (const std::string& word : words) text += (text.empty() ? "" : separator) + word;
    return text;
}

}  // namespace

int64_t parse_integer(const std::string& flag, const std::string& text, int64_t least, int64_t most) {
    int64_t value = 0;
    if (!read_whole(text, value)) {
        double real = 0;
        if (!read_whole(text, real) || real != std::floor(real) || std::fabs(real) > 0x1p53) {
            fail("%s needs a whole number, not '%s'", flag.c_str(), text.c_str());
        }
        value = static_cast<int64_t>(real);
    }
    if (value < least) fail("%s must be at least %" PRId64 ", not %s", flag.c_str(), least, text.c_str());
    if (value > most) fail("%s must be at most %" PRId64 ", not %s", flag.c_str(), most, text.c_str());
    return value;
}

double parse_real(const std::string& flag, const std::string& text, double least, double most) {
    double value = 0;
    if (!read_whole(text, value) || !std::isfinite(value)) {
        fail("%s needs a number, not '%s'", flag.c_str(), text.c_str());
    }
    if (value < least) fail("%s must be at least %g, not %s", flag.c_str(), least, text.c_str());
    if (value > most) fail("%s must be at most %g, not %s", flag.c_str(), most, text.c_str());
    return value;
}

bool parse_boolean(const std::string& flag, const std::string& text) {
    std::string word = text;
    for (char& letter : word) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    if (word == "1" || word == "true" || word == "yes" || word == "on") return true;
    if (word == "0" || word == "false" || word == "no" || word == "off") return false;
    fail("%s needs 0 or 1, not '%s'", flag.c_str(), text.c_str());
}

size_t parse_choice(const std::string& flag, const std::string& text, const std::vector<std::string>& words) {
    const auto found = std::find(words.begin(), words.end(), text);
    if (found == words.end()) {
        fail("%s needs one of %s, not '%s'", flag.c_str(), joined(words, ", ").c_str(), text.c_str());
    }
    return found - words.begin();
}

void CommandLine::section(const std::string& title) { flags_.push_back({{}, "", title, nullptr}); }

void CommandLine::custom(const std::string& names, const std::string& placeholder, const std::string& help,
                         const std::string& shown_default, Setter set) {
    Flag flag{{}, placeholder, shown_default.empty() ? help : help + " [" + shown_default + "]", std::move(set)};
    std::istringstream spellings(names);
    for (std::string name; spellings >> name;) flag.names.push_back(name);
    flags_.push_back(std::move(flag));
}

void CommandLine::text(const std::string& names, const std::string& placeholder, const std::string& help,
                       std::string& target) {
    custom(names, placeholder, help, target, [&target](const auto&, const auto& value) { target = value; });
}

void CommandLine::real(const std::string& names, const std::string& help, float& target, double least, double most) {
    custom(names, "X", help, format("%g", target), [&target, least, most](const auto& flag, const auto& value) {
        target = static_cast<float>(parse_real(flag, value, least, most));
    });
}

void CommandLine::boolean(const std::string& names, const std::string& help, bool& target) {
    custom(names, "0|1", help, target ? "1" : "0",
           [&target](const auto& flag, const auto& value) { target = parse_boolean(flag, value); });
}

void CommandLine::toggle(const std::string& names, const std::string& help, bool& target) {
    custom(names, "", help, "",
           [&target](const auto& flag, const auto& value) { target = parse_boolean(flag, value); });
}

void CommandLine::positionals(std::vector<std::string>& target, size_t most) {
    positionals_ = &target;
    most_positionals_ = most;
}

void CommandLine::on_repeat(Repeat repeat, const std::vector<std::string>& names) {
    for (const std::string& name : names) flags_.at(index_of(name)).repeat = repeat;
}

void CommandLine::take(Flag& flag, const std::string& name, const std::string& value) const {
    if (flag.given && value != flag.value) {
        if (flag.repeat == Repeat::kRefused) fail("%s is given twice, and takes only one value", name.c_str());
        if (flag.repeat == Repeat::kOverrides && notes_overrides_) {
            notice("note: %s is given again, and the later value counts", name.c_str());
        }
    }
    flag.set(name, value);
    flag.given = true;
    flag.value = value;
}

size_t CommandLine::index_of(const std::string& name) const {
    const auto has_name = [&](const Flag& flag) { return std::count(flag.names.begin(), flag.names.end(), name) > 0; };
    return std::find_if(flags_.begin(), flags_.end(), has_name) - flags_.begin();
}

void CommandLine::refuse_unknown(const std::string& name) const {
    std::string hint;
    size_t nearest = name.size() > 4 ? 3 : 0;  // any two short flags are near each other
    for (const Flag& flag : flags_) {
        for (const std::string& known : flag.names) {
            const size_t distance = edit_distance(name, known);
            if (distance >= nearest) continue;
            nearest = distance;
            hint = " (did you mean " + known + "?)";
        }
    }
    fail("unknown flag %s%s; --help lists the flags", name.c_str(), hint.c_str());
}

bool CommandLine::parse(const std::vector<std::string>& arguments) {
    bool flags_ended = false;
    for (size_t i = 0; i < arguments.size(); i++) {
        const std::string& word = arguments[i];
        if (flags_ended || word.size() < 2 || word[0] != '-') {
            if (positionals_ == nullptr || positionals_->size() == most_positionals_) {
                fail("unexpected argument '%s'; quote a pattern or a value with spaces, and see --help", word.c_str());
            }
            positionals_->push_back(word);
        } else if (word == "--") {
            flags_ended = true;
        } else if (word == "--help" || (word == "-h" && index_of(word) == flags_.size())) {
            std::fputs(help().c_str(), stdout);
            return false;
        } else {
            const size_t equals = word[1] == '-' ? word.find('=') : std::string::npos;
            const std::string name = word.substr(0, equals);
            const size_t index = index_of(name);
            if (index == flags_.size()) refuse_unknown(name);
            Flag& flag = flags_[index];
            if (equals != std::string::npos) {
                take(flag, name, word.substr(equals + 1));
            } else if (flag.placeholder.empty()) {
                take(flag, name, "1");
            } else if (++i < arguments.size()) {
                take(flag, name, arguments[i]);
            } else {
                fail("%s needs a value (%s); --help lists the flags", name.c_str(), flag.placeholder.c_str());
            }
        }
    }
    return true;
}

bool CommandLine::given(const std::string& name) const { return flags_.at(index_of(name)).given; }

std::string CommandLine::help() const {
    constexpr int kColumn = 34;
    std::string text = usage_ + "\n";
    if (!flags_.empty() && !flags_.front().names.empty()) text += "\n";
    for (const Flag& flag : flags_) {
        if (flag.names.empty()) {
            text += "\n" + flag.help + "\n";
            continue;
        }
        std::string left = "  " + joined(flag.names, ", ") + " " + flag.placeholder;
        if (left.size() >= kColumn) text += std::exchange(left, "") + "\n";
        text += format("%-*s%s\n", kColumn, left.c_str(), flag.help.c_str());
    }
    return text;
}

}  // namespace llmc
