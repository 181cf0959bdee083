// Parquet, Arrow, CSV and TSV as JSON Lines. Apache Arrow reads them in a program of its own, llmx-arrow, so that the
// others start without its 50 MB of libraries, and a file that crashes it is an Error here.
#pragma once

#include <sys/types.h>

#include <memory>
#include <string>

#include "llmc/io/byte_input.h"
#include "llmc/io/row_input.h"

namespace llmc {

// Starts a line of llmx-arrow's that says what is wrong with a row, in place of the row.
constexpr char kBadRowMark = '!';
// Its exit code for a table that has none of the columns.
constexpr int kNoSuchColumn = 2;

// Whether a header, such as "Max Tokens", spells a field's name: letter case, spaces, _ and - do not count.
bool is_column_for(std::string_view header, std::string_view field);

// Arrow takes the separator as given, and reads on past a misplaced quotation mark, dropping the marks or joining rows.
// So this reads the separator off the header, and holds the text to RFC 4180's quoting on its way to Arrow.
class CsvCheck {
  public:
    // `start` begins with the header, which is on line `line`.
    CsvCheck(std::string name, std::string_view start, int64_t line, bool quoting);

    char separator() const { return separator_; }
    void push(std::string_view text);
    void finish() const;

  private:
    enum class State { kCellStart, kUnquoted, kQuoted, kAfterQuote };
    [[noreturn]] void refuse(const char* problem) const;

    std::string name_;
    int64_t line_, opened_at_ = 0;
    bool quoting_;
    char separator_;
    State state_ = State::kCellStart;
};

// Line N of the result is row N of Parquet or Arrow, or the row of CSV that starts on line N.
class TableInput {
  public:
    TableInput(ByteInput& bytes, InputFormat format, const InputOptions& options, const Columns& columns);
    ~TableInput();

    // Appends the next megabyte or so. False, with nothing appended, at the end.
    bool read(std::string& lines);

  private:
    void start(std::vector<std::string> words, const Descriptor& input);
    void send_csv();
    void check_exit();

    std::string name_, advice_;  // for a table that lacks the columns
    pid_t child_ = 0;
    Descriptor socket_, errors_;  // the child's stdout, and its stdin for CSV; its stderr

    std::unique_ptr<TextInput> csv_;  // until all is sent
    std::unique_ptr<CsvCheck> check_;
    std::string unsent_;
    int64_t lines_before_header_ = 0;
};

// Beside the running program. A build without Arrow has nothing there.
std::string arrow_program();

}  // namespace llmc
