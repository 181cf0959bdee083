// Reading a Json's contents, building one and writing it. The parser is in json_parse.cpp.
#include "llmc/io/json.h"

#include <algorithm>
#include <charconv>
#include <cinttypes>
#include <cmath>

#include "llmc/base/error.h"
#include "llmc/io/file.h"
#include "llmc/io/utf8.h"

namespace llmc {
namespace {

constexpr size_t kShownBytes = 80;

void dump_string(std::string& out, std::string_view text) {
    out += '"';
    for (const char *at = text.data(), *end = at + text.size(); at < end;) {
        const Utf8Char next = decode_utf8(at, end);
        if (!next.valid()) {
            out += kReplacementCharacter;
        } else if (*at == '"' || *at == '\\') {
            out += {'\\', *at};
        } else if (*at == '\n' || *at == '\t' || *at == '\r') {
            out += *at == '\n' ? "\\n" : *at == '\t' ? "\\t" : "\\r";
        } else if (next.code < 0x20 || (next.code >= 0x7F && next.code < 0xA0) || next.code == 0x2028 ||
                   next.code == 0x2029) {
            out += format("\\u%04x",
                          static_cast<unsigned>(next.code));  // controls, and what some tools take for line ends
        } else {
            out.append(at, next.bytes);
        }
        at += next.bytes;
    }
    out += '"';
}

std::string shortened(const std::string& text) {
    return text.size() <= kShownBytes ? text : text.substr(0, utf8_start(text, kShownBytes)) + "...";
}

std::string shown_key(const std::string& key) {
    std::string quoted;
    dump_string(quoted, shortened(key));
    return quoted.substr(1, quoted.size() - 2);
}

template <class Real>
std::string shortest_decimal(Real value) {
    char digits[32];
    return {digits, std::to_chars(digits, digits + sizeof digits, value).ptr};
}

}  // namespace

std::string Json::name_of(const Place* parent, const std::string& key, uint32_t index) {
    if (!parent) return "a JSON value";
    if (!parent->parent) return parent->step;
    const std::string outer = name_of(parent->parent.get(), parent->step, parent->index);
    const bool in_root = !parent->parent->parent;
    if (parent->is_array) return outer + (in_root ? ": [" : "[") + std::to_string(index) + "]";
    return outer + (in_root ? ": " : ".") + shown_key(key);
}

std::string Json::where() const { return name_of(parent_.get(), key_, index_); }

void Json::refuse(const std::string& reason) const {
    fail("%s is %s; %s", where().c_str(), shortened(dump()).c_str(), reason.c_str());
}

void Json::expect(Type type, const char* name) const {
    if (type_ != type) refuse(std::string("expected ") + name);
}

bool Json::boolean() const {
    expect(Type::kBoolean, "true or false");
    return integer_ != 0;
}

int64_t Json::integer(int64_t least, int64_t most) const {
    const bool whole_real = type_ == Type::kReal && std::abs(real_) <= 0x1p53 && real_ == std::floor(real_);
    if (!whole_real) expect(Type::kInteger, "a whole number");
    const int64_t value = whole_real ? static_cast<int64_t>(real_) : integer_;
    if (value < least || value > most) refuse(format("expected %" PRId64 " to %" PRId64, least, most));
    return value;
}

double Json::number() const {
    if (is_integer()) return static_cast<double>(integer_);
    expect(Type::kReal, "a number");
    return real_;
}

const std::string& Json::string() const {
    expect(Type::kString, "a string");
    return string_;
}

const std::vector<Json>& Json::elements() const {
    expect(Type::kArray, "an array");
    return children_;
}

const std::vector<Json>& Json::members() const {
    expect(Type::kObject, "an object");
    return children_;
}

const Json& Json::at(std::string_view key) const {
    std::string present;
    for (const Json& member : members()) {
        if (member.key_ == key) return member;
    }
    for (const Json& member : children_) {
        if (present.size() <= kShownBytes) present += (present.empty() ? "" : ", ") + shown_key(member.key_);
    }
    fail("%s has no \"%s\" (it has: %s)", where().c_str(), shown_key(std::string(key)).c_str(),
         present.empty() ? "nothing" : shortened(present).c_str());
}

const Json* Json::find(std::string_view key) const {
    for (const Json& member : members()) {
        if (member.key_ == key) return member.is_null() ? nullptr : &member;
    }
    return nullptr;
}

bool Json::boolean_or(std::string_view key, bool fallback) const {
    const Json* member = find(key);
    return member ? member->boolean() : fallback;
}

int64_t Json::integer_or(std::string_view key, int64_t fallback, int64_t least, int64_t most) const {
    const Json* member = find(key);
    return member ? member->integer(least, most) : fallback;
}

double Json::number_or(std::string_view key, double fallback) const {
    const Json* member = find(key);
    return member ? member->number() : fallback;
}

std::string Json::string_or(std::string_view key, const std::string& fallback) const {
    const Json* member = find(key);
    return member ? member->string() : fallback;
}

Json::Json(float value) : Json(std::strtod(shortest_decimal(value).c_str(), nullptr)) {}

Json& Json::set(std::string key, Json value) {
    const auto old = std::find_if(children_.begin(), children_.end(), [&](const Json& m) { return m.key_ == key; });
    if (old == children_.end() || !is_object()) return append(std::move(key), std::move(value));
    *old = std::move(value);
    old->key_ = std::move(key);
    return *this;
}

Json& Json::append(std::string key, Json value) {
    expect(Type::kObject, "an object");
    value.key_ = std::move(key);
    children_.push_back(std::move(value));
    return *this;
}

Json& Json::push(Json value) {
    expect(Type::kArray, "an array");
    children_.push_back(std::move(value));
    return *this;
}

void Json::dump_to(std::string& out, int indent, int depth) const {
    switch (type_) {
        case Type::kNull: out += "null"; return;
        case Type::kBoolean: out += integer_ ? "true" : "false"; return;
        case Type::kInteger: out += std::to_string(integer_); return;
        case Type::kString: dump_string(out, string_); return;
        case Type::kReal: {
            if (!string_.empty()) return static_cast<void>(out += string_);  // as it was read
            const std::string digits = std::isfinite(real_) ? shortest_decimal(real_) : "null";
            // Python tells 10000 from 10000.0, and transformers checks which it got.
            out += digits + (digits.find_first_of(".en") == std::string::npos ? ".0" : "");
            return;
        }
        case Type::kArray:
        case Type::kObject: break;
    }
    const auto new_line = [&](size_t level) {
        if (indent > 0) out.append(1, '\n').append(level * indent, ' ');
    };
    out += is_array() ? '[' : '{';
    for (const Json& child : children_) {
        if (&child != children_.data()) out += ',';
        new_line(depth + 1);
        if (is_object()) {
            dump_string(out, child.key_);
            out += indent > 0 ? ": " : ":";
        }
        child.dump_to(out, indent, depth + 1);
    }
    if (!children_.empty()) new_line(depth);
    out += is_array() ? ']' : '}';
}

std::string Json::dump(int indent) const {
    std::string out;
    dump_to(out, indent, 0);
    return out;
}

void Json::save(const std::string& path) const { write_file(path, dump(2) + "\n"); }

}  // namespace llmc
