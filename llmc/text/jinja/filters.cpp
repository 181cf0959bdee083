// Jinja's filters, as in `x | trim`, and its tests, as in `x is string`.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <optional>

#include "llmc/text/jinja/characters.h"
#include "llmc/text/jinja/value.h"

namespace llmc::jinja {
namespace {

Value as_string(const Value& value) { return value.is(Kind::String) ? value : Value::string(to_text(value)); }
Value generator(Values items) { return Value::sequence(Kind::Generator, std::move(items)); }

// `path` is a filter's `attribute`: an index, a name, or several with dots between them.
Value follow(Value value, const Value& path) {
    if (!path.is_given() || path.is(Kind::None)) return value;
    if (!path.is(Kind::String)) return item_of(value, path);
    for (const Value& step : call_method(path, "split", {{Value::string(".")}, {}}).iterate()) {
        const bool is_index = step.truth() && step.bytes().find_first_not_of("0123456789") == std::string::npos;
        value = item_of(value, is_index ? apply_filter("int", step, {}) : step);
    }
    return value;
}

// What the items are compared by.
Values sort_keys(const Values& items, const Value& case_sensitive, const Value& path) {
    Values keys;
    for (const Value& item : items) {
        const Value key = follow(item, path);
        keys.push_back(key.is(Kind::String) && !case_sensitive.truth() ? call_method(key, "lower", {}) : key);
    }
    return keys;
}

Value sorted(const Values& items, const Values& keys, bool reverse) {
    std::vector<size_t> order(items.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) {
        return !equals(keys[a], keys[b]) && compare(reverse ? ">" : "<", keys[a], keys[b]);
    });
    Values result;
    for (const size_t i : order) result.push_back(items[i]);
    return Value::list(std::move(result));
}

Arguments without_first(Arguments arguments, size_t count) {
    arguments.positional.erase(arguments.positional.begin(), arguments.positional.begin() + count);
    return arguments;
}

// select, reject, selectattr and rejectattr.
Value selected(const std::string& name, const Value& value, const Arguments& arguments) {
    const Values& given = arguments.positional;
    const size_t test_at = ends_with(name, "attr");
    if (given.size() < test_at) fail("%s needs an attribute", quote(name).c_str());
    Values kept;
    for (const Value& item : value.truth() ? value.iterate() : Values()) {
        const Value subject = test_at ? follow(item, given[0]) : item;
        Budget::spend(given.size());
        const bool passes = given.size() == test_at
                                ? subject.truth()
                                : apply_test(given[test_at].bytes(), subject, without_first(arguments, test_at + 1));
        if (passes == starts_with(name, "select")) kept.push_back(item);
    }
    return generator(std::move(kept));
}

Value mapped(const Value& value, const Arguments& arguments) {
    thread_local int depth = 0;  // the filter that is mapped may be map
    const Descent descent(depth);
    Values items = value.truth() ? value.iterate() : Values();
    for (Value& item : items) {
        Budget::spend(arguments.positional.size() + arguments.named.size());
        if (!arguments.positional.empty()) {
            item = apply_filter(arguments.positional[0].bytes(), item, without_first(arguments, 1));
            continue;
        }
        const Values bound = arguments.bind("map", {"attribute", "default"}, 1);
        item = follow(item, bound[0]);
        if (item.is(Kind::Undefined) && bound[1].is_given() && !bound[1].is(Kind::None)) item = bound[1];
    }
    return generator(std::move(items));
}

Value indented(const Value& value, const Arguments& arguments) {
    const Values bound = arguments.bind("indent", {"width", "first", "blank"});
    const Value width = bound[0].is_given() ? bound[0] : Value::integer(4);
    const Value indent = width.is(Kind::String) ? width : arithmetic("*", Value::string(" "), width);
    const Values lines = call_method(arithmetic("+", value, Value::string("\n")), "splitlines", {}).iterate();
    Text out;
    for (const Value& line : lines) {
        const bool is_first = &line == lines.data();
        if (!is_first) out.append("\n");
        if (is_first ? bound[1].truth() : bound[2].truth() || line.truth()) out.append(indent.text());
        out.append(line.text());
    }
    return Value::string(std::move(out), value.is_markup());
}

// int and float, which give their default for what is not a number.
Value converted(const std::string& name, const Value& value, const Arguments& arguments) {
    const Value fallback = arguments.bind(name, {"default"})[0];
    if (value.is(Kind::Undefined)) value.refuse("a number or a string");
    std::optional<long double> number;  // which holds any int64_t
    if (value.is_number()) number = value.is_whole() ? static_cast<long double>(value.whole()) : value.number();
    if (value.is(Kind::String)) {
        const std::string digits = call_method(value, "strip", {}).bytes();
        const bool is_whole = name == "int" && digits.find_first_not_of("+-0123456789") == std::string::npos;
        char* end = nullptr;
        number = is_whole ? std::strtold(digits.c_str(), &end) : std::strtod(digits.c_str(), &end);
        const bool is_c_only = digits.find_first_of("xX(") != std::string::npos;
        if (digits.empty() || end != digits.c_str() + digits.size() || is_c_only) number.reset();
    }
    if (!number || (name == "int" && !std::isfinite(*number))) {
        return fallback.is_given() ? fallback : name == "int" ? Value::integer(0) : Value::real(0);
    }
    if (name == "float") return Value::real(static_cast<double>(*number));
    if (std::abs(*number) >= 0x1p63L) fail("integers of more than 64 bits are not implemented");
    return Value::integer(static_cast<int64_t>(*number));
}

// Those that order or reduce a sequence.
std::optional<Value> reduce(const std::string& name, const Value& value, const Arguments& arguments) {
    if (name == "join") {
        const Values bound = arguments.bind(name, {"d", "attribute"});
        Values parts = value.iterate();
        for (Value& part : parts) part = as_string(follow(part, bound[1]));
        return call_method(as_string(bound[0]), "join", {{Value::list(std::move(parts))}, {}});
    }
    if (name == "sum") {
        const Values bound = arguments.bind(name, {"attribute", "start"});
        Value sum = bound[1].is_given() ? bound[1] : Value::integer(0);
        for (const Value& item : value.iterate()) sum = arithmetic("+", sum, follow(item, bound[0]));
        return sum;
    }
    if (name == "sort") {
        const Values bound = arguments.bind(name, {"reverse", "case_sensitive", "attribute"}), items = value.iterate();
        if (bound[2].is(Kind::String) && bound[2].bytes().find(',') != std::string::npos) {
            fail("sorting by several attributes is not implemented");
        }
        return sorted(items, sort_keys(items, bound[1], bound[2]), bound[0].truth());
    }
    if (name == "dictsort") {
        const Values bound = arguments.bind(name, {"case_sensitive", "by", "reverse"});
        if (!value.is(Kind::Dict)) value.refuse("a dict");
        const Value by = Value::integer(bound[1].is_given() && bound[1].bytes() == "value");
        const Values pairs = call_method(value, "items", {}).iterate();
        return sorted(pairs, sort_keys(pairs, bound[0], by), bound[2].truth());
    }
    if (!is_one_of(name, {"min", "max", "unique"})) return std::nullopt;
    const Values bound = arguments.bind(name, {"case_sensitive", "attribute"}), items = value.iterate();
    const Values keys = sort_keys(items, bound[0], bound[1]);
    if (name != "unique") return items.empty() ? Value::undefined(name) : sorted(items, keys, name == "max").items()[0];
    Values kept;
    for (size_t i = 0; i < items.size(); i++) {
        as_key(keys[i]);
        const auto is_same = [&](const Value& key) { return equals(key, keys[i]); };
        if (std::none_of(keys.begin(), keys.begin() + i, is_same)) kept.push_back(items[i]);
    }
    return generator(std::move(kept));
}

// Those that take no argument.
std::optional<Value> transform(const std::string& name, const Value& value) {
    if (name == "length" || name == "count") return Value::integer(length_of(value));
    if (name == "string") return as_string(value);
    if (name == "safe") return Value::string(to_text(value), true);
    if (name == "escape" || name == "e") return Value::string(escape_html(value), true);
    if (name == "list") return Value::list(value.iterate());
    if (is_one_of(name, {"upper", "lower", "capitalize"})) return call_method(as_string(value), name, {});
    if (name == "abs") return arithmetic("*", value, Value::integer(std::signbit(value.number()) ? -1 : 1));
    if (name == "items") {
        if (!value.is(Kind::Dict) && !value.is(Kind::Undefined)) value.refuse("a dict");
        return generator(value.is(Kind::Dict) ? call_method(value, name, {}).iterate() : Values());
    }
    if (name == "first" || name == "last") {
        if (name == "last" && value.is(Kind::Generator)) value.refuse("a list");
        const Values items = value.iterate(name == "first" ? 1 : SIZE_MAX);
        return items.empty() ? Value::undefined(name) : items.back();
    }
    if (name != "reverse") return std::nullopt;
    if (value.is(Kind::String)) return slice_of(value, Value::none(), Value::none(), Value::integer(-1));
    Values items = value.iterate();
    std::reverse(items.begin(), items.end());
    return Value::sequence(value.is(Kind::Generator) ? Kind::List : Kind::Generator, std::move(items));
}

std::optional<bool> test_kind(const std::string& name, const Value& value) {
    constexpr std::pair<const char*, Kind> kKinds[] = {{"undefined", Kind::Undefined}, {"none", Kind::None},
                                                       {"boolean", Kind::Boolean},     {"integer", Kind::Integer},
                                                       {"float", Kind::Float},         {"string", Kind::String},
                                                       {"mapping", Kind::Dict}};
    for (const auto& [word, kind] : kKinds) {
        if (name == word) return value.is(kind);
    }
    if (name == "defined") return !value.is(Kind::Undefined);
    if (name == "number") return value.is_number();
    if (name == "true" || name == "false") return value.is(Kind::Boolean) && value.truth() == (name == "true");
    if (name == "odd" || name == "even") {
        return equals(arithmetic("%", value, Value::integer(2)), Value::integer(name == "odd"));
    }
    if (name != "sequence" && name != "iterable") return std::nullopt;
    // In Python these have a length and items too.
    const bool is_like_list = value.is(Kind::String) || value.is(Kind::Dict) || value.is(Kind::Undefined);
    return value.is_list_or_tuple() || is_like_list || (name == "iterable" && value.is(Kind::Generator));
}

}  // namespace

Value apply_filter(const std::string& name, const Value& value, const Arguments& arguments) {
    Budget::spend();
    if (name == "tojson") return to_json(value, arguments);
    if (name == "trim") return call_method(as_string(value), "strip", arguments);
    if (name == "indent") return indented(value, arguments);
    if (name == "int" || name == "float") return converted(name, value, arguments);
    if (name == "map") return mapped(value, arguments);
    if (is_one_of(name, {"select", "reject", "selectattr", "rejectattr"})) return selected(name, value, arguments);
    if (name == "default" || name == "d") {
        const Values bound = arguments.bind(name, {"default_value", "boolean"});
        if (bound[1].truth() ? value.truth() : !value.is(Kind::Undefined)) return value;
        return bound[0].is_given() ? bound[0] : Value::string("");
    }
    if (name == "replace") {
        Values bound = arguments.bind(name, {"old", "new", "count"}, 2);
        bound[0] = as_string(bound[0]), bound[1] = as_string(bound[1]);
        return call_method(Value::string(to_text(value)), name, {bound, {}});
    }
    if (const std::optional<Value> result = reduce(name, value, arguments)) return *result;
    const std::optional<Value> result = transform(name, value);
    if (!result) fail("the filter %s is not implemented", quote(name).c_str());
    arguments.bind(name, {});
    return *result;
}

bool apply_test(const std::string& name, const Value& value, const Arguments& arguments) {
    if (const std::optional<bool> result = test_kind(name, value)) {
        arguments.bind(name, {});
        return *result;
    }
    const auto other = [&] { return arguments.bind(name, {"other"}, 1)[0]; };
    constexpr std::pair<const char*, const char*> kComparisons[] = {
        {"equalto", "=="}, {"eq", "=="}, {"ne", "!="},         {"lt", "<"},  {"lessthan", "<"},
        {"le", "<="},      {"gt", ">"},  {"greaterthan", ">"}, {"ge", ">="}, {"in", "in"}};
    for (const auto& [word, op] : kComparisons) {
        if (name == word || name == op) return compare(op, value, other());
    }
    if (name == "divisibleby") return !arithmetic("%", value, other()).truth();
    if (name != "sameas") fail("the test %s is not implemented", quote(name).c_str());
    // The identity of anything else is an accident of Python's.
    if (!other().is(Kind::None) && !other().is(Kind::Boolean)) other().refuse("true, false or none after sameas");
    return value.kind() == other().kind() && equals(value, other());
}

}  // namespace llmc::jinja
