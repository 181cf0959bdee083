#include "llmc/data/corpus.h"

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <utility>

#include "llmc/base/error.h"
#include "llmc/io/byte_input.h"
#include "llmc/io/file.h"
#include "llmc/io/progress.h"
#include "llmc/io/utf8.h"
#include "llmc/io/utf8_stream.h"

namespace llmc {
namespace {

namespace fs = std::filesystem;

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
    }

  private:
    // Takes `bytes` from the front of `rest`.
    void add(std::string_view& rest, size_t bytes, bool ends_document) {
        const std::string_view piece = rest.substr(0, bytes);
        rest.remove_prefix(bytes);
        const bool starts_document = std::exchange(between_documents_, ends_document);
        if (piece.empty() || (starts_document && separator_ == "\n" && piece == "\n")) return;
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
};

bool looks_like_json_lines(std::string_view start) {
    const std::string_view line = start.substr(0, start.find('\n'));
    return starts_with(line, "{\"") && ends_with(line, "}");
}

void notice(const std::string& text) {
    std::fprintf(stderr, "note: %s\n", to_valid_utf8(text, Controls::kEscape).c_str());
}

const std::string& text_of(const Json& row, const std::string& field) {
    try {
        return row.at(field).string();
    } catch (const Error& error) {
        fail(
            "%s. --field names the field that holds the text, unless rows have a \"prompt\" and a \"completion\"; "
            "--format text reads the file as plain text",
            error.what());
    }
}

}  // namespace

bool is_json_lines(const std::string& path, InputFormat format) {
    if (format != InputFormat::kByName) return format == InputFormat::kJsonLines;
    std::string name = path;
    for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    for (const std::string_view packed : {".gz", ".zst", ".zstd"}) {
        if (ends_with(name, packed)) name.resize(name.size() - packed.size());
    }
    return ends_with(name, ".jsonl") || ends_with(name, ".ndjson") || ends_with(name, ".json");
}

void TextBatch::for_each_piece(const std::string& field,
                               const std::function<void(std::string_view, Part)>& visit) const {
    size_t at = 0;
    for (const Piece& piece : pieces) {
        visit(std::string_view(text).substr(at, piece.bytes),
              piece.starts_document ? Part::kDocument : Part::kContinuation);
        at += piece.bytes;
    }
    rows.for_each_row([&](const Json& row) {
        // A row with both forms is a pair, unless --field asks for something else.
        const bool has_both = row.is_object() && row.find("prompt") && row.find("completion");
        const bool has_either = row.is_object() && (row.find("prompt") || row.find("completion"));
        const bool is_pair = field == PrepareOptions().field && (has_both || (has_either && !row.find(field)));
        if (!is_pair) return visit(text_of(row, field), Part::kDocument);
        visit(row.at("prompt").string(), Part::kPrompt);
        visit(row.at("completion").string(), Part::kCompletion);
    });
}

Corpus::Corpus(const PrepareOptions& options) : options_(options) {
    if (options.inputs.empty()) fail("no input: name a text file, a JSON Lines file or a folder");
    for (const std::string& input : options.inputs) {
        if (input != "-" && is_directory(input)) {
            add_folder(input);
        } else {
            if (input != "-" && !path_exists(input)) fail("cannot open %s: No such file or directory", input.c_str());
            files_.push_back({input, false});
        }
    }
}

void Corpus::add_folder(const std::string& folder) {
    const auto is_output = [&](const fs::path& path) {
        std::error_code not_there;
        return fs::equivalent(path, options_.out, not_there);
    };
    if (is_output(folder)) fail("--out %s is also an input; give the output a folder of its own", folder.c_str());
    std::vector<std::string> paths;
    try {
        for (fs::recursive_directory_iterator entry(folder), end; entry != end; ++entry) {
            if (entry->path().filename().string()[0] == '.' || (entry->is_directory() && is_output(entry->path()))) {
                entry.disable_recursion_pending();
            } else if (entry->is_regular_file()) {
                paths.push_back(entry->path().string());
            } else if (entry->is_symlink() || !entry->is_directory()) {
                notice("skipping " + entry->path().string() + ", which is not a regular file; name it to read it");
            }
        }
    } catch (const fs::filesystem_error& error) {
        fail("cannot list %s: %s", error.path1().empty() ? folder.c_str() : error.path1().c_str(),
             error.code().message().c_str());
    }
    if (paths.empty()) fail("the folder %s has no files", folder.c_str());
    std::sort(paths.begin(), paths.end());
    for (std::string& path : paths) files_.push_back({std::move(path), true});
}

std::string Corpus::one_time_input() const {
    for (const File& file : files_) {
        if (file.path == "-") return "stdin";
        if (!fs::is_regular_file(file.path)) return file.path;
    }
    return "";
}

void Corpus::read(const std::string& label, const Encoder& cutter, const std::function<void(TextBatch)>& take) {
    uint64_t total = 0, done = 0;
    for (const File& file : files_) total += regular_file_size(file.path);
    Progress progress(label, one_time_input().empty() ? total : 0, Progress::Unit::kBytes);
    const DocumentSplit usual = files_.size() == 1 ? DocumentSplit::kBlankLine : DocumentSplit::kFile;
    TextBatcher batcher(options_.split == DocumentSplit::kAuto ? usual : options_.split, cutter, take);
    bool may_advise = std::exchange(first_pass_, false) && options_.format == InputFormat::kByName;

    const auto read_rows = [&](const std::string& path) {
        batcher.flush();
        JsonLinesInput input(path, options_.text);
        for (TextBatch batch; input.read(batch.rows);) {
            take(std::exchange(batch, {}));
            progress.update(done + input.file_position());
        }
    };
    const auto read_plain = [&](const std::string& path) {
        TextInput input(path, options_.text);
        bool is_start = true;
        for (std::string part; input.read(part); part.clear()) {
            if (std::exchange(is_start, false) && may_advise && looks_like_json_lines(part)) {
                progress.clear();
                notice(input.name() + " is read as plain text; if it is JSON Lines, give --format jsonl");
                may_advise = false;
            }
            batcher.push(part);
            progress.update(done + input.file_position());
        }
        batcher.end_file();
    };
    for (File& file : files_) {
        try {
            if (!file.skipped) is_json_lines(file.path, options_.format) ? read_rows(file.path) : read_plain(file.path);
        } catch (const NotText& error) {
            if (!file.from_folder) throw;
            progress.clear();
            notice(std::string("skipped: ") + error.what());
            file.skipped = true;
        }
        done += regular_file_size(file.path);
    }
    batcher.flush();
}

}  // namespace llmc
