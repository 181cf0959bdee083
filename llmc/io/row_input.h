// Files of rows, in every format, as batches of JSON values that any thread can parse.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "llmc/io/json.h"
#include "llmc/io/text_input.h"

namespace llmc {

// kJson is JSON Lines or an array. kCsv is TSV too, as the header shows the separator.
enum class InputFormat { kByName, kText, kJson, kCsv, kParquet, kArrow };

struct InputOptions {
    InputFormat format = InputFormat::kByName;
    TextOptions text;
    bool no_quoting = false;  // in CSV, quotation marks are ordinary characters
    bool skip_bad_rows = false;
};

// What a reader wants of a table. JSON rows always come whole.
struct Columns {
    std::vector<std::string> names;  // a table must have one of these, in any letter case
    bool others = false;             // or else the other columns are not read, and are null in each row
    std::string advice;              // for a table that has none of `names`
};

// What became of an input's rows. Threads share it.
class RowTally {
  public:
    std::atomic<int64_t> read{0}, skipped{0};
    std::atomic<int64_t> empty{0};  // those read whose text is ""

    // `position` orders the rows, so that the first error is the same on any number of threads.
    void skip(int64_t position, const std::string& error);
    // Prints notes on the skipped and the empty. It is an Error if rows were skipped and none was read.
    void report(const std::string& input) const;

  private:
    friend class RowInput;
    int64_t found_ = 0;
    std::mutex mutex_;
    int64_t first_position_ = INT64_MAX;
    std::string first_error_;
};

struct RowBatch {
    using Visit = std::function<void(const Json& row)>;
    struct Row {
        size_t start, bytes;  // in `text`
        int64_t number;
    };
    std::string text;
    std::vector<Row> rows;
    std::string place;  // "a.csv line ", "a.parquet row "
    InputFormat format = InputFormat::kJson;
    bool skip_bad_rows = false;
    std::shared_ptr<RowTally> counts;
    int64_t first_position = 0;

    // A row is bad if it cannot be parsed, or if `read` throws an Error for it. `use` is optional, and follows `read`
    // for each good row; what it throws is never put down to the row.
    void for_each_row(const Visit& read, const Visit& use = nullptr) const;
};

class TableInput;

// Finds where rows begin and end, and leaves parsing them to RowBatch. A row may be as long as kMaxJsonBytes.
class RowInput {
  public:
    // `format` is kJson, kCsv, kParquet or kArrow.
    RowInput(ByteInput& bytes, InputFormat format, const InputOptions& options, const Columns& columns,
             std::shared_ptr<RowTally> counts);
    ~RowInput();

    bool read(RowBatch& batch);  // a megabyte or so; false at the end

  private:
    enum class Layout { kUnknown, kLines, kArray, kIndentedObjects, kAfterArray };
    void choose_layout();
    void find_lines();
    void find_values();
    void end_row(size_t end);
    void end_file();
    std::string place() const;

    std::string name_;
    InputFormat format_;
    bool skip_bad_rows_;
    std::shared_ptr<RowTally> counts_;
    std::unique_ptr<TextInput> text_;  // one of these two
    std::unique_ptr<TableInput> table_;

    Layout layout_ = Layout::kUnknown;
    std::string pending_;
    std::vector<RowBatch::Row> rows_;  // in pending_
    size_t row_start_ = 0, scanned_ = 0;
    int64_t number_ = 1, depth_ = 0;
    bool in_string_ = false, ended_ = false;
};

// CSV has only strings, so a number or a list in one is written as JSON. This parses a string, and copies the rest.
Json unquoted(const Json& value);

}  // namespace llmc
