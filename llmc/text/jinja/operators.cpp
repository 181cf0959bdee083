// Comparisons, arithmetic, attributes, items and slices, by Python's rules.
#include <algorithm>
#include <cmath>

#include "llmc/text/jinja/characters.h"
#include "llmc/text/jinja/value.h"

namespace llmc::jinja {
namespace {

[[noreturn]] void refuse_operands(std::string_view op, const Value& a, const Value& b) {
    fail("%s cannot take %s and %s", quote(op).c_str(), a.describe().c_str(), b.describe().c_str());
}

bool contains(const Value& whole, const Value& part) {
    if (whole.is(Kind::String)) {
        Budget::spend_bytes(whole.text().size());
        return find_in(whole.bytes(), part.bytes()) != std::string::npos;
    }
    if (whole.is(Kind::Dict)) return whole.find(as_key(part)) != nullptr;
    for (const Value& item : whole.iterate()) {
        if (equals(item, part)) return true;
    }
    return false;
}

template <class T>
bool in_order(std::string_view op, const T& a, const T& b) {
    return op == "<" ? a < b : op == "<=" ? a <= b : op == ">" ? a > b : a >= b;
}

Value integer_arithmetic(std::string_view op, int64_t a, int64_t b) {
    int64_t result = 1;
    bool overflow = false;
    if (op == "+") {
        overflow = __builtin_add_overflow(a, b, &result);
    } else if (op == "-") {
        overflow = __builtin_sub_overflow(a, b, &result);
    } else if (op == "*") {
        overflow = __builtin_mul_overflow(a, b, &result);
    } else if (op == "**") {
        Budget::spend(b);
        for (int64_t i = 0; i < b && !overflow; i++) overflow = __builtin_mul_overflow(result, a, &result);
    } else if (!(overflow = a == INT64_MIN && b == -1)) {
        const bool rounds_down = a % b != 0 && (a < 0) != (b < 0);  // where C rounds towards zero
        result = op == "%" ? a % b + (rounds_down ? b : 0) : a / b - rounds_down;
    }
    if (overflow) fail("integers of more than 64 bits are not implemented");
    return Value::integer(result);
}

double real_arithmetic(std::string_view op, double a, double b) {
    if (op == "+") return a + b;
    if (op == "-") return a - b;
    if (op == "*") return a * b;
    if (op == "/") return a / b;
    if (op == "**") return std::pow(a, b);
    double rest = std::fmod(a, b);
    rest = rest == 0 ? std::copysign(0.0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
    return op == "%" ? rest : std::copysign(std::round((a - rest) / b), a / b);
}

Value repeated(const Value& value, int64_t times) {
    if (!value.truth()) return value;
    Text text;
    Values items;
    for (int64_t i = 0; i < times; i++) {
        if (value.is(Kind::String)) {
            text.append(value.text());
        } else {
            Budget::spend(value.items().size());
            Budget::check_text(items.size() * sizeof(Value));
            items.insert(items.end(), value.items().begin(), value.items().end());
        }
    }
    return value.is(Kind::String) ? Value::string(std::move(text), value.is_markup())
                                  : Value::sequence(value.kind(), std::move(items));
}

// Where each character starts, and then the end.
std::vector<uint32_t> character_offsets(const std::string& text) {
    Budget::spend(text.size() / 8);
    std::vector<uint32_t> offsets;
    for (size_t at = 0; at < text.size(); at = after(text, at)) offsets.push_back(at);
    offsets.push_back(text.size());
    return offsets;
}

}  // namespace

bool equals(const Value& a, const Value& b) {
    Budget::spend();
    if (a.is_whole() && b.is_whole()) return a.whole() == b.whole();
    if (a.is_number() && b.is_number()) return a.number() == b.number();
    if (a.kind() != b.kind()) return false;
    if (a.is(Kind::Undefined) || a.is(Kind::None)) return true;
    if (a.is(Kind::Object)) return a.object() == b.object();
    if (a.is(Kind::String)) {
        Budget::spend(std::min(a.text().size(), b.text().size()) / 64);
        return a.bytes() == b.bytes();
    }
    if (a.is(Kind::Generator)) return &a.items() == &b.items();
    if (a.items().size() != b.items().size() || a.name() != b.name()) return false;
    for (size_t i = 0; i < a.items().size(); i++) {
        const Value* other = a.is(Kind::Dict) ? b.find(a.keys()[i]) : &b.items()[i];
        if (!other || !equals(a.items()[i], *other)) return false;
    }
    return true;
}

bool compare(std::string_view op, const Value& a, const Value& b) {
    if (op == "==" || op == "!=") return equals(a, b) == (op == "==");
    if (op == "in" || op == "not in") return contains(b, a) == (op == "in");
    Budget::spend();
    if (a.is_whole() && b.is_whole()) return in_order(op, a.whole(), b.whole());
    if (a.is_number() && b.is_number()) return in_order(op, a.number(), b.number());
    if (a.is(Kind::String) && b.is(Kind::String)) {
        Budget::spend_bytes(a.text().size());
        return in_order(op, a.bytes(), b.bytes());  // UTF-8 sorts as its characters do
    }
    if (!a.is_list_or_tuple() || a.kind() != b.kind()) refuse_operands(op, a, b);
    for (size_t i = 0; i < std::min(a.items().size(), b.items().size()); i++) {
        if (!equals(a.items()[i], b.items()[i])) return compare(op, a.items()[i], b.items()[i]);
    }
    return in_order(op, a.items().size(), b.items().size());
}

Value arithmetic(std::string_view op, const Value& a, const Value& b) {
    if (op == "~" || (op == "+" && a.is(Kind::String) && b.is(Kind::String))) {
        const bool is_markup = op == "+" && (a.is_markup() || b.is_markup());  // which escapes what is added to it
        Text text = is_markup ? escape_html(a) : to_text(a);
        text.append(is_markup ? escape_html(b) : to_text(b));
        return Value::string(std::move(text), is_markup);
    }
    if (a.is_number() && b.is_number()) {
        const bool divides = is_one_of(op, {"/", "//", "%"});
        if (divides ? b.number() == 0 : op == "**" && a.number() == 0 && b.number() < 0) fail("division by zero");
        const bool stays_whole = a.is_whole() && b.is_whole() && op != "/" && (op != "**" || b.whole() >= 0);
        return stays_whole ? integer_arithmetic(op, a.whole(), b.whole())
                           : Value::real(real_arithmetic(op, a.number(), b.number()));
    }
    if (op == "+" && a.is_list_or_tuple() && a.kind() == b.kind()) {
        Values items = a.items();
        items.insert(items.end(), b.items().begin(), b.items().end());
        return Value::sequence(a.kind(), std::move(items));
    }
    if (op == "*" && (a.is(Kind::String) || a.is_list_or_tuple()) && b.is_whole()) return repeated(a, b.whole());
    if (op == "*" && (b.is(Kind::String) || b.is_list_or_tuple()) && a.is_whole()) return repeated(b, a.whole());
    if (op == "%" && a.is(Kind::String)) fail("formatting a string with %% is not implemented");
    refuse_operands(op, a, b);
}

// A dot prefers a method to an item of the same name, and brackets the item. Each falls back on the other.
Value attribute_of(const Value& value, const std::string& name) {
    if (value.is(Kind::Undefined)) fail("%s has no %s", value.describe().c_str(), quote(name).c_str());
    if (value.is(Kind::Object)) return value.object()->attribute(name);
    if (has_method(value, name)) return Value::method(value, name);
    const bool is_hidden_method = is_one_of(name, {"clear", "pop", "popitem", "setdefault", "update"});
    const Value* item = value.is(Kind::Dict) && !is_hidden_method ? value.find(Value::string(name)) : nullptr;
    return item ? *item : Value::undefined(name);
}

Value item_of(const Value& value, const Value& key) {
    if (const Value* item = value.is(Kind::Dict) ? value.find(key) : nullptr) return *item;
    if (key.is(Kind::String)) return attribute_of(value, key.bytes());
    if (value.is(Kind::Undefined)) fail("%s has no items", value.describe().c_str());
    if (key.is_whole() && (value.is_list_or_tuple() || value.is(Kind::String))) {
        const int64_t size = length_of(value), at = key.whole() + (key.whole() < 0 ? size : 0);
        if (at >= 0 && at < size) {
            return value.is(Kind::String) ? slice_of(value, Value::integer(at), Value::integer(at + 1), Value::none())
                                          : value.items()[at];
        }
    }
    return Value::undefined(key.is_whole() ? "[" + to_text(key).bytes + "]" : "item");
}

Value slice_of(const Value& value, const Value& start, const Value& stop, const Value& step) {
    if (!value.is_list_or_tuple() && !value.is(Kind::String)) value.refuse("a list or a string to slice");
    const int64_t size = length_of(value);
    const int64_t stride = step.is(Kind::None) ? 1 : std::clamp(step.whole(), -size - 1, size + 1);
    if (stride == 0) fail("a slice's step cannot be zero");
    const int64_t least = stride > 0 ? 0 : -1, most = least + size;
    const auto place = [&](const Value& index, int64_t otherwise) {
        if (index.is(Kind::None)) return otherwise;
        return std::clamp(index.whole() + (index.whole() < 0 ? size : 0), least, most);
    };
    const int64_t first = place(start, stride > 0 ? least : most), end = place(stop, stride > 0 ? most : least);
    const auto goes_on = [&](int64_t i) { return stride > 0 ? i < end : i > end; };
    if (value.is_list_or_tuple()) {
        Values items;
        for (int64_t i = first; goes_on(i); i += stride) items.push_back(value.items()[i]);
        return Value::sequence(value.kind(), std::move(items));
    }
    const std::vector<uint32_t> offsets = character_offsets(value.bytes());
    Text text;
    if (stride == 1 && first < end) text.append(value.text(), offsets[first], offsets[end]);
    for (int64_t i = first; stride != 1 && goes_on(i); i += stride)
        text.append(value.text(), offsets[i], offsets[i + 1]);
    return Value::string(std::move(text), value.is_markup());
}

int64_t length_of(const Value& value) {
    if (value.is(Kind::Undefined)) return 0;
    if (value.is(Kind::String)) return static_cast<int64_t>(character_offsets(value.bytes()).size()) - 1;
    if (!value.is_list_or_tuple() && !value.is(Kind::Dict)) value.refuse("something with a length");
    return static_cast<int64_t>(value.items().size());
}

}  // namespace llmc::jinja
