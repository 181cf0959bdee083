// The methods of strings, dicts and lists, and the global functions.
#include <clocale>
#include <ctime>
#include <cwctype>

#include "llmc/text/jinja/characters.h"
#include "llmc/text/jinja/value.h"

namespace llmc::jinja {
namespace {

constexpr size_t kNowhere = std::string::npos;
constexpr int64_t kMaxRange = 100'000;  // as in Jinja's sandbox

bool is_set(const Value& argument) { return argument.is_given() && !argument.is(Kind::None); }

// ---- Strings

Text stripped(const Text& text, const Value& characters, bool left, bool right) {
    const std::string_view bytes = text.bytes;
    const size_t listed_bytes = is_set(characters) ? characters.text().size() : 0;
    const auto strips = [&](size_t at) {
        Budget::spend_bytes(listed_bytes);
        if (!is_set(characters)) return is_space(code_at(bytes, at));
        return find_in(characters.bytes(), bytes.substr(at, after(bytes, at) - at)) != kNowhere;
    };
    size_t start = 0, end = text.size();
    while (left && start < end && strips(start)) start = after(bytes, start);
    while (right && start < end && strips(before(bytes, end))) end = std::max(start, before(bytes, end));
    return text.slice(start, end);
}

// At most `most` cuts; a negative number is no limit.
Values split(const Text& text, const Value& separator, int64_t most) {
    const std::string_view bytes = text.bytes;
    Budget::spend(bytes.size() / 8);
    Values parts;
    if (!is_set(separator)) {
        for (size_t start = skip_spaces(bytes, 0), end; start < bytes.size(); start = skip_spaces(bytes, end)) {
            end = static_cast<int64_t>(parts.size()) == most ? bytes.size() : start;
            while (end < bytes.size() && !is_space(code_at(bytes, end))) end = after(bytes, end);
            parts.push_back(Value::string(text.slice(start, end)));
        }
        return parts;
    }
    if (separator.bytes().empty()) fail("a separator cannot be empty");
    for (size_t start = 0, end = 0; end != kNowhere; start = end + separator.text().size()) {
        end = static_cast<int64_t>(parts.size()) == most ? kNowhere : find_in(bytes, separator.bytes(), start);
        parts.push_back(Value::string(text.slice(start, end)));
    }
    return parts;
}

Value reversed(const Value& value) { return slice_of(value, Value::none(), Value::none(), Value::integer(-1)); }

Values split_lines(const Text& text) {
    Budget::spend(text.size() / 8);
    Values lines;
    size_t start = 0;
    for (size_t at = 0; at < text.size(); at = std::max(start, after(text.bytes, at))) {
        const char32_t c = code_at(text.bytes, at);
        if (!(c >= '\n' && c <= '\r') && !(c >= 0x1C && c <= 0x1E) && c != 0x85 && c != 0x2028 && c != 0x2029) continue;
        lines.push_back(Value::string(text.slice(start, at)));
        start = text.bytes.compare(at, 2, "\r\n") == 0 ? at + 2 : after(text.bytes, at);
    }
    if (start < text.size()) lines.push_back(Value::string(text.slice(start)));
    return lines;
}

Text replaced(const Text& text, const std::string& old, const Text& with, int64_t most) {
    Budget::spend_bytes(text.size());
    Text out;
    size_t copied = 0;
    for (size_t at = find_in(text.bytes, old), done = 0; at != kNowhere && static_cast<int64_t>(done) != most; done++) {
        out.append(text, copied, at);
        out.append(with);
        copied = at + old.size();
        if (at == text.size()) break;
        at = old.empty() ? after(text.bytes, at) : find_in(text.bytes, old, copied);
    }
    out.append(text, copied);
    return out;
}

// `how` is upper, lower, capitalize or title. One character always becomes one, so "ß" has no upper case.
Text in_case(const Text& text, const std::string& how) {
    static const locale_t unicode = ::newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
    if (!unicode) fail("%s needs the locale C.UTF-8, which this system lacks", quote(how).c_str());
    Text out;
    bool in_word = false;
    for (size_t at = 0; at < text.size(); at = after(text.bytes, at)) {
        const wint_t code = code_at(text.bytes, at);
        const wint_t upper = ::towupper_l(code, unicode), lower = ::towlower_l(code, unicode);
        const bool raises = how == "upper" || (how == "capitalize" && at == 0) || (how == "title" && !in_word);
        out.append(encode_utf8(raises ? upper : lower), text.marks[at]);
        in_word = upper != lower;
    }
    return out;
}

// With fields such as {}, {0} and {name}.
Text formatted(const Text& pattern, const Arguments& arguments) {
    const std::string& bytes = pattern.bytes;
    Text out;
    for (size_t at = 0, next = 0; at < bytes.size(); at++) {
        const bool is_brace = bytes[at] == '{' || bytes[at] == '}';
        if (!is_brace || bytes[at + 1] == bytes[at]) {
            out.append(pattern, at, at + 1);
            at += is_brace;
            continue;
        }
        const size_t end = bytes[at] == '{' ? bytes.find('}', at) : kNowhere;
        if (end == kNowhere) fail("a format has a single %c", bytes[at]);
        const std::string field = end == at + 1 ? std::to_string(next++) : bytes.substr(at + 1, end - at - 1);
        const Value* value = nullptr;
        Budget::spend(arguments.positional.size() + arguments.named.size());
        for (size_t i = 0; i < arguments.positional.size(); i++) {
            if (field == std::to_string(i)) value = &arguments.positional[i];
        }
        for (const auto& [name, named] : arguments.named) {
            if (field == name) value = &named;
        }
        if (!value) fail("the format's field %s names no argument, or is not implemented", quote(field).c_str());
        out.append(to_text(*value));
        at = end;
    }
    return out;
}

Value call_on_string(const Value& self, const std::string& name, const Arguments& arguments) {
    const Text& text = self.text();
    const auto like_self = [&](Text result) { return Value::string(std::move(result), self.is_markup()); };
    if (is_one_of(name, {"strip", "lstrip", "rstrip"})) {
        return like_self(stripped(text, arguments.bind(name, {"chars"})[0], name != "rstrip", name != "lstrip"));
    }
    if (name == "split" || name == "rsplit") {
        const Values bound = arguments.bind(name, {"sep", "maxsplit"});
        const int64_t most = bound[1].is_given() ? bound[1].whole() : -1;
        if (name == "split") return Value::list(split(text, bound[0], most));
        Values parts = split(reversed(self).text(), is_set(bound[0]) ? reversed(bound[0]) : bound[0], most);
        for (Value& part : parts) part = reversed(part);
        return reversed(Value::list(std::move(parts)));
    }
    if (name == "startswith" || name == "endswith") {
        const Value wanted = arguments.bind(name, {"affix"}, 1)[0];
        for (const Value& affix : wanted.is(Kind::Tuple) ? wanted.items() : Values{wanted}) {
            Budget::spend_bytes(affix.text().size());
            if ((name == "startswith" ? starts_with : ends_with)(text.bytes, affix.bytes()))
                return Value::boolean(true);
        }
        return Value::boolean(false);
    }
    if (name == "removeprefix" || name == "removesuffix") {
        const std::string affix = arguments.bind(name, {"affix"}, 1)[0].text().slice(0).bytes;
        if (name == "removeprefix") return like_self(text.slice(starts_with(text.bytes, affix) ? affix.size() : 0));
        return like_self(text.slice(0, text.size() - (ends_with(text.bytes, affix) ? affix.size() : 0)));
    }
    if (name == "replace") {
        const Values bound = arguments.bind(name, {"old", "new", "count"}, 2);
        return like_self(
            replaced(text, bound[0].bytes(), bound[1].text(), bound[2].is_given() ? bound[2].whole() : -1));
    }
    if (name == "find" || name == "count") {
        const Value wanted = arguments.bind(name, {"sub"}, 1)[0];
        if (wanted.bytes().empty()) return Value::integer(name == "find" ? 0 : length_of(self) + 1);
        const Values parts = split(text, wanted, name == "find" ? 1 : -1);
        if (name == "count") return Value::integer(static_cast<int64_t>(parts.size()) - 1);
        return Value::integer(parts.size() == 1 ? -1 : length_of(parts[0]));
    }
    if (name == "join") {
        const Values parts = arguments.bind(name, {"iterable"}, 1)[0].iterate();
        Text out;
        for (const Value& part : parts) {
            if (&part != parts.data()) out.append(text);
            out.append(part.text());
        }
        return Value::string(std::move(out));
    }
    if (name == "format") return Value::string(formatted(text, arguments));
    if (is_one_of(name, {"upper", "lower", "capitalize", "title", "splitlines"})) {
        arguments.bind(name, {});
        return name == "splitlines" ? Value::list(split_lines(text)) : like_self(in_case(text, name));
    }
    fail("the method %s of strings is not implemented", quote(name).c_str());
}

// ---- Dicts and lists

Value call_on_dict(const Value& self, const std::string& name, const Arguments& arguments) {
    if (name == "get") {
        const Values bound = arguments.bind(name, {"key", "default"}, 1);
        const Value* found = self.find(as_key(bound[0]));
        return found ? *found : bound[1].is_given() ? bound[1] : Value::none();
    }
    arguments.bind(name, {});
    if (name == "copy") return self;
    if (name != "items") return Value::list(name == "keys" ? self.keys() : self.items());
    Values pairs;
    for (size_t i = 0; i < self.keys().size(); i++) {
        pairs.push_back(Value::sequence(Kind::Tuple, {self.keys()[i], self.items()[i]}));
    }
    return Value::list(std::move(pairs));
}

Value call_on_list(const Value& self, const std::string& name, const Arguments& arguments) {
    const Value wanted = arguments.bind(name, {"value"}, 1)[0];
    int64_t count = 0;
    for (const Value& item : self.items()) {
        if (!equals(item, wanted)) continue;
        if (name == "index") return Value::integer(&item - self.items().data());
        count++;
    }
    if (name == "index") fail("index found no such item in the list");
    return Value::integer(count);
}

// ---- Functions

Value range(const Arguments& arguments) {
    const Values bound = arguments.bind("range", {"start", "stop", "step"}, 1);
    const bool has_start = bound[1].is_given();
    const int64_t stop = bound[has_start].whole(), step = bound[2].is_given() ? bound[2].whole() : 1;
    if (step == 0) fail("a range's step cannot be zero");
    Values numbers;
    for (int64_t i = has_start ? bound[0].whole() : 0; step > 0 ? i < stop : i > stop;) {
        if (numbers.size() == kMaxRange) fail("a range may have at most %d numbers", static_cast<int>(kMaxRange));
        numbers.push_back(Value::integer(i));
        if (__builtin_add_overflow(i, step, &i)) break;
    }
    return Value::list(std::move(numbers));
}

Value make_dict(const Arguments& arguments) {
    Values keys, items;
    const Value source = Arguments{arguments.positional, {}}.bind("dict", {"mapping"})[0];
    for (const Value& entry : source.iterate()) {
        const Values pair = source.is(Kind::Dict) ? Values{entry, *source.find(entry)} : entry.iterate();
        if (pair.size() != 2) entry.refuse("a key and a value");
        keys.push_back(pair[0]), items.push_back(pair[1]);
    }
    for (const auto& [name, value] : arguments.named) keys.push_back(Value::string(name)), items.push_back(value);
    return dict_of(keys, items);
}

Value time_now(const Text& pattern) {
    const std::time_t now = std::time(nullptr);
    std::tm local{};
    ::localtime_r(&now, &local);
    char bytes[1024];
    Budget::spend_bytes(pattern.size() + sizeof bytes);
    const size_t size = std::strftime(bytes, sizeof bytes, pattern.bytes.c_str(), &local);
    if (size == 0 && pattern.size() > 0) fail("strftime_now may give at most %zu bytes", sizeof bytes - 1);
    return Value::string(Text({bytes, size}, pattern.marks.find_first_not_of('\0') == kNowhere ? 0 : kFromInput));
}

Value call_function(const std::string& name, const Arguments& arguments) {
    if (name == "range") return range(arguments);
    if (name == "dict") return make_dict(arguments);
    if (name == "strftime_now") return time_now(arguments.bind(name, {"format"}, 1)[0].text());
    if (name != "raise_exception") fail("the function %s is not implemented", quote(name).c_str());
    constexpr size_t kShownBytes = 500;
    const std::string message = to_text(arguments.bind(name, {"message"}, 1)[0]).bytes;
    fail("the template refuses: %s", printable(message.substr(0, kShownBytes)).c_str());
}

}  // namespace

// Also those that are refused when called, since a template can tell whether they are defined. The sandbox hides the
// ones that change a list or a dict.
bool has_method(const Value& self, const std::string& name) {
    if (self.is(Kind::Dict)) return is_one_of(name, {"get", "items", "keys", "values", "copy"});
    if (self.is_list_or_tuple()) return name == "index" || name == "count";
    return self.is(Kind::String) &&
           is_one_of(name,
                     {"capitalize", "casefold",   "center",       "count",        "encode",  "endswith",   "expandtabs",
                      "find",       "format",     "index",        "isalnum",      "isalpha", "isascii",    "isdigit",
                      "islower",    "isnumeric",  "isspace",      "isupper",      "join",    "ljust",      "lower",
                      "lstrip",     "partition",  "removeprefix", "removesuffix", "replace", "rfind",      "rindex",
                      "rjust",      "rpartition", "rsplit",       "rstrip",       "split",   "splitlines", "startswith",
                      "strip",      "swapcase",   "title",        "upper",        "zfill"});
}

Value call_method(const Value& self, const std::string& name, const Arguments& arguments) {
    if (self.is(Kind::String)) return call_on_string(self, name, arguments);
    if (self.is(Kind::Dict)) return call_on_dict(self, name, arguments);
    return self.is_list_or_tuple() ? call_on_list(self, name, arguments) : call_function(name, arguments);
}

}  // namespace llmc::jinja
