// Parses JSON within limits. The only file that includes nlohmann-json, which is slow to compile.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "llmc/base/error.h"
#include "llmc/io/file.h"
#include "llmc/io/json.h"
#include "llmc/io/signature.h"
#include "llmc/io/utf8.h"

namespace llmc {
namespace {

// The parser's message without its error code, its position, or the raw bytes that it quotes.
std::string cause_of(const std::exception& error) {
    std::string text = error.what();
    const size_t quoted = std::min(text.find("; last read:"), text.find(" parsing '"));
    text.resize(std::min(text.size(), quoted));
    const size_t dash = text.find(" - ");
    return text.substr(dash != std::string::npos ? dash + 3 : text.find("] ") + 2);
}

// `offset` is that of the last byte read.
std::string position_in(std::string_view text, size_t offset) {
    const std::string_view before = text.substr(0, offset);
    const size_t column = before.size() - (before.rfind('\n') + 1) + 1;
    if (text.find('\n') == std::string::npos) return format("column %zu", column);
    return format("line %zu, column %zu", static_cast<size_t>(std::count(before.begin(), before.end(), '\n')) + 1,
                  column);
}

std::string excerpt(std::string_view text, size_t offset) {
    constexpr size_t kEachSide = 12;
    const size_t start = utf8_start(text, offset - std::min(offset, kEachSide));
    return Json(std::string(text.substr(start, utf8_start(text, offset + kEachSide) - start))).dump();
}

}  // namespace

// The receiver of nlohmann-json's SAX events.
class Json::Builder {
  public:
    Builder(std::string_view text, const std::string& source)
        : text_(text), source_(source), places_{std::make_shared<Place>(Place{nullptr, source, 0, false})} {}

    Json take() { return std::move(top_.children_.front()); }

    bool null() { return add(Json()); }
    bool boolean(bool value) { return add(value); }
    bool number_integer(int64_t value) { return add(value); }
    bool number_unsigned(uint64_t value) {
        return value > INT64_MAX ? number_float(static_cast<double>(value), std::to_string(value)) : add(value);
    }
    // The digits are kept for `dump`, since a double cannot hold a long id or decimal.
    bool number_float(double value, const std::string& digits) {
        Json number(value);
        number.string_ = digits;
        return add(std::move(number));
    }
    bool string(std::string& value) { return add(std::move(value)); }
    bool binary(nlohmann::json::binary_t&) { return false; }  // JSON text has none
    bool start_object(size_t) { return open(object()); }
    bool start_array(size_t) { return open(array()); }
    bool end_array() { return close(); }

    bool key(std::string& name) {
        key_ = std::move(name);
        return true;
    }

    bool end_object() {
        const Json& object = *open_.back();
        keys_.clear();
        for (const Json& member : object.children_)
            keys_.emplace_back(std::hash<std::string>()(member.key_), member.key_);
        std::sort(keys_.begin(), keys_.end());
        const auto twice = std::adjacent_find(keys_.begin(), keys_.end());
        if (twice != keys_.end()) fail("%s is given twice", object.at(twice->second).where().c_str());
        return close();
    }

    bool parse_error(size_t bytes_read, const std::string&, const std::exception& error) {
        const size_t offset = std::min(std::max<size_t>(bytes_read, 1), text_.size()) - 1;
        fail("%s is not valid JSON at %s, near %s: %s", source_.c_str(), position_in(text_, offset).c_str(),
             excerpt(text_, offset).c_str(), cause_of(error).c_str());
    }

  private:
    bool add(Json value) {
        if (++values_ > kMaxJsonValues)
            fail("%s has more than the limit of %zu JSON values", source_.c_str(), kMaxJsonValues);
        Json& parent = *open_.back();
        value.parent_ = places_.back();
        value.index_ = parent.children_.size();
        if (parent.is_object()) value.key_ = std::move(key_);
        parent.children_.push_back(std::move(value));
        return true;
    }

    bool open(Json container) {
        if (open_.size() > kMaxJsonDepth) fail("%s nests deeper than the limit of %zu", source_.c_str(), kMaxJsonDepth);
        add(std::move(container));
        Json& added = open_.back()->children_.back();  // stays put: its parent grows only after it closes
        open_.push_back(&added);
        places_.push_back(std::make_shared<Place>(Place{added.parent_, added.key_, added.index_, added.is_array()}));
        return true;
    }

    bool close() {
        open_.pop_back();
        places_.pop_back();
        return true;
    }

    std::string_view text_;
    const std::string& source_;
    Json top_ = array();
    std::vector<Json*> open_{&top_};
    std::vector<std::shared_ptr<const Place>> places_;
    std::string key_;
    std::vector<std::pair<size_t, std::string_view>> keys_;  // the hash first, as it sorts faster
    size_t values_ = 0;
};

Json Json::parse(std::string_view text, const std::string& source) {
    const char* name = source.c_str();
    if (text.empty()) fail("%s is empty; expected JSON", name);
    if (text.size() > kMaxJsonBytes) fail("%s is over the limit of 256 MiB for JSON", name);
    if (const char* kind = foreign_format(text)) fail("%s is %s, not JSON", name, kind);
    // The parser would take a zero byte for the end, and ignore the rest.
    if (text.find('\0') != std::string::npos) {
        fail("%s is not valid JSON: it has zero bytes. If it is UTF-16, save it as UTF-8", name);
    }
    Builder builder(text, source);
    nlohmann::json::sax_parse(text.data(), text.data() + text.size(), &builder);
    return builder.take();
}

Json Json::load(const std::string& path, uint64_t most_bytes) { return parse(read_file(path, most_bytes), path); }

}  // namespace llmc
