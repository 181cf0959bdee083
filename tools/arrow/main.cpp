// llmx-arrow: a table on stdin, as JSON Lines on stdout. llmc/io/table_input.h starts it, and names the file in errors.
//
//     llmx-arrow parquet|arrow-file|arrow-stream|csv|unquoted-csv SEPARATOR all|only COLUMN...
//
// The only file that includes Apache Arrow, which is slow to compile and needs C++20.
#include <arrow/array/array_base.h>
#include <arrow/csv/parser.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/util/config.h>
#include <parquet/arrow/reader.h>
#include <parquet/schema.h>
#include <unistd.h>

#include <map>

#include "llmc/io/table_input.h"
#include "llmc/io/utf8_stream.h"

namespace llmc {
namespace {

using Names = std::vector<std::string>;

constexpr size_t kBlockBytes = 1 << 20;
constexpr int kParquetBatchRows = 128;  // under 1 MB of web pages, and about 100 MB of books

void check(const arrow::Status& status) {
    if (!status.ok()) fail("%s", status.message().c_str());
}

template <class Value>
Value checked(arrow::Result<Value> result) {
    check(result.status());
    return result.MoveValueUnsafe();
}

void print(std::string& out) {
    if (std::fwrite(out.data(), 1, out.size(), stdout) != out.size() || std::fflush(stdout) != 0) fail("cannot write");
    out.clear();
}

// Unlike Json::dump, this passes on bytes that are not UTF-8, so that the reader refuses their row.
void write_string(std::string& out, std::string_view text) {
    out += '"';
    const char *plain = text.data(), *end = plain + text.size();
    for (const char* at = plain; at < end; at++) {
        if (static_cast<unsigned char>(*at) >= ' ' && *at != '"' && *at != '\\') continue;
        out.append(plain, at - plain);
        out += *at == '\n' ? "\\n" : *at >= ' ' ? std::string{'\\', *at} : llmc::format("\\u%04x", *at);
        plain = at + 1;
    }
    out.append(plain, end - plain) += '"';
}

// A comma, unless an object or a list has just been opened.
void separate(std::string& out) {
    if (out.back() != '{' && out.back() != '[') out += ',';
}

void write_key(std::string& out, std::string_view key) {
    separate(out);
    write_string(out, key);
    out += ':';
}

// Lists and structs nest as they do in JSON. What JSON has no type for, such as a date, becomes Arrow's text for it.
void write_value(std::string& out, const arrow::Scalar& value) {
    const arrow::Type::type type = value.type->id();
    if (!value.is_valid) {
        out += "null";
    } else if (const auto* text = dynamic_cast<const arrow::BaseBinaryScalar*>(&value)) {
        write_string(out, text->view());
    } else if (const auto* list = dynamic_cast<const arrow::BaseListScalar*>(&value)) {
        out += '[';
        for (int64_t i = 0; i < list->value->length(); i++) {
            separate(out);
            write_value(out, *checked(list->value->GetScalar(i)));
        }
        out += ']';
    } else if (const auto* members = dynamic_cast<const arrow::StructScalar*>(&value)) {
        out += '{';
        for (int i = 0; i < value.type->num_fields(); i++) {
            write_key(out, value.type->field(i)->name());
            write_value(out, *members->value[i]);
        }
        out += '}';
    } else if (const auto* entry = dynamic_cast<const arrow::DictionaryScalar*>(&value)) {
        write_value(out, *checked(entry->GetEncodedValue()));
    } else if (const auto* extension = dynamic_cast<const arrow::ExtensionScalar*>(&value)) {
        const std::string name = static_cast<const arrow::ExtensionType&>(*value.type).extension_name();
        if (name != "arrow.json") return write_value(out, *extension->value);
        out += Json::parse(extension->value->ToString(), "a cell of its JSON column").dump();
    } else if (type == arrow::Type::DOUBLE) {
        out += Json(static_cast<const arrow::DoubleScalar&>(value).value).dump();
    } else if (type == arrow::Type::FLOAT) {
        out += Json(double{static_cast<const arrow::FloatScalar&>(value).value}).dump();
    } else if (type == arrow::Type::BOOL || arrow::is_integer(type) || arrow::is_decimal(type)) {
        out += value.ToString();
    } else {
        write_string(out, value.ToString());
    }
}

struct Column {
    std::string key;
    bool is_read;
};

struct NoSuchColumn : Error {
    using Error::Error;
};

// A column named "Text" stands for "text", unless another has that very name. A reader that takes the other columns too
// passes them on, so it gets every name as it is.
std::vector<Column> choose_columns(const Names& names, const Columns& wanted) {
    std::vector<Column> columns;
    std::string listed;
    bool found = false;
    for (const std::string& name : names) {
        Column& column = columns.emplace_back(Column{name, wanted.others});
        for (const std::string& key : wanted.names) {
            const bool exists = std::count(names.begin(), names.end(), key) > 0;
            if (exists ? name != key : !is_column_for(name, key)) continue;
            column = {wanted.others ? name : key, true};
            found = true;
        }
        if (listed.size() < 200) listed += (listed.empty() ? "" : ", ") + quote(name);
    }
    if (!found) throw NoSuchColumn("has no column \"" + wanted.names[0] + "\" (its header names: " + listed + ")");
    return columns;
}

// The columns that are not read, as null members, so that an error can list all of a row's fields.
std::string unread_members(const std::vector<Column>& columns) {
    std::map<std::string, bool> is_read;  // each name once
    for (const Column& column : columns) is_read[to_valid_utf8(column.key)] |= column.is_read;
    std::string members;
    for (const auto& [key, read] : is_read) members += read ? "" : "," + Json(key).dump() + ":null";
    return members;
}

// ---- Parquet and Arrow

// `batch` holds the columns that are read.
void print_batch(const arrow::RecordBatch& batch, const std::vector<Column>& columns) {
    const std::string unread = unread_members(columns);
    std::string out;
    for (int64_t row = 0; row < batch.num_rows(); row++) {
        out += '{';
        int index = 0;
        for (const Column& column : columns) {
            if (!column.is_read) continue;
            write_key(out, column.key);
            write_value(out, *checked(batch.column(index++)->GetScalar(row)));
        }
        out.append(unread) += "}\n";
        if (out.size() >= kBlockBytes) print(out);
    }
    print(out);
}

void print_parquet(const std::shared_ptr<arrow::io::ReadableFile>& file, const Columns& wanted) {
    // By default a whole row group is fetched at once, and a file may be one group. These hold a page at a time.
    parquet::ReaderProperties pages;
    pages.enable_buffered_stream();
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties batches;
    batches.set_pre_buffer(false);
    batches.set_batch_size(kParquetBatchRows);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.Open(file, pages));
    const auto reader = checked(builder.properties(batches)->Build());

    std::shared_ptr<arrow::Schema> schema;
    check(reader->GetSchema(&schema));
    const std::vector<Column> columns = choose_columns(schema->field_names(), wanted);
    const parquet::SchemaDescriptor& layout = *reader->parquet_reader()->metadata()->schema();
    std::vector<int> leaves;  // Parquet stores a nested column as one for each of its leaves
    for (int leaf = 0; leaf < layout.num_columns(); leaf++) {
        if (columns.at(layout.group_node()->FieldIndex(*layout.GetColumnRoot(leaf))).is_read) leaves.push_back(leaf);
    }
    const int64_t size = checked(file->GetSize());
    for (int group = 0; group < reader->num_row_groups(); group++) {
        const auto rows = checked(reader->GetRecordBatchReader({group}, leaves));
        while (const auto batch = checked(rows->Next())) print_batch(*batch, columns);
        // The parent shares the file's offset, and shows it as progress.
        ::lseek(STDIN_FILENO, size / reader->num_row_groups() * (group + 1), SEEK_SET);
    }
}

// A batch is held whole, at the size that its writer chose.
void print_arrow(const std::shared_ptr<arrow::io::ReadableFile>& file, bool is_stream, const Columns& wanted) {
    const auto stream = is_stream ? checked(arrow::ipc::RecordBatchStreamReader::Open(file)) : nullptr;
    const auto indexed = is_stream ? nullptr : checked(arrow::ipc::RecordBatchFileReader::Open(file));
    const auto columns = choose_columns((stream ? stream->schema() : indexed->schema())->field_names(), wanted);
    std::vector<int> read;
    for (size_t i = 0; i < columns.size(); i++) {
        if (columns[i].is_read) read.push_back(static_cast<int>(i));
    }
    for (int index = 0; stream || index < indexed->num_record_batches(); index++) {
        const auto whole = checked(stream ? stream->Next() : indexed->ReadRecordBatch(index));
        if (!whole) break;
        const auto batch = checked(whole->SelectColumns(read));
        check(batch->ValidateFull());  // its offsets are used as they lie in the file
        print_batch(*batch, columns);
    }
}

// ---- CSV. Every cell stays a string, so that "007" keeps its zeros.

// Gives Arrow's parser the text of stdin. Its table reader would guess types, and refuse a row longer than a block.
class CsvBlocks {
  public:
    // False at the end.
    bool parse(arrow::csv::BlockParser& parser) {
        for (uint32_t used = 0;;) {
            read_more();
            if (text_.empty()) return false;
            check(ended_ ? parser.ParseFinal(text_, &used) : parser.Parse(text_, &used));
            text_.erase(0, used);
            if (used > 0) return true;
            if (ended_ || text_.size() > kMaxJsonBytes) fail("a row is over the limit of 256 MiB");
            wanted_bytes_ = 2 * text_.size();  // doubling keeps the work on a long row linear
        }
    }

  private:
    void read_more() {
        const size_t had = text_.size();
        text_.resize(std::max(had, std::exchange(wanted_bytes_, kBlockBytes)));
        text_.resize(had + std::fread(&text_[had], 1, text_.size() - had, stdin));
        if (std::ferror(stdin)) fail("its text stopped coming");
        ended_ = std::feof(stdin);
    }

    std::string text_;
    size_t wanted_bytes_ = kBlockBytes;
    bool ended_ = false;
};

std::vector<std::string_view> cells_of(const arrow::csv::BlockParser& parser, int column) {
    std::vector<std::string_view> cells;
    check(parser.VisitColumn(column, [&](const uint8_t* data, uint32_t size, auto...) {
        cells.emplace_back(reinterpret_cast<const char*>(data), size);
        return arrow::Status::OK();
    }));
    return cells;
}

// A row takes as many lines here as it did in the file, so that errors give the file's line. One of blank cells, as
// spreadsheets leave below a table, is blank here too.
void print_csv(char separator, bool quoting, const Columns& wanted) {
    arrow::csv::ParseOptions options;
    options.delimiter = separator;
    options.quoting = options.newlines_in_values = quoting;
    options.ignore_empty_lines = false;
    CsvBlocks blocks;
    arrow::csv::BlockParser header(options, -1, 0, 1);
    blocks.parse(header);
    Names names;
    std::string out = "\n";
    for (int column = 0; column < header.num_cols(); column++) {
        out.append(count_lines(names.emplace_back(cells_of(header, column).at(0))), '\n');
    }
    const std::vector<Column> columns = choose_columns(names, wanted);
    const std::string unread = unread_members(columns);

    std::map<int64_t, std::string> misfits;  // the lines of rows with too many or too few cells, by place in the block
    options.invalid_row_handler = [&](const arrow::csv::InvalidRow& row) {
        std::string& lines = misfits[row.number];
        if (row.text.find_first_not_of(std::string{' ', '\t', separator}) != std::string::npos) {
            lines = llmc::format("%chas %d cell%s, and the header names %d", kBadRowMark, row.actual_columns,
                                 row.actual_columns == 1 ? "" : "s", row.expected_columns);
        }
        lines.append(1 + count_lines(row.text), '\n');
        return arrow::csv::InvalidRowResult::Skip;
    };
    for (;; misfits.clear(), print(out)) {
        arrow::csv::BlockParser parser(options, header.num_cols(), 0);
        if (!blocks.parse(parser)) break;
        std::vector<std::vector<std::string_view>> cells(columns.size());
        for (size_t column = 0; column < columns.size(); column++) cells[column] = cells_of(parser, column);
        for (int place = 0, row = 0; place < parser.total_num_rows(); place++) {
            if (misfits.contains(place)) {
                out += misfits[place];
                continue;
            }
            const size_t start = out.size();
            int64_t lines = 1;
            bool is_blank = true;
            out += '{';
            for (size_t column = 0; column < columns.size(); column++) {
                const std::string_view cell = cells[column][row];
                lines += count_lines(cell);
                is_blank &= cell.find_first_not_of(" \t") == std::string::npos;
                if (!columns[column].is_read || (columns[column].key.empty() && cell.empty())) continue;
                write_key(out, columns[column].key);
                write_string(out, cell);
            }
            out.append(unread) += '}';
            if (is_blank) out.resize(start);
            out.append(lines, '\n');
            row++;
        }
    }
}

void run(const Names& words) {
    if (words == Names{"--version"}) return static_cast<void>(std::puts("Arrow " ARROW_VERSION_STRING));
    if (words.size() < 4) fail("this program is a part of llmx; see `llmx --help`");
    const std::string& kind = words[0];
    const Columns wanted{{words.begin() + 3, words.end()}, words[2] == "all", ""};
    if (kind.ends_with("csv")) return print_csv(words[1][0], kind == "csv", wanted);
    const auto file = checked(arrow::io::ReadableFile::Open(STDIN_FILENO));
    kind == "parquet" ? print_parquet(file, wanted) : print_arrow(file, kind == "arrow-stream", wanted);
}

}  // namespace
}  // namespace llmc

int main(int argc, char** argv) {
    try {
        llmc::run({argv + 1, argv + argc});
        return 0;
    } catch (const std::exception& error) {
        std::fprintf(stderr, "%s\n", error.what());
        return dynamic_cast<const llmc::NoSuchColumn*>(&error) ? llmc::kNoSuchColumn : 1;
    }
}
