#include "llmc/data/prepared_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <optional>
#include <utility>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/io/file.h"
#include "llmc/io/json.h"
#include "llmc/io/utf8.h"
#include "llmc/text/tokenizer_lookup.h"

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

const std::vector<std::string> kTokenizerNames = {"tokenizer.json", "tokenizer_config.json", "gpt2_tokenizer.bin"};

bool is_tokenizer(const std::string& name) { return std::count(kTokenizerNames.begin(), kTokenizerNames.end(), name); }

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

// Nothing if there is none, or the file of that name is somebody else's.
std::optional<Json> our_manifest(const std::string& folder) {
    try {
        Json manifest = Json::load(join_path(folder, kPreparedManifest));
        if (manifest.find("format_version") && manifest.find("tokenizer_fingerprint")) return manifest;
    } catch (const Error&) {
    }
    return std::nullopt;
}

bool lists_shard(const Json& manifest, const std::string& name) {
    const size_t digits = name.find('_') + 1;
    return std::strtoll(&name[digits], nullptr, 10) < manifest.integer_or(name.substr(0, digits) + "shards", 0);
}

// A folder of ours for files on their way in or out is deleted whole, so it may hold nothing else.
void refuse_foreign_folder(const std::string& path) {
    const auto is_ours = [](const std::string& name) {
        return is_our_shard(name) || is_tokenizer(name) || name == kPreparedManifest || ends_with(name, ".partial");
    };
    const std::vector<std::string> names = folder_entries(path);
    if (is_directory(path) ? std::all_of(names.begin(), names.end(), is_ours) : !path_exists(path)) return;
    fail("%s was not written by `llmx prepare`, and would be deleted; move it, or choose another --out", path.c_str());
}

}  // namespace

std::string shard_name(const std::string& split, size_t index) { return format("%s_%06zu.bin", split.c_str(), index); }

PreparedRecord read_prepared_record(const std::string& folder) {
    const Json manifest = Json::load(join_path(folder, kPreparedManifest));
    return {folder,
            manifest.at("tokenizer_fingerprint").string(),
            static_cast<int>(manifest.integer_or("document_start", -1, 0, kMaxTokens)),
            manifest.integer_or("val_parts", 1),
            manifest.string_or(kChatTemplateKey, ""),
            static_cast<int>(manifest.integer_or(kEndOfTurnKey, -1, 0, kMaxTokens))};
}

std::string prepared_folder_of(const std::string& shard) {
    std::error_code broken_link;  // opening the shard reports it
    const std::string target = fs::is_symlink(shard, broken_link) ? fs::canonical(shard, broken_link).string() : "";
    if (!target.empty() && has_manifest(parent_directory(target))) return parent_directory(target);
    return has_manifest(parent_directory(shard)) ? parent_directory(shard) : "";
}

PreparedFolder::PreparedFolder(std::string path, bool has_the_tokenizer, OutputCheck check)
    : path_(std::move(path)),
      staging_(join_path(path_, ".preparing")),
      replaced_(join_path(path_, ".replaced")),
      check_(std::move(check)),
      has_the_tokenizer_(has_the_tokenizer),
      made_folder_(!path_exists(path_)) {
    check_.folder("--out", path_);
    make_directories(path_);
    lock_ = ::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (lock_ < 0) fail("cannot open %s: %s", path_.c_str(), std::strerror(errno));
    try {
        // Some network file systems have no locks; only a lock that is held is a refusal.
        if (::flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
            fail("another prepare is writing to %s", path_.c_str());
        for (const std::string& folder : {staging_, replaced_}) refuse_foreign_folder(folder);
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
    return is_our_shard(name) || name == kPreparedManifest || (is_tokenizer(name) && !has_the_tokenizer_);
}

bool PreparedFolder::wrote_the_tokenizer() const {
    const std::optional<Json> manifest = our_manifest(path_);
    if (!manifest || manifest->boolean_or(kUsersTokenizerKey, false)) return false;
    const std::string path = join_path(path_, "tokenizer.json");
    try {
        return !path_exists(path) ||
               Tokenizer::load(path).fingerprint_text() == manifest->at("tokenizer_fingerprint").string();
    } catch (const Error&) {  // we write none that we cannot read
        return false;
    }
}

void PreparedFolder::refuse_foreign_files() const {
    const std::optional<Json> manifest = our_manifest(path_);
    const bool own_tokenizer = !has_the_tokenizer_ && wrote_the_tokenizer();
    std::vector<std::string> names = names_in(path_);
    // These two decide for the others, so a refusal should name them.
    for (const char* first : {"tokenizer.json", kPreparedManifest}) {
        std::stable_partition(names.begin(), names.end(), [&](const std::string& name) { return name == first; });
    }
    for (const std::string& name : names) {
        if (!is_output(name) && !matches_shard_glob(name)) continue;
        const bool ours = manifest && (name == kPreparedManifest || (is_tokenizer(name) && own_tokenizer) ||
                                       (is_our_shard(name) && lists_shard(*manifest, name)));
        if (!ours) {
            fail("%s was not written by `llmx prepare`, and would be %s; move it, or choose another --out",
                 join_path(path_, name).c_str(), is_output(name) ? "replaced" : "mixed with the new shards");
        }
        check_.replacement("--out", join_path(path_, name), [](const std::string&) { return true; });
    }
}

void PreparedFolder::stage_tokenizer(const Tokenizer& tokenizer) const {
    const bool is_a_models = check_shared_tokenizer("--out", path_, kTokenizerNames, &tokenizer);
    tokenizer.with_same_ids_in_transformers().save(staging_);
    if (tokenizer.fits_bin()) tokenizer.save_bin(join_path(staging_, "gpt2_tokenizer.bin"));
    if (!is_a_models) return;
    // The tokens are the same, but a model's files may say more, such as its chat template.
    for (const std::string& name : kTokenizerNames) {
        const std::string held = join_path(path_, name);
        if (path_exists(held)) write_file(join_path(staging_, name), read_file(held, kMaxJsonBytes));
    }
}

void PreparedFolder::undo_unfinished_commit() const {
    if (!path_exists(replaced_)) return;
    if (has_manifest(staging_)) {
        if (!has_manifest(path_)) {
            for (const std::string& name : names_in(path_)) {
                // The interrupted commit may have been leaving the tokenizer alone, and then it moved none away.
                const bool stayed =
                    is_tokenizer(name) && has_manifest(replaced_) && !path_exists(join_path(replaced_, name));
                if (is_output(name) && !stayed) move_file(name, path_, staging_);
            }
        }
        std::vector<std::string> old_names = names_in(replaced_);
        std::reverse(old_names.begin(), old_names.end());
        for (const std::string& name : old_names) move_file(name, replaced_, path_);
    }
    remove_folder(replaced_);
}

void PreparedFolder::commit() {
    refuse_foreign_files();  // again, as a run may have started on the old shards meanwhile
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
