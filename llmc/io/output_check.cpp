#include "llmc/io/output_check.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <optional>

#include "llmc/base/error.h"
#include "llmc/io/file.h"
#include "llmc/io/utf8.h"

namespace llmc {
namespace {

namespace fs = std::filesystem;

using Status = std::optional<struct stat>;

Status status_of(const std::string& path) {
    struct stat status {};
    return ::stat(path.c_str(), &status) == 0 ? Status(status) : std::nullopt;
}

Status status_of(int descriptor) {
    struct stat status {};
    return ::fstat(descriptor, &status) == 0 ? Status(status) : std::nullopt;
}

Status status_of_input(const std::string& path) { return path == "-" ? status_of(STDIN_FILENO) : status_of(path); }
const char* name_of_input(const std::string& path) { return path == "-" ? "stdin" : path.c_str(); }

// One terminal or socket is often both input and output, and loses nothing by it.
bool same_file(const Status& a, const Status& b) {
    return a && b && a->st_dev == b->st_dev && a->st_ino == b->st_ino && !S_ISCHR(a->st_mode) && !S_ISSOCK(a->st_mode);
}

std::string name_in_folder(const std::string& path) { return fs::path(path).filename().string(); }

// ---- A mark is a read lock on one byte of the folder, chosen by the file's name. So a thousand shards take one
// descriptor, a read-only folder can be marked, and looking for a mark takes no lock.

constexpr const char* kWholeFolder = ".";

struct flock byte_for(const std::string& name, short type) {
    struct flock range {};
    range.l_type = type;
    range.l_start = static_cast<off_t>(std::hash<std::string>()(name) >> 2);
    range.l_len = 1;
    return range;
}

int open_folder(const std::string& path) { return ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC); }

bool is_marked(const std::string& folder, const std::string& name) {
    const int descriptor = open_folder(folder);
    if (descriptor < 0) return false;
    struct flock range = byte_for(name, F_WRLCK);
    const bool marked = ::fcntl(descriptor, F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
    ::close(descriptor);
    return marked;
}

// Other programs trust that what lies in CACHE/models--OWNER--NAME/ is what the hub published.
void refuse_hub_cache(const std::string& flag, const std::string& path, const std::string& folder) {
    std::error_code unreadable;
    fs::path above;
    for (const fs::path& part : fs::weakly_canonical(fs::absolute(folder), unreadable)) {
        above /= part;
        const bool is_repository = starts_with(part.string(), "models--") || starts_with(part.string(), "datasets--");
        if (is_repository && is_directory(above / "snapshots")) {
            fail("%s is in the cache of downloads from the hub, which must stay as published; choose another %s",
                 path.c_str(), flag.c_str());
        }
    }
}

}  // namespace

void OutputCheck::add_input(const std::string& path) {
    const Status status = status_of_input(path);
    if (!status) return;
    if (S_ISREG(status->st_mode) && same_file(status, status_of(STDOUT_FILENO))) {
        fail("stdout goes to the same file as %s, which is being read; redirect it to another", name_of_input(path));
    }
    (S_ISDIR(status->st_mode) ? input_folders_ : input_files_).push_back(path);
}

void OutputCheck::refuse_input(const std::string& flag, const std::string& path) const {
    const Status status = status_of(path);
    if (!status) return;
    for (const std::string& input : input_files_) {
        if (!same_file(status, status_of_input(input))) continue;
        fail("%s is being read%s; choose another %s", path.c_str(),
             input == path ? "" : format(", as %s", name_of_input(input)).c_str(), flag.c_str());
    }
}

// The input folder that has this file, under any name; empty if none has.
std::string OutputCheck::input_holding(const std::string& path) const {
    const Status status = status_of(path);
    for (const std::string& folder : input_folders_) {
        for (const std::string& name : folder_entries(folder)) {
            if (same_file(status, status_of(join_path(folder, name)))) return folder;
        }
    }
    return "";
}

std::string OutputCheck::file(const std::string& flag, const std::string& path, const IsOurs& is_ours,
                              bool forced) const {
    if (path.empty()) fail("%s needs a file's name", flag.c_str());
    refuse_input(flag, path);
    if (is_stream(path)) return path;
    if (same_file(status_of(path), status_of(STDOUT_FILENO))) return "/dev/stdout";
    std::string target = follow_links(path);
    replacement(flag, target, is_ours, forced);
    return target;
}

void OutputCheck::replacement(const std::string& flag, const std::string& path, const IsOurs& is_ours,
                              bool forced) const {
    const auto refuse = [&](const std::string& reason) {
        fail("%s %s; choose another %s", path.c_str(), reason.c_str(), flag.c_str());
    };
    const std::string folder = parent_directory(path);
    const Status status = status_of(path);
    refuse_input(flag, path);
    refuse_hub_cache(flag, path, folder);
    if (is_marked(folder, name_in_folder(path))) refuse("is in use by a run that is training now");
    if (!status) return;
    if (S_ISDIR(status->st_mode)) refuse("is a folder, where a file is to be written");
    if (!S_ISREG(status->st_mode)) refuse("is a pipe or a device, where a file is to be written");
    // Renaming onto it would lose all that is printed.
    if (same_file(status, status_of(STDOUT_FILENO))) refuse("is where stdout is redirected");
    if (same_file(status, status_of(STDERR_FILENO))) refuse("is where stderr is redirected");
    if (status->st_size == 0 || (is_ours && is_ours(path))) return;  // mktemp leaves an empty one
    if (const std::string input = input_holding(path); !input.empty()) {
        refuse(format("is part of %s, which is being read", input.c_str()));
    }
    if (!forced) {
        fail("%s is not an earlier output of this command, and would be replaced; move it, or choose another %s",
             path.c_str(), flag.c_str());
    }
    if (is_marked(folder, kWholeFolder)) refuse("is in the folder of a run that is training now");
}

void OutputCheck::folder(const std::string& flag, const std::string& path) const {
    if (path_exists(path) && !is_directory(path)) {
        fail("%s is a file, where a folder is to be written; choose another %s", path.c_str(), flag.c_str());
    }
    refuse_hub_cache(flag, path, path);
    if (is_marked(path, kWholeFolder)) {
        fail("another run is writing to %s; stop it, or choose another %s", path.c_str(), flag.c_str());
    }
}

InUse::~InUse() {
    for (const auto& [folder, descriptor] : descriptors_) {
        if (descriptor >= 0) ::close(descriptor);
    }
}

// A file system without locks is no reason not to run.
void InUse::mark(const std::string& folder, const std::string& name) {
    const auto [entry, is_new] = descriptors_.emplace(folder, -1);
    if (is_new) entry->second = open_folder(folder);
    struct flock range = byte_for(name, F_RDLCK);
    if (entry->second >= 0) ::fcntl(entry->second, F_OFD_SETLK, &range);
}

// Replacing a link changes what the path gives, as replacing its target does.
void InUse::add_file(const std::string& path) {
    for (const std::string& entry : {path, follow_links(path)}) mark(parent_directory(entry), name_in_folder(entry));
}

void InUse::add_folder(const std::string& path) { mark(path, kWholeFolder); }

}  // namespace llmc
