#include "llmc/text/jinja/value.h"

#include <algorithm>
#include <cinttypes>

#include "llmc/text/jinja/characters.h"

namespace llmc::jinja {
namespace {

thread_local Budget* budget = nullptr;

}  // namespace

// ---- The budget

Budget::Budget(const Limits& limits) : limits_(limits) { budget = this; }
Budget::~Budget() { budget = nullptr; }

void Budget::spend(size_t steps) {
    if (!budget) return;
    if (steps > static_cast<size_t>(budget->limits_.steps - budget->steps_)) {
        fail("it takes more than the limit of %" PRId64 " steps", budget->limits_.steps);
    }
    budget->steps_ += static_cast<int64_t>(steps);
}

void Budget::check_text(size_t bytes) {
    if (budget && bytes > budget->limits_.text_bytes) {
        fail("it makes more text than the limit of %zu bytes", budget->limits_.text_bytes);
    }
}

void Budget::hold(int64_t bytes) {
    if (!budget) return;
    const auto most = static_cast<int64_t>(16 * budget->limits_.text_bytes);
    if (bytes > 0 && budget->held_ + bytes > most)
        fail("its values take more than the limit of %" PRId64 " bytes", most);
    budget->held_ += bytes;
}

// ---- Text

void Text::append(std::string_view text, char mark) {
    Budget::check_text(size() + text.size());
    Budget::spend_bytes(text.size());
    bytes.append(text);
    marks.append(text.size(), mark);
}

void Text::append(const Text& other, size_t start, size_t end) {
    const size_t count = std::min(end, other.size()) - start;
    Budget::check_text(size() + count);
    Budget::spend_bytes(count);
    bytes.append(other.bytes, start, count);
    marks.append(other.marks, start, count);
}

Text Text::slice(size_t start, size_t end) const {
    Text part;
    part.append(*this, start, end);
    return part;
}

// ---- Making values

struct Value::Contents {
    Text text;
    Values items, keys;
    std::weak_ptr<Object> object;
    size_t taken = 0;  // of a generator's items
    int depth = 0;     // bounded, since comparing, printing and freeing all recurse
    int64_t held = 0;

    ~Contents() { Budget::hold(-held); }
};

// Out of line, as their code would otherwise be repeated wherever a value is used.
Value::~Value() = default;
Value::Value(const Value&) = default;
Value& Value::operator=(const Value&) = default;
Value& Value::operator=(Value&&) noexcept = default;

Value Value::holding(Kind kind, Text text, Values items, Values keys) {
    Value value(kind);
    Contents& contents = *(value.contents_ = std::make_shared<Contents>());
    const size_t count = items.size() + keys.size();
    const auto bytes = static_cast<int64_t>(sizeof contents + 2 * text.size() + count * sizeof(Value));
    Budget::spend(1 + count);
    Budget::hold(bytes);
    contents.held = bytes;
    for (const Values* children : {&items, &keys}) {
        for (const Value& child : *children) {
            if (child.contents_) contents.depth = std::max(contents.depth, child.contents_->depth + 1);
        }
    }
    if (contents.depth > kMaxDepth) fail("a value nests deeper than the limit of %d", kMaxDepth);
    contents.text = std::move(text), contents.items = std::move(items), contents.keys = std::move(keys);
    return value;
}

Value Value::undefined(std::string_view name) { return holding(Kind::Undefined, Text(name), {}, {}); }
Value Value::sequence(Kind kind, Values items) { return holding(kind, {}, std::move(items), {}); }
Value Value::dict(Values keys, Values items) { return holding(Kind::Dict, {}, std::move(items), std::move(keys)); }
Value Value::method(const Value& self, std::string_view name) { return holding(Kind::Method, Text(name), {self}, {}); }

Value Value::string(Text text, bool is_markup) {
    Value value = holding(Kind::String, std::move(text), {}, {});
    value.integer_ = is_markup;
    return value;
}

Value Value::object(const std::shared_ptr<Object>& object) {
    Value value = holding(Kind::Object, {}, {}, {});
    value.contents_->object = object;
    return value;
}

Value Value::from_json(const Json& json, bool (*trusts)(const Json&)) {
    if (json.is_null()) return none();
    if (json.is_boolean()) return boolean(json.boolean());
    if (json.is_number()) return json.is_integer() ? integer(json.integer()) : real(json.number());
    if (json.is_string()) return string(Text(json.string(), trusts && trusts(json) ? 0 : kFromInput));
    Values keys, items;
    for (const Json& child : json.is_array() ? json.elements() : json.members()) {
        if (json.is_object()) keys.push_back(string(Text(child.key(), kFromInput)));
        items.push_back(from_json(child, trusts));
    }
    return json.is_array() ? list(std::move(items)) : dict(std::move(keys), std::move(items));
}

const Value& as_key(const Value& value) {
    Budget::spend();
    if (value.is(Kind::List) || value.is(Kind::Dict)) value.refuse("a key");
    if (value.is(Kind::Tuple)) std::for_each(value.items().begin(), value.items().end(), as_key);
    return value;
}

Value dict_of(const Values& keys, const Values& items) {
    Values distinct, kept;
    for (size_t i = 0; i < keys.size(); i++) {
        as_key(keys[i]);
        size_t at = 0;
        while (at < distinct.size() && !equals(distinct[at], keys[i])) at++;
        if (at == distinct.size()) distinct.push_back(keys[i]), kept.emplace_back();
        kept[at] = items[i];
    }
    return Value::dict(std::move(distinct), std::move(kept));
}

// ---- Reading them

bool Value::truth() const {
    switch (kind_) {
        case Kind::Undefined:
        case Kind::None: return false;
        case Kind::Boolean:
        case Kind::Integer:
        case Kind::Float: return number() != 0;
        case Kind::String: return text().size() > 0;
        case Kind::List:
        case Kind::Tuple:
        case Kind::Dict: return !items().empty();
        case Kind::Generator:  // even an empty one
        case Kind::Method:
        case Kind::Object: break;
    }
    return true;
}

int64_t Value::whole() const {
    if (!is_whole()) refuse("an integer");
    return integer_;
}

double Value::number() const {
    if (!is_number()) refuse("a number");
    return is_whole() ? static_cast<double>(integer_) : real_;
}

const Text& Value::text() const {
    if (!is(Kind::String)) refuse("a string");
    return contents_->text;
}

std::shared_ptr<Object> Value::object() const {
    if (!is(Kind::Object)) refuse("a macro or a namespace");
    std::shared_ptr<Object> object = contents_->object.lock();
    if (!object) fail("using a loop or a macro after the block that made it is not implemented");
    return object;
}

const Values& Value::items() const { return contents_->items; }
const Values& Value::keys() const { return contents_->keys; }
const std::string& Value::name() const { return contents_->text.bytes; }

const Value* Value::find(const Value& key) const {
    for (size_t i = 0; i < keys().size(); i++) {
        if (equals(keys()[i], key)) return &items()[i];
    }
    return nullptr;
}

Values Value::iterate(size_t most) const {
    Values visited;
    if (is(Kind::Undefined)) return visited;
    if (is(Kind::String)) {
        for (size_t at = 0; at < text().size() && visited.size() < most; at = after(bytes(), at)) {
            visited.push_back(string(text().slice(at, after(bytes(), at))));
        }
        return visited;
    }
    if (!is_list_or_tuple() && !is(Kind::Dict) && !is(Kind::Generator)) refuse("something to iterate over");
    const Values& all = is(Kind::Dict) ? keys() : items();
    const size_t first = contents_->taken, count = std::min(most, all.size() - first);
    Budget::spend(count);
    if (is(Kind::Generator)) contents_->taken += count;
    return {all.begin() + first, all.begin() + first + count};
}

std::string Value::describe() const {
    constexpr const char* kNames[] = {"an undefined value",
                                      "none",
                                      "a boolean",
                                      "an integer",
                                      "a float",
                                      "a string",
                                      "a list",
                                      "a tuple",
                                      "a generator",
                                      "a dict",
                                      "a function",
                                      "a namespace, loop or macro"};
    return is(Kind::Undefined) && contents_ ? "the undefined " + quote(name()) : kNames[static_cast<int>(kind_)];
}

void Value::refuse(const char* expected) const { fail("expected %s, and found %s", expected, describe().c_str()); }

Value Object::attribute(const std::string& name) { return Value::undefined(name); }
Value Object::call(const Arguments&) { fail("a namespace or a loop cannot be called"); }

Values Arguments::bind(const std::string& callee, const std::vector<std::string_view>& parameters,
                       size_t required) const {
    if (positional.size() > parameters.size()) {
        fail("%s with %zu arguments is not implemented", quote(callee).c_str(), positional.size());
    }
    Values bound = positional;
    bound.resize(parameters.size());
    for (const auto& [name, value] : named) {
        Budget::spend(parameters.size());
        const size_t at = std::find(parameters.begin(), parameters.end(), name) - parameters.begin();
        if (at == bound.size() || bound[at].is_given()) {
            fail("%s does not take the argument %s here", quote(callee).c_str(), quote(name).c_str());
        }
        bound[at] = value;
    }
    for (size_t i = 0; i < required; i++) {
        if (!bound[i].is_given()) fail("%s needs the argument %s", quote(callee).c_str(), quote(parameters[i]).c_str());
    }
    return bound;
}

}  // namespace llmc::jinja
