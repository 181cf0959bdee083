// JSON values. Asking a parsed value for what it does not hold is an Error that names the file and the key.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace llmc {

// Well above real use: Llama 3's tokenizer.json has 17 MB and a million values, and nests 6 deep.
constexpr uint64_t kMaxJsonBytes = uint64_t{256} << 20;
constexpr size_t kMaxJsonValues = size_t{4} << 20;
constexpr size_t kMaxJsonDepth = 64;

class Json {
  public:
    // Strict, but for a leading byte-order mark; refuses duplicate keys. `source` is what errors call the text.
    static Json parse(std::string_view text, const std::string& source);
    static Json load(const std::string& path, uint64_t most_bytes = kMaxJsonBytes);

    bool is_null() const { return type_ == Type::kNull; }
    bool is_boolean() const { return type_ == Type::kBoolean; }
    bool is_integer() const { return type_ == Type::kInteger; }
    bool is_number() const { return is_integer() || type_ == Type::kReal; }
    bool is_string() const { return type_ == Type::kString; }
    bool is_array() const { return type_ == Type::kArray; }
    bool is_object() const { return type_ == Type::kObject; }

    bool boolean() const;
    int64_t integer(int64_t least = INT64_MIN, int64_t most = INT64_MAX) const;  // 3.0 counts as whole
    double number() const;
    const std::string& string() const;
    const std::vector<Json>& elements() const;       // of an array
    const std::vector<Json>& members() const;        // of an object, in the file's order
    const std::string& key() const { return key_; }  // of a member

    // Both search an object from the front. `find` gives nullptr for a member that is absent or null.
    const Json& at(std::string_view key) const;
    const Json* find(std::string_view key) const;

    bool boolean_or(std::string_view key, bool fallback) const;
    int64_t integer_or(std::string_view key, int64_t fallback, int64_t least = INT64_MIN,
                       int64_t most = INT64_MAX) const;
    double number_or(std::string_view key, double fallback) const;
    std::string string_or(std::string_view key, const std::string& fallback) const;

    // "config.json: rope_scaling.factor"
    std::string where() const;
    // Throws "WHERE is VALUE; REASON", with a long value shortened.
    [[noreturn]] void refuse(const std::string& reason) const;

    // ---- Writing: Json::object().set("n", 3).set("ids", Json::array(ids)).dump()

    Json() = default;  // null
    Json(bool value) : type_(Type::kBoolean), integer_(value) {}
    template <class Int, std::enable_if_t<std::is_integral_v<Int>, int> = 0>
    Json(Int value) : type_(Type::kInteger), integer_(static_cast<int64_t>(value)) {}
    Json(double value) : type_(Type::kReal), real_(value) {}
    Json(float value);  // by its shortest decimal form: 1e-5f is written as 1e-05
    Json(std::string value) : type_(Type::kString), string_(std::move(value)) {}
    Json(const char* value) : Json(std::string(value)) {}

    static Json object() { return Json(Type::kObject); }
    static Json array() { return Json(Type::kArray); }
    template <class Value>
    static Json array(const std::vector<Value>& values) {
        Json result = array();
        for (const Value& value : values) result.push(value);
        return result;
    }

    Json& set(std::string key, Json value);     // replaces a member of that name
    Json& append(std::string key, Json value);  // for large objects: the caller knows that the key is new
    Json& push(Json value);

    // One line if `indent` is 0. Bytes that are not UTF-8 become U+FFFD, and numbers that are not finite become null.
    std::string dump(int indent = 0) const;
    void save(const std::string& path) const;  // indented, and atomic

  private:
    enum class Type { kNull, kBoolean, kInteger, kReal, kString, kArray, kObject };
    // Where a container lies. The root's parent holds the source's name as its step.
    struct Place {
        std::shared_ptr<const Place> parent;
        std::string step;  // of a member
        uint32_t index;    // of an element
        bool is_array;
    };
    class Builder;

    explicit Json(Type type) : type_(type) {}
    void expect(Type type, const char* name) const;
    static std::string name_of(const Place* parent, const std::string& key, uint32_t index);
    void dump_to(std::string& out, int indent, int depth) const;

    Type type_ = Type::kNull;
    uint32_t index_ = 0;  // among its siblings
    int64_t integer_ = 0;
    double real_ = 0;
    std::string string_, key_;
    std::vector<Json> children_;
    std::shared_ptr<const Place> parent_;
};

}  // namespace llmc
