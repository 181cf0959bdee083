#include "llmc/data/prepared_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <utility>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/io/file.h"
#include "llmc/io/json.h"
#include "llmc/io/utf8.h"

// A commit moves the old files to .replaced, and then the new ones out of .preparing. In both steps the manifest is
// the last to move, so where it lies tells a later `prepare` how far an interrupted commit got. Old and new shards are
// never in the folder together.

namespace llmc {
namespace {

namespace fs = std::filesystem;

bool matches_shard_glob(const std::string& name) {
    return (starts_with(name, "train_") || starts_with(name, "val_")) && ends_with(name, ".bin");
}

bool is_our_shard(const std::string& name) {
    const size_t digits = name.find('_') + 1, end = name.find_first_not_of("0123456789", digits);
    return matches_shard_glob(name) && end >= digits + 6 && name.substr(end) == ".bin";
}

// Sorted, with the manifest last.
std::vector<std::string> names_in(const std::string& folder) {
    std::vector<std::string> names;
    std::error_code problem;
    for (fs::directory_iterator entry(folder, problem), end; entry != end; entry.increment(problem)) {
        names.push_back(entry->path().filename().string());
    }
    if (problem) fail("cannot list %s: %s", folder.c_str(), problem.message().c_str());
    std::sort(names.begin(), names.end());
    std::stable_partition(names.begin(), names.end(), [](const auto& name) { return name != kPreparedManifest; });
    return names;
}

void move_file(const std::string& name, const std::string& from, const std::string& to) {
    if (::rename(join_path(from, name).c_str(), join_path(to, name).c_str()) == 0) return;
    fail("cannot move %s to %s: %s", join_path(from, name).c_str(), to.c_str(), std::strerror(errno));
}

void remove_folder(const std::string& path) {
    std::error_code ignored;
    fs::remove_all(path, ignored);
}

bool has_manifest(const std::string& folder) { return path_exists(join_path(folder, kPreparedManifest)); }

}  // namespace

std::string shard_name(const std::string& split, size_t index) { return format("%s_%06zu.bin", split.c_str(), index); }

PreparedRecord read_prepared_record(const std::string& folder) {
    const Json manifest = Json::load(join_path(folder, kPreparedManifest));
    return {folder, manifest.at("tokenizer_fingerprint").string(),
            static_cast<int>(manifest.integer_or("document_start", -1, 0, kMaxTokens))};
}

std::string prepared_folder_of(const std::string& shard) {
    std::error_code broken_link;  // opening the shard reports it
    const std::string target = fs::is_symlink(shard, broken_link) ? fs::canonical(shard, broken_link).string() : "";
    if (!target.empty() && has_manifest(parent_directory(target))) return parent_directory(target);
    return has_manifest(parent_directory(shard)) ? parent_directory(shard) : "";
}

PreparedFolder::PreparedFolder(std::string path, bool has_the_tokenizer)
    : path_(std::move(path)),
      staging_(join_path(path_, ".preparing")),
      replaced_(join_path(path_, ".replaced")),
      has_the_tokenizer_(has_the_tokenizer),
      made_folder_(!path_exists(path_)) {
    make_directories(path_);
    lock_ = ::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (lock_ < 0) fail("cannot open %s: %s", path_.c_str(), std::strerror(errno));
    try {
        // Some network file systems have no locks; only a lock that is held is a refusal.
        if (::flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
            fail("another prepare is writing to %s", path_.c_str());
        undo_unfinished_commit();
        refuse_foreign_files();
        remove_folder(staging_);
        make_directories(staging_);
    } catch (...) {
        ::close(lock_);
        throw;
    }
}

PreparedFolder::~PreparedFolder() {
    if (!path_exists(replaced_)) remove_folder(staging_);
    if (made_folder_) ::rmdir(path_.c_str());  // only if it is empty
    ::close(lock_);
}

bool PreparedFolder::is_output(const std::string& name) const {
    const bool is_tokenizer =
        name == "tokenizer.json" || name == "tokenizer_config.json" || name == "gpt2_tokenizer.bin";
    return is_our_shard(name) || name == kPreparedManifest || (is_tokenizer && !has_the_tokenizer_);
}

void PreparedFolder::refuse_foreign_files() const {
    const bool ours = has_manifest(path_);
    for (const std::string& name : names_in(path_)) {
        if (is_output(name) ? ours : !matches_shard_glob(name)) continue;
        fail("%s was not written by `llmx prepare`, and would be %s; move it, or choose another --out",
             join_path(path_, name).c_str(), is_output(name) ? "replaced" : "mixed with the new shards");
    }
}

void PreparedFolder::undo_unfinished_commit() const {
    if (!path_exists(replaced_)) return;
    if (has_manifest(staging_)) {
        if (!has_manifest(path_)) {
            for (const std::string& name : names_in(path_)) {
                if (is_output(name)) move_file(name, path_, staging_);
            }
        }
        std::vector<std::string> old_names = names_in(replaced_);
        std::reverse(old_names.begin(), old_names.end());
        for (const std::string& name : old_names) move_file(name, replaced_, path_);
    }
    remove_folder(replaced_);
}

void PreparedFolder::commit() {
    try {
        make_directories(replaced_);
        for (const std::string& name : names_in(path_)) {
            if (is_output(name)) move_file(name, path_, replaced_);
        }
        for (const std::string& name : names_in(staging_)) move_file(name, staging_, path_);
    } catch (const Error&) {
        undo_unfinished_commit();
        throw;
    }
    ::fsync(lock_);
    remove_folder(replaced_);
}

}  // namespace llmc
