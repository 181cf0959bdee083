#include "llmc/data/corpus.h"

#include <utility>

#include "llmc/base/notice.h"
#include "llmc/data/dialogue.h"
#include "llmc/io/progress.h"
#include "llmc/io/utf8.h"

namespace llmc {
namespace {

constexpr size_t kBatchBytes = 1 << 20;

// Cuts plain text into documents, and gathers those of any number of files into batches.
class TextBatcher {
  public:
    TextBatcher(DocumentSplit split, const Encoder& cutter, const std::function<void(TextBatch)>& take)
        : separator_(split == DocumentSplit::kBlankLine ? "\n\n"
                     : split == DocumentSplit::kLine    ? "\n"
                                                        : ""),
          cutter_(cutter),
          take_(take) {}

    // The next document is a file's first.
    void start_file(bool starts_input) { file_ = {0, starts_input}; }
    bool has_started_file() const { return !file_; }

    void push(std::string_view more) {
        const size_t searched = pending_.empty() ? 0 : pending_.size() - 1;
        pending_ += more;
        std::string_view rest = pending_;
        for (size_t from = searched; !separator_.empty(); from = 0) {
            const size_t found = rest.find(separator_, from);
            if (found == std::string::npos) break;
            add(rest, found + separator_.size(), true);
        }
        while (const auto cut = cutter_.find_cut(rest, kBatchBytes)) add(rest, *cut, false);
        pending_.erase(0, pending_.size() - rest.size());
    }

    void end_file() {
        std::string_view rest = pending_;
        add(rest, rest.size(), true);
        pending_.clear();
    }

    void flush() {
        if (!batch_.pieces.empty()) take_(std::exchange(batch_, {}));
        documents_ = 0;
    }

  private:
    // Takes `bytes` from the front of `rest`.
    void add(std::string_view& rest, size_t bytes, bool ends_document) {
        const std::string_view piece = rest.substr(0, bytes);
        rest.remove_prefix(bytes);
        const bool starts_document = std::exchange(between_documents_, ends_document);
        if (piece.empty() || (starts_document && separator_ == "\n" && piece == "\n")) return;
        if (file_) batch_.files.push_back({documents_, file_->starts_input});
        file_.reset();
        documents_ += starts_document;
        batch_.text += piece;
        batch_.pieces.push_back({bytes, starts_document});
        if (batch_.text.size() >= kBatchBytes) flush();
    }

    std::string_view separator_;
    const Encoder& cutter_;
    const std::function<void(TextBatch)>& take_;
    std::string pending_;
    bool between_documents_ = true;
    TextBatch batch_;
    size_t documents_ = 0;  // that start in the batch
    std::optional<TextBatch::File> file_;
};

bool looks_like_json_lines(std::string_view start) {
    const std::string_view line = start.substr(0, start.find('\n'));
    return starts_with(line, "{\"") && ends_with(line, "}");
}

constexpr const char* kFieldAdvice =
    "--field names the field that holds the text, unless rows have a \"prompt\" and a \"completion\"; "
    "--format text reads the file as plain text";

bool is_usual_field(const std::string& field) { return field == ReadingOptions().field; }

// The fields that `for_each_piece` looks at.
Columns columns_for(const std::string& field) {
    if (!is_usual_field(field)) return {{field}, false, kFieldAdvice};
    Columns columns{{field, "prompt", "completion"}, false, kFieldAdvice};
    columns.names.insert(columns.names.end(), dialogue_columns().begin(), dialogue_columns().end());
    return columns;
}

// A row with both forms is a pair, unless --field asks for something else, or the pair is the empty cells of a table
// that holds both kinds.
bool is_pair(const Json& row, const std::string& field) {
    if (!row.is_object() || !is_usual_field(field)) return false;
    const Json *prompt = row.find("prompt"), *completion = row.find("completion");
    if (!row.find(field)) return prompt || completion;
    const auto is_empty = [](const Json* value) { return value->is_string() && value->string().empty(); };
    return prompt && completion && !(is_empty(prompt) && is_empty(completion));
}

const std::string& text_of(const Json& row, const std::string& field) {
    if (row.is_string() && is_usual_field(field)) return row.string();
    const Json* text = nullptr;
    try {
        text = &row.at(field);
    } catch (const Error& error) {
        fail("%s. %s", error.what(), kFieldAdvice);
    }
    return text->string();
}

}  // namespace

void TextBatch::for_each_piece(const std::string& field, const std::function<void(std::string_view, Part)>& visit,
                               const OtherRows& others) const {
    size_t at = 0;
    for (const Piece& piece : pieces) {
        visit(std::string_view(text).substr(at, piece.bytes),
              piece.starts_document ? Part::kDocument : Part::kContinuation);
        at += piece.bytes;
    }
    // Both parts of a pair are found before either is visited, so that a bad row leaves no trace.
    const std::string *prompt = nullptr, *body = nullptr;
    const auto read = [&](const Json& row) {
        body = nullptr;
        if (others.read && others.read(row)) return;
        prompt = is_pair(row, field) ? &row.at("prompt").string() : nullptr;
        body = prompt ? &row.at("completion").string() : &text_of(row, field);
    };
    rows.for_each_row(read, [&](const Json&) {
        if (!body) return others.use();
        if (body->empty()) rows.counts->empty++;
        if (prompt) visit(*prompt, Part::kPrompt);
        visit(*body, prompt ? Part::kCompletion : Part::kDocument);
    });
}

Corpus::Corpus(ReadingOptions options, const std::vector<std::string>& inputs, const std::vector<std::string>& excluded,
               DocumentSplit auto_split)
    : options_(std::move(options)) {
    for (const std::string& path : inputs) inputs_.emplace_back(path, options_.format, excluded);
    const auto only_format = inputs_.size() == 1 ? inputs_[0].format_of_only_file() : std::nullopt;
    is_one_file_ = only_format.has_value();
    if (auto_split == DocumentSplit::kAuto) {
        auto_split = only_format == InputFormat::kText ? DocumentSplit::kBlankLine : DocumentSplit::kFile;
    }
    if (options_.split == DocumentSplit::kAuto) options_.split = auto_split;
}

std::string Corpus::one_time_input() const {
    for (const Input& input : inputs_) {
        if (!input.can_be_read_twice()) return input.name();
    }
    return "";
}

void Corpus::read(const std::string& label, const Encoder& cutter, const std::function<void(TextBatch)>& take) {
    uint64_t total = 0, done = 0;
    for (const Input& input : inputs_) total += input.stored_bytes();
    Progress progress(label, one_time_input().empty() ? total : 0, Progress::Unit::kBytes);
    const auto note = [&](const std::string& text) {
        progress.clear();
        notice("note: %s", text.c_str());
    };
    TextBatcher batcher(options_.split, cutter, take);
    bool may_advise = std::exchange(first_pass_, false) && options_.format == InputFormat::kByName;

    counts_.clear();
    for (Input& input : inputs_) {
        counts_.push_back(std::make_shared<RowTally>());
        bool starts_input = true;
        const auto read_rows = [&](ByteInput& bytes, InputFormat format) {
            batcher.flush();
            RowInput rows(bytes, format, options_, columns_for(options_.field), counts_.back());
            bool is_start = true;
            for (TextBatch batch; rows.read(batch.rows); is_start = false) {
                if (is_start) batch.files = {{0, std::exchange(starts_input, false)}};
                take(std::exchange(batch, {}));
                progress.update(done + input.position(bytes));
            }
        };
        const auto read_plain = [&](ByteInput& bytes) {
            TextInput text(bytes, options_.text);
            batcher.start_file(starts_input);
            bool is_start = true;
            for (std::string part; text.read(part); part.clear()) {
                if (std::exchange(is_start, false) && may_advise && looks_like_json_lines(part)) {
                    note(bytes.name() + " is read as plain text; if it is JSON Lines, give --format jsonl");
                    may_advise = false;
                }
                batcher.push(part);
                progress.update(done + input.position(bytes));
            }
            batcher.end_file();
            if (batcher.has_started_file()) starts_input = false;
        };
        const auto read_file = [&](ByteInput& bytes, InputFormat format) {
            format == InputFormat::kText ? read_plain(bytes) : read_rows(bytes, format);
            formats_.insert(format);
        };
        input.for_each_file(read_file, note);
        done += input.stored_bytes();
    }
    batcher.flush();
}

int64_t Corpus::report() const {
    int64_t skipped = 0;
    for (size_t i = 0; i < counts_.size(); i++) {
        counts_[i]->report(inputs_[i].name());
        skipped += counts_[i]->skipped;
    }
    return skipped;
}

}  // namespace llmc
