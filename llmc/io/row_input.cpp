#include "llmc/io/row_input.h"

#include <cinttypes>
#include <utility>

#include "llmc/base/notice.h"
#include "llmc/io/byte_input.h"
#include "llmc/io/progress.h"
#include "llmc/io/table_input.h"
#include "llmc/io/utf8.h"

namespace llmc {
namespace {

constexpr const char* kJsonSpace = " \t\r\n";

Json parse_row(std::string_view text, const std::string& where, InputFormat format) {
    if (format == InputFormat::kCsv && text[0] == kBadRowMark) {
        fail("%s %s", where.c_str(), std::string(text.substr(1)).c_str());
    }
    try {
        return Json::parse(text, where);
    } catch (const Error&) {
        const size_t valid = valid_utf8_length(text);
        if (valid == text.size()) throw;
        if (format == InputFormat::kJson || format == InputFormat::kCsv)
            refuse_undecodable(where, "UTF-8", text[valid]);
        fail("%s holds bytes that are not UTF-8 text", where.c_str());
    }
}

std::string rows_in_words(int64_t count, const char* kind) {
    return format("%s %srow%s", format_count(count).c_str(), kind, count == 1 ? "" : "s");
}

}  // namespace

void RowTally::skip(int64_t position, const std::string& error) {
    skipped++;
    const std::lock_guard<std::mutex> lock(mutex_);
    if (position > first_position_) return;
    first_position_ = position;
    first_error_ = error;
}

void RowTally::report(const std::string& input) const {
    if (skipped > 0 && read == 0) fail("every row of %s is bad. The first: %s", input.c_str(), first_error_.c_str());
    if (skipped > 0) {
        notice("note: skipped %s of %s in %s. The first: %s", rows_in_words(skipped, "bad ").c_str(),
               format_count(skipped + read).c_str(), input.c_str(), first_error_.c_str());
    }
    if (empty > 0) notice("note: %s has %s with no text", input.c_str(), rows_in_words(empty, "").c_str());
}

void RowBatch::for_each_row(const Visit& read, const Visit& use) const {
    for (size_t i = 0; i < rows.size(); i++) {
        Json row;
        try {
            const std::string_view json = std::string_view(text).substr(rows[i].start, rows[i].bytes);
            row = parse_row(json, place + std::to_string(rows[i].number), format);
            read(row);
        } catch (const Error& error) {
            if (!skip_bad_rows) fail("%s. --skip-bad-rows leaves such rows out", error.what());
            counts->skip(first_position + static_cast<int64_t>(i), error.what());
            continue;
        }
        counts->read++;
        if (use) use(row);
    }
}

RowInput::RowInput(ByteInput& bytes, InputFormat format, const InputOptions& options, const Columns& columns,
                   std::shared_ptr<RowTally> counts)
    : name_(bytes.name()), format_(format), skip_bad_rows_(options.skip_bad_rows), counts_(std::move(counts)) {
    if (format == InputFormat::kJson) {
        text_ = std::make_unique<TextInput>(bytes, options.text, TextInput::InvalidUtf8::kKeep);
    } else {
        table_ = std::make_unique<TableInput>(bytes, format, options, columns);
        layout_ = Layout::kLines;
    }
}

RowInput::~RowInput() = default;

std::string RowInput::place() const {
    const bool has_lines = format_ == InputFormat::kCsv || (text_ && layout_ <= Layout::kLines);
    return name_ + (has_lines ? " line " : " row ");
}

// By how the text starts: `[`, or `{` alone on its line as JSON is indented, or anything else.
void RowInput::choose_layout() {
    const size_t mark = starts_with(pending_, "\xEF\xBB\xBF") ? 3 : 0;  // which --raw leaves in
    const size_t first = pending_.find_first_not_of(kJsonSpace, mark);
    if (first == std::string::npos) return;
    const size_t next = pending_.find_first_not_of(" \t\r", first + 1);
    const bool ends_line = next != std::string::npos && pending_[next] == '\n';
    layout_ = pending_[first] == '['                ? Layout::kArray
              : pending_[first] == '{' && ends_line ? Layout::kIndentedObjects
                                                    : Layout::kLines;
    if (layout_ == Layout::kLines) return;
    number_ = 1;
    row_start_ = scanned_ = first + (layout_ == Layout::kArray);
}

// The row is what lies before `end`, unless that is blank.
void RowInput::end_row(size_t end) {
    const std::string_view text = std::string_view(pending_).substr(row_start_, end - row_start_);
    const size_t first = text.find_first_not_of(kJsonSpace);
    const size_t skipped = layout_ == Layout::kLines ? 0 : first;  // an error's column counts from the line's start
    if (first != std::string::npos) rows_.push_back({row_start_ + skipped, text.size() - skipped, number_});
    number_++;
}

void RowInput::find_lines() {
    for (size_t end; (end = pending_.find('\n', scanned_)) != std::string::npos; row_start_ = scanned_ = end + 1) {
        end_row(end);
    }
    scanned_ = pending_.size();
}

// Counts brackets outside strings. Whether they match, and all else, is for the parser of each row to judge.
void RowInput::find_values() {
    for (; scanned_ < pending_.size(); scanned_++) {
        const char byte = pending_[scanned_];
        if (in_string_) {
            if (byte == '\n')
                fail("%s%" PRId64 " has a string that is not closed on its line", place().c_str(), number_);
            in_string_ = byte != '"';
            scanned_ += byte == '\\';
        } else if (layout_ == Layout::kAfterArray) {
            if (std::string_view(kJsonSpace).find(byte) == std::string::npos) {
                fail("%s has more after its JSON array; a file is one array of rows, or has an object on each line",
                     name_.c_str());
            }
            row_start_ = scanned_ + 1;
        } else if (layout_ == Layout::kArray && depth_ == 0 && (byte == ',' || byte == ']')) {
            end_row(scanned_);
            row_start_ = scanned_ + 1;
            if (byte == ']') layout_ = Layout::kAfterArray;
        } else if (byte == '}' || byte == ']') {
            if (--depth_ < 0) fail("%s%" PRId64 " closes a bracket that is not open", place().c_str(), number_);
            if (depth_ > 0 || layout_ == Layout::kArray) continue;
            end_row(scanned_ + 1);
            row_start_ = scanned_ + 1;
        } else {
            depth_ += byte == '{' || byte == '[';
            in_string_ = byte == '"';
        }
    }
}

void RowInput::end_file() {
    if (layout_ == Layout::kArray || depth_ > 0) {
        fail("%s is cut short, or a bracket is not closed: it ends inside row %" PRId64, name_.c_str(), number_);
    }
    end_row(pending_.size());
    row_start_ = pending_.size();
    ended_ = true;
}

bool RowInput::read(RowBatch& batch) {
    while (rows_.empty() && !ended_) {
        pending_.erase(0, row_start_);  // blank lines
        scanned_ -= std::exchange(row_start_, 0);
        if (pending_.size() > kMaxJsonBytes) {
            fail("%s%" PRId64 " is over the limit of 256 MiB for JSON", place().c_str(), number_);
        }
        if (!(text_ ? text_->read(pending_) : table_->read(pending_))) {
            end_file();
            break;
        }
        if (layout_ == Layout::kUnknown) choose_layout();
        layout_ <= Layout::kLines ? find_lines() : find_values();
    }
    std::string unfinished = pending_.substr(row_start_);
    batch = {std::exchange(pending_, std::move(unfinished)),
             std::exchange(rows_, {}),
             place(),
             format_,
             skip_bad_rows_,
             counts_,
             counts_->found_};
    scanned_ -= std::exchange(row_start_, 0);
    counts_->found_ += static_cast<int64_t>(batch.rows.size());
    return !batch.rows.empty();
}

Json unquoted(const Json& value) {
    if (!value.is_string()) return value;
    try {
        return Json::parse(value.string(), value.where());
    } catch (const Error&) {
        value.refuse("expected a number such as 0.5, or a list, as JSON writes them");
    }
}

}  // namespace llmc
