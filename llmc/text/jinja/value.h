// A template's values, which behave as Python's do, and the budget that all work on them is charged to.
#pragma once

#include <initializer_list>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/text/jinja/template.h"

namespace llmc::jinja {

// Of expressions, statements and macro calls within each other, and of values. It keeps the stack under 8 MiB even with
// sanitizers.
constexpr int kMaxDepth = 400;

// While one exists, its thread's work on values is charged to it. So no operation can forget to pass it on.
class Budget {
  public:
    explicit Budget(const Limits& limits);
    ~Budget();
    Budget(const Budget&) = delete;
    Budget& operator=(const Budget&) = delete;

    static void spend(size_t steps = 1);
    static void spend_bytes(size_t bytes) { spend(1 + bytes / 64); }
    static void check_text(size_t bytes);
    static void hold(int64_t bytes);  // negative gives them back, and never throws

  private:
    const Limits limits_;
    int64_t steps_ = 0, held_ = 0;
};

// Counts one level of recursion for as long as it lives.
class Descent {
  public:
    explicit Descent(int& depth) : depth_(depth) {
        if (depth_ >= kMaxDepth) fail("it nests or recurses deeper than the limit of %d", kMaxDepth);
        depth_++;
    }
    ~Descent() { depth_--; }

  private:
    int& depth_;
};

enum class Kind { Undefined, None, Boolean, Integer, Float, String, List, Tuple, Generator, Dict, Method, Object };

class Value;
using Values = std::vector<Value>;
struct Arguments;

// A namespace, a loop or a macro. The renderer owns them, and values only refer to them, so there are no cycles.
class Object {
  public:
    virtual ~Object() = default;
    virtual Value attribute(const std::string& name);
    virtual Value call(const Arguments& arguments);
};

// Immutable, so copies share their contents.
class Value {
  public:
    Value() = default;  // an argument that was not given
    ~Value();
    Value(const Value&);
    Value(Value&&) noexcept = default;
    Value& operator=(const Value&);
    Value& operator=(Value&&) noexcept;

    static Value undefined(std::string_view name);
    static Value none() { return Value(Kind::None); }
    static Value boolean(bool value) { return Value(Kind::Boolean, value); }
    static Value integer(int64_t value) { return Value(Kind::Integer, value); }
    static Value real(double value) { return Value(Kind::Float, 0, value); }
    static Value string(Text text, bool is_markup = false);
    static Value string(std::string_view text) { return string(Text(text)); }
    static Value sequence(Kind kind, Values items);
    static Value list(Values items) { return sequence(Kind::List, std::move(items)); }
    static Value dict(Values keys, Values items);                   // the keys all differ
    static Value method(const Value& self, std::string_view name);  // of none: a global function
    static Value object(const std::shared_ptr<Object>& object);
    static Value from_json(const Json& json, bool (*trusts)(const Json&));

    Kind kind() const { return kind_; }
    bool is(Kind kind) const { return kind_ == kind; }
    bool is_given() const { return kind_ != Kind::Undefined || contents_; }
    bool is_whole() const { return is(Kind::Boolean) || is(Kind::Integer); }
    bool is_number() const { return is_whole() || is(Kind::Float); }
    bool is_list_or_tuple() const { return is(Kind::List) || is(Kind::Tuple); }
    bool is_markup() const { return is(Kind::String) && integer_ != 0; }  // it went through the filter `safe`
    bool truth() const;

    // Each refuses a value of another kind.
    int64_t whole() const;
    double number() const;
    const Text& text() const;
    const std::string& bytes() const { return text().bytes; }
    std::shared_ptr<Object> object() const;

    const Values& items() const;  // of a list or tuple; a dict's values; a method's self
    const Values& keys() const;
    const std::string& name() const;            // of a method, or of what is undefined
    const Value* find(const Value& key) const;  // in a dict
    // What `for` visits, up to `most` of them. A generator gives each item once.
    Values iterate(size_t most = SIZE_MAX) const;

    std::string describe() const;  // "a list"
    [[noreturn]] void refuse(const char* expected) const;

  private:
    struct Contents;
    explicit Value(Kind kind, int64_t integer = 0, double real = 0) : kind_(kind), integer_(integer), real_(real) {}
    static Value holding(Kind kind, Text text, Values items, Values keys);

    Kind kind_ = Kind::Undefined;
    int64_t integer_ = 0;
    double real_ = 0;
    std::shared_ptr<Contents> contents_;
};

struct Arguments {
    Values positional;
    std::vector<std::pair<std::string, Value>> named;

    // One value for each parameter. Refuses other arguments, and the lack of one of the first `required`.
    Values bind(const std::string& callee, const std::vector<std::string_view>& parameters, size_t required = 0) const;
};

// Refuses what Python cannot hash, and so cannot look up.
const Value& as_key(const Value& value);
// As Python's dict(zip(keys, items)): a key that comes again keeps its place and takes the later value.
Value dict_of(const Values& keys, const Values& items);

// ---- operators.cpp

bool equals(const Value& a, const Value& b);
// `op` is one of == != < <= > >= in, or "not in".
bool compare(std::string_view op, const Value& a, const Value& b);
// `op` is one of + - * / // % ** ~
Value arithmetic(std::string_view op, const Value& a, const Value& b);
Value attribute_of(const Value& value, const std::string& name);  // value.name
Value item_of(const Value& value, const Value& key);              // value[key]
Value slice_of(const Value& value, const Value& start, const Value& stop, const Value& step);
int64_t length_of(const Value& value);

// ---- printing.cpp

Text to_text(const Value& value);  // Python's str()
Value to_json(const Value& value, const Arguments& options);
Text escape_html(const Value& value);

// ---- methods.cpp and filters.cpp

bool has_method(const Value& self, const std::string& name);
Value call_method(const Value& self, const std::string& name, const Arguments& arguments);
Value apply_filter(const std::string& name, const Value& value, const Arguments& arguments);
bool apply_test(const std::string& name, const Value& value, const Arguments& arguments);

}  // namespace llmc::jinja
