// Values as text: Python's str and repr, its json.dumps, and MarkupSafe's escape.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>

#include "llmc/text/jinja/characters.h"
#include "llmc/text/jinja/value.h"

namespace llmc::jinja {
namespace {

// The shortest digits that read back as the same number, with an exponent only outside Python's range.
std::string real_text(double value) {
    if (std::isnan(value)) return "nan";
    const bool is_plain = value == 0 || (std::abs(value) >= 1e-4 && std::abs(value) < 1e16);
    char digits[40];
    const auto form = is_plain ? std::chars_format::fixed : std::chars_format::scientific;
    const std::string text(digits, std::to_chars(digits, digits + sizeof digits, value, form).ptr);
    return is_plain && text.find('.') == std::string::npos ? text + ".0" : text;
}

// `escape` gives a character's replacement, which keeps its marks, or an empty string to leave it as it is.
template <class Escape>
void append_escaped(Text& out, const Text& text, Escape escape) {
    Budget::spend(text.size() / 4);
    size_t copied = 0;
    for (size_t at = 0; at < text.size(); at = after(text.bytes, at)) {
        const std::string replacement = escape(code_at(text.bytes, at));
        if (replacement.empty()) continue;
        out.append(text, copied, at);
        out.append(replacement, text.marks[at]);
        copied = after(text.bytes, at);
    }
    out.append(text, copied);
}

// Those that repr and JSON have in common.
std::string short_escape(char32_t code, char quotation_mark) {
    if (code == '\\' || code == static_cast<char32_t>(quotation_mark)) return {'\\', static_cast<char>(code)};
    return code == '\n' ? "\\n" : code == '\r' ? "\\r" : code == '\t' ? "\\t" : "";
}

// Controls, other spaces, the usual format characters and private use. Python also escapes what Unicode has not
// assigned, which changes with its version.
bool repr_escapes(char32_t code) {
    constexpr std::pair<char32_t, char32_t> kRanges[] = {{0, 0x1F},        {0x7F, 0xA0},     {0xAD, 0xAD},
                                                         {0x200B, 0x200F}, {0x2028, 0x202F}, {0x2060, 0x206F},
                                                         {0xE000, 0xF8FF}, {0xFEFF, 0xFEFF}, {0xE0000, 0xE007F}};
    for (const auto& [first, last] : kRanges) {
        if (code >= first && code <= last) return true;
    }
    return code != ' ' && is_space(code);
}

void append_repr(Text& out, const Value& value) {
    switch (value.kind()) {
        case Kind::Undefined: return out.append("Undefined");
        case Kind::None: return out.append("None");
        case Kind::Boolean: return out.append(value.truth() ? "True" : "False");
        case Kind::Integer: return out.append(std::to_string(value.whole()));
        case Kind::Float: return out.append(real_text(value.number()));
        case Kind::String: {
            const auto has = [&](char c) { return value.bytes().find(c) != std::string::npos; };
            const char* mark = has('\'') && !has('"') ? "\"" : "'";
            out.append(mark);
            append_escaped(out, value.text(), [&](char32_t code) {
                const std::string common = short_escape(code, *mark);
                if (!common.empty() || !repr_escapes(code)) return common;
                return format(code < 0x100 ? "\\x%02x" : code < 0x10000 ? "\\u%04x" : "\\U%08x", unsigned{code});
            });
            return out.append(mark);
        }
        case Kind::Generator:  // Python would print an address
        case Kind::Method:
        case Kind::Object: value.refuse("something to print");
        case Kind::List:
        case Kind::Tuple:
        case Kind::Dict: break;
    }
    const std::string_view brackets = value.is(Kind::List) ? "[]" : value.is(Kind::Tuple) ? "()" : "{}";
    out.append(brackets.substr(0, 1));
    for (size_t i = 0; i < value.items().size(); i++) {
        if (i > 0) out.append(", ");
        if (value.is(Kind::Dict)) append_repr(out, value.keys()[i]), out.append(": ");
        append_repr(out, value.items()[i]);
    }
    if (value.is(Kind::Tuple) && value.items().size() == 1) out.append(",");
    out.append(brackets.substr(1));
}

struct JsonWriter {
    bool ensure_ascii = false, sort_keys = false, indents = false;
    Text indent, comma, colon, out;

    void write_string(const Text& text) {
        out.append("\"");
        append_escaped(out, text, [&](char32_t code) -> std::string {
            const std::string common = short_escape(code, '"');
            if (!common.empty() || (code >= 0x20 && (code < 0x7F || !ensure_ascii))) return common;
            if (code == '\b' || code == '\f') return code == '\b' ? "\\b" : "\\f";
            if (code < 0x10000) return format("\\u%04x", unsigned{code});
            return format("\\u%04x\\u%04x", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));  // a surrogate pair
        });
        out.append("\"");
    }

    static Text scalar(const Value& value) {
        if (value.is(Kind::None)) return Text("null");
        if (value.is(Kind::Boolean)) return Text(value.truth() ? "true" : "false");
        if (!value.is_number()) value.refuse("something that JSON can hold");
        if (std::isfinite(value.number())) return to_text(value);
        return Text(std::isnan(value.number()) ? "NaN" : value.number() > 0 ? "Infinity" : "-Infinity");
    }

    void new_line(int depth) {
        if (!indents) return;
        out.append("\n");
        for (int i = 0; i < depth; i++) out.append(indent);
    }

    void write(const Value& value, int depth) {
        const bool is_dict = value.is(Kind::Dict);
        if (value.is(Kind::String)) return write_string(value.text());
        if (!is_dict && !value.is_list_or_tuple()) return out.append(scalar(value));
        const Values& keys = value.keys();
        std::vector<size_t> order(value.items().size());
        std::iota(order.begin(), order.end(), 0);
        if (is_dict && sort_keys) {
            std::stable_sort(order.begin(), order.end(),
                             [&](size_t a, size_t b) { return compare("<", keys[a], keys[b]); });
        }
        out.append(is_dict ? "{" : "[");
        for (const size_t i : order) {
            if (i != order[0]) out.append(comma);
            new_line(depth + 1);
            if (is_dict) write_string(keys[i].is(Kind::String) ? keys[i].text() : scalar(keys[i])), out.append(colon);
            write(value.items()[i], depth + 1);
        }
        if (!order.empty()) new_line(depth);
        out.append(is_dict ? "}" : "]");
    }
};

}  // namespace

Text to_text(const Value& value) {
    Text text;
    if (value.is(Kind::String)) {
        text.append(value.text());
    } else if (!value.is(Kind::Undefined)) {
        append_repr(text, value);
    }
    return text;
}

// transformers puts json.dumps in the place of Jinja's filter, which would sort keys and escape HTML.
Value to_json(const Value& value, const Arguments& options) {
    const Values bound = options.bind("tojson", {"ensure_ascii", "indent", "separators", "sort_keys"});
    const Value &indent = bound[1], &separators = bound[2];
    JsonWriter writer;
    writer.ensure_ascii = bound[0].truth(), writer.sort_keys = bound[3].truth();
    writer.indents = indent.is_given() && !indent.is(Kind::None);
    if (writer.indents)
        writer.indent = (indent.is_whole() ? arithmetic("*", Value::string(" "), indent) : indent).text();
    writer.comma = Text(writer.indents ? "," : ", "), writer.colon = Text(": ");
    if (separators.truth()) {
        const Values pair = separators.iterate();
        if (pair.size() != 2) separators.refuse("two separators");
        writer.comma = pair[0].text(), writer.colon = pair[1].text();
    }
    writer.write(value, 0);
    return Value::string(std::move(writer.out));
}

Text escape_html(const Value& value) {
    if (value.is_markup()) return to_text(value);
    Text out;
    append_escaped(out, to_text(value), [](char32_t code) -> std::string {
        if (code == '"' || code == '\'') return format("&#%u;", unsigned{code});
        return code == '&' ? "&amp;" : code == '<' ? "&lt;" : code == '>' ? "&gt;" : "";
    });
    return out;
}

}  // namespace llmc::jinja
