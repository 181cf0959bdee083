#include "llmc/data/input.h"

#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <optional>
#include <utility>

#include "llmc/base/notice.h"
#include "llmc/data/reading.h"
#include "llmc/io/file.h"
#include "llmc/io/utf8.h"

namespace llmc {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxArchiveDepth = 4;  // a zip can be made to hold itself

// In lower case, and without the extension of its compression.
std::string plain_name(const std::string& path) {
    std::string name = fs::path(path).filename().string();
    for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    for (const std::string_view compressed : {".gz", ".zst", ".zstd", ".xz", ".bz2"}) {
        if (ends_with(name, compressed)) name.resize(name.size() - compressed.size());
    }
    return name;
}

// By name alone, since documents and models are zip files too.
std::optional<ByteInput::Archive> archive_kind(const std::string& path) {
    const std::string name = plain_name(path);
    if (ends_with(name, ".zip")) return ByteInput::Archive::kZip;
    for (const char* extension : {".tar", ".tgz", ".tzst", ".txz", ".tbz", ".tbz2"}) {
        if (ends_with(name, extension)) return ByteInput::Archive::kTar;
    }
    return std::nullopt;
}

bool is_hidden(const fs::path& path) {
    return std::any_of(path.begin(), path.end(),
                       [](const fs::path& part) { return part.c_str()[0] == '.' && part != "." && part != ".."; });
}

// What llmx and the `datasets` library write beside data. A name that a user's data might have too counts only if the
// folder also has the second. Binary files need no row, except so that they draw no note each.
constexpr std::pair<const char*, const char*> kNotData[] = {
    {"prepared.json", "tokenizer.json"},
    {"*.bin", "prepared.json"},
    {"*tokenizer.json", ""},
    {"*tokenizer_config.json", ""},
    {"special_tokens_map.json", ""},
    {"added_tokens.json", ""},
    {"*generation_config.json", ""},
    {"chat_template.j*", ""},
    {"vocab.json", "merges.txt"},
    {"merges.txt", "vocab.json"},
    {"config.json", "*.safetensors"},
    {"*.safetensors", ""},
    {"*.safetensors.index.json", ""},
    {"manifest_[0-9]*.json", "DONE_[0-9]*"},
    {"*_[0-9]*.bin", "DONE_[0-9]*"},
    {"DONE_[0-9]*", "model_[0-9]*"},
    {"main.log", "metrics.jsonl"},
    {"main.log", "DONE_[0-9]*"},
    {"metrics.jsonl", "main.log"},
    {"events.out.tfevents.*", ""},
    {"dataset_info*.json", ""},
    {"dataset_dict.json", ""},
    {"state.json", "dataset_info.json"},
    {"cache-*.arrow", "dataset_info.json"},  // what `map` made of the rows
};

// An archive cannot be searched while it is streamed, so there the name alone decides, unless it is a pattern.
bool is_not_data(const fs::path& path, bool in_archive) {
    for (const auto& [name, beside] : kNotData) {
        if (::fnmatch(name, path.filename().c_str(), 0) != 0) continue;
        if (!*beside || (in_archive && name[0] != '*')) return true;
        if (!in_archive && !matching_files(join_path(glob_literal(path.parent_path().string()), beside)).empty())
            return true;
    }
    return false;
}

bool is_plot_page(ByteInput& bytes) {
    const std::string_view start = bytes.peek().substr(0, 512);
    return starts_with(start, "<!DOCTYPE html>") && start.find("<title>llmx runs</title>") != std::string::npos;
}

// A README or a licence: text, but not what makes a folder one of data.
bool describes_data(const std::string& path) {
    const std::string stem = fs::path(plain_name(path)).stem().string();
    return format_of(path, InputFormat::kByName) == InputFormat::kText &&
           (stem == "readme" || stem == "license" || stem == "licence");
}

// Among files like this one, a README or a licence is left out. Among plain text it may be part of the corpus.
bool is_data_set_file(const std::string& path, InputFormat format) {
    return archive_kind(path) || (format_of(path, format) != InputFormat::kText && !describes_data(path));
}

// Gives `visit` the name of each member that may hold data, until it returns false.
void list_archive(const std::string& path, const std::function<bool(const std::string& name)>& visit) {
    const auto kind = archive_kind(path);
    if (!kind) return;
    ByteInput(path, ByteInput::Unpack::kYes).for_each_member(*kind, [&](const std::string& name, ByteInput* bytes) {
        return !bytes || is_hidden(name) || is_not_data(name, true) || visit(name);
    });
}

}  // namespace

InputFormat format_of(const std::string& path, InputFormat chosen) {
    static constexpr std::pair<const char*, InputFormat> kExtensions[] = {
        {".jsonl", InputFormat::kJson},    {".ndjson", InputFormat::kJson}, {".json", InputFormat::kJson},
        {".csv", InputFormat::kCsv},       {".tsv", InputFormat::kCsv},     {".parquet", InputFormat::kParquet},
        {".pq", InputFormat::kParquet},    {".arrow", InputFormat::kArrow}, {".arrows", InputFormat::kArrow},
        {".feather", InputFormat::kArrow},
    };
    if (chosen != InputFormat::kByName) return chosen;
    const std::string name = plain_name(path);
    for (const auto& [extension, format] : kExtensions) {
        if (ends_with(name, extension)) return format;
    }
    return InputFormat::kText;
}

Input::Input(std::string path, InputFormat format, const std::vector<std::string>& excluded)
    : path_(std::move(path)), format_(format), is_folder_(path_ != "-" && is_directory(path_)) {
    if (path_ != "-" && !path_exists(path_)) fail("cannot open %s: No such file or directory", path_.c_str());
    is_folder_ ? list_folder(excluded) : files_.push_back(path_);
}

void Input::list_folder(const std::vector<std::string>& excluded) {
    const auto is_excluded = [&](const fs::path& path) {
        return std::any_of(excluded.begin(), excluded.end(), [&](const std::string& other) {
            std::error_code not_there;
            return fs::equivalent(path, other, not_there);
        });
    };
    std::vector<std::string> left_out;
    try {
        for (fs::recursive_directory_iterator entry(path_), end; entry != end; ++entry) {
            if (is_hidden(entry->path().filename()) || is_excluded(entry->path())) {
                entry.disable_recursion_pending();
            } else if (entry->is_regular_file()) {
                (is_not_data(entry->path(), false) ? left_out : files_).push_back(entry->path().string());
            } else if (entry->is_symlink() || !entry->is_directory()) {
                notes_.push_back("skipping " + entry->path().string() +
                                 ", which is not a regular file; name it to read it");
                skipped_.insert(entry->path().string());
            }
        }
    } catch (const fs::filesystem_error& error) {
        fail("cannot list %s: %s", error.path1().empty() ? path_.c_str() : error.path1().c_str(),
             error.code().message().c_str());
    }
    if (std::any_of(files_.begin(), files_.end(), [&](const auto& path) { return is_data_set_file(path, format_); })) {
        const auto cards = std::partition(files_.begin(), files_.end(), std::not_fn(describes_data));
        left_out.insert(left_out.end(), cards, files_.end());
        files_.erase(cards, files_.end());
    }
    std::sort(files_.begin(), files_.end());
    std::sort(notes_.begin(), notes_.end());
    if (!left_out.empty()) {
        std::string names = *std::min_element(left_out.begin(), left_out.end());
        if (left_out.size() > 1) names += format(" and %zu more", left_out.size() - 1);
        notes_.push_back("leaving out what describes a data set, a tokenizer, a model or a run: " + names);
    }
    if (files_.empty()) {
        fail("the folder %s has no files%s", path_.c_str(), notes_.empty() ? "" : (" to read, " + notes_[0]).c_str());
    }
}

uint64_t Input::stored_bytes() const {
    uint64_t bytes = 0;
    for (const std::string& file : files_) bytes += regular_file_size(file);
    return bytes;
}

bool Input::can_be_read_twice() const { return is_folder_ || (path_ != "-" && fs::is_regular_file(path_)); }

std::optional<InputFormat> Input::format_of_only_file() const {
    if (files_.size() > 1) return std::nullopt;
    std::vector<std::string> names;
    if (!archive_kind(files_[0])) {
        names = files_;
    } else if (can_be_read_twice()) {
        list_archive(files_[0], [&](const std::string& name) {
            names.push_back(name);
            return names.size() < 2;
        });
    }
    if (names.size() != 1 || archive_kind(names[0])) return std::nullopt;
    return format_of(names[0], format_);
}

// One pass over the files.
struct Input::Walk {
    Input& input;
    const Visit& visit;
    const Note& note;
    bool found_data = false, found_text = false;
    std::string file{};                    // the outermost one that is being read
    std::optional<bool> holds_data_set{};  // once it has been asked

    // This costs another pass over the archive, so it is asked only on meeting a README or a licence.
    bool in_data_set() {
        if (holds_data_set) return *holds_data_set;
        bool found = false;
        const auto look = [&](const std::string& name) { return !(found = is_data_set_file(name, input.format_)); };
        if (input.can_be_read_twice()) list_archive(file, look);
        return holds_data_set.emplace(found);
    }

    void open(ByteInput& bytes, const std::string& path, int depth) {
        const auto kind = archive_kind(path);
        if (!kind) {
            const bool is_empty = bytes.peek().empty();
            visit(bytes, format_of(path, input.format_));
            (describes_data(path) ? found_text : found_data) |= !is_empty;
            return;
        }
        const char* name = bytes.name().c_str();
        if (depth == kMaxArchiveDepth) fail("%s is an archive within %d others; unpack them first", name, depth);
        if (starts_with(bytes.peek(), "version https:")) refuse_other_format(name, bytes.peek(), "an archive");
        bytes.for_each_member(*kind, [&](const std::string& member_path, ByteInput* member) {
            if (is_hidden(member_path)) return true;
            if (!member) {
                skip(bytes.name() + "/" + member_path, bytes.name() + "/" + member_path + " is not a regular file");
            } else if (is_not_data(member_path, true) || (describes_data(member_path) && in_data_set())) {
                skip(member->name(), member->name() + " describes a data set, a tokenizer, a model or a run");
            } else {
                open_or_skip(*member, member_path, depth + 1);
            }
            return true;
        });
    }

    void open_or_skip(ByteInput& bytes, const std::string& path, int depth) {
        try {
            if (is_plot_page(bytes)) throw NotText(bytes.name() + " is a page of `llmx plot`");
            open(bytes, path, depth);
        } catch (const NotText& error) {
            skip(bytes.name(), error.what());
        }
    }

    void skip(const std::string& name, const std::string& reason) {
        if (input.skipped_.insert(name).second) note("skipped: " + reason);
    }
};

void Input::for_each_file(const Visit& visit, const Note& note) {
    for (const std::string& text : std::exchange(notes_, {})) note(text);
    Walk walk{*this, visit, note};
    position_ = 0;
    for (const std::string& file : files_) {
        ByteInput bytes(file, ByteInput::Unpack::kYes);
        walk.file = file;
        walk.holds_data_set.reset();
        is_folder_ ? walk.open_or_skip(bytes, file, 0) : walk.open(bytes, file, 0);
        position_ += regular_file_size(file);
    }
    if (!walk.found_data && !skipped_.empty()) {
        fail("all the data in %s was skipped%s", name().c_str(),
             walk.found_text ? ", which leaves only a README or a licence" : "");
    }
}

void read_rows(const std::string& path, const InputOptions& options, const Columns& columns,
               const std::function<void(const Json& row, InputFormat format)>& read) {
    if (options.format == InputFormat::kText) fail("--format text: %s is read for its rows", path.c_str());
    Input input(path, options.format);
    const auto counts = std::make_shared<RowTally>();
    std::set<InputFormat> formats;
    const auto read_file = [&](ByteInput& bytes, InputFormat format) {
        if (format == InputFormat::kText && bytes.name() != input.name()) {
            throw NotText(bytes.name() + " is not named as a file of rows; --format says what it holds");
        }
        if (format == InputFormat::kText) format = InputFormat::kJson;
        formats.insert(format);
        RowInput rows(bytes, format, options, columns, counts);
        for (RowBatch batch; rows.read(batch);) {
            batch.for_each_row([&](const Json& row) { read(row, batch.format); });
        }
    };
    input.for_each_file(read_file, [](const std::string& text) { notice("note: %s", text.c_str()); });
    counts->report(input.name());
    note_unused_flags(options, formats);
}

}  // namespace llmc
