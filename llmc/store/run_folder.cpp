#include "llmc/store/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <set>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/comm.h"
#include "llmc/formats/hf_weights.h"
#include "llmc/store/best_model.h"
#include "llmc/store/checkpoint.h"
#include "llmc/text/tokenizer_lookup.h"
#include "llmc/watch/run_log.h"

namespace llmc {

namespace {

void check_folder(const std::string& path) {
    const OutputCheck check;
    check.folder("-o", path);
    for (const char* name : {kMainLogName, kMetricsName}) {
        if (!is_stream(join_path(path, name))) check.replacement("-o", join_path(path, name), is_run_log);
    }
    const auto has = [&](const char* name) { return path_exists(join_path(path, name)); };
    const bool holds_model =
        has("config.json") && (has(kHfWeightsFile) || has(kHfIndexFile) || has("pytorch_model.bin"));
    if (holds_model && checkpoint_steps(path).empty()) {
        fail(
            "%s holds a Hugging Face model, which other programs would go on finding there in place of the trained "
            "one; choose another -o",
            path.c_str());
    }
}

// Checkpoints and the best model. Some may lack their DONE file, as when a user has kept the weights alone.
std::set<std::string> saved_files(const std::string& folder) {
    std::set<std::string> names;
    for (const std::string& name : folder_entries(folder)) {
        if (name == kBestModelName || is_checkpoint_file(name)) names.insert(name);
    }
    return names;
}

}  // namespace

RunFolder::RunFolder(std::string path) : path_(std::move(path)) {
    check_folder(path_);
    make_directories(path_);
    if (::access(path_.c_str(), W_OK) != 0) fail("cannot write to %s: %s", path_.c_str(), std::strerror(errno));
    descriptor_ = ::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor_ < 0) fail("cannot open %s: %s", path_.c_str(), std::strerror(errno));
    // Any other failure is a file system without locks, which is no reason to refuse.
    if (::flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        ::close(descriptor_);
        fail("another run is writing to %s; stop it, or choose another -o", path_.c_str());
    }
    in_use_.add_folder(path_);
    for (const char* name : {kMainLogName, kMetricsName}) in_use_.add_file(join_path(path_, name));
}

RunFolder::~RunFolder() { ::close(descriptor_); }

std::optional<Manifest> newest_whole_checkpoint(const std::string& folder) {
    std::vector<int> steps = checkpoint_steps(folder);
    steps.resize(comm::gather(steps.size()).front());  // rank 0's list counts: a shared file system may lag
    for (; !steps.empty(); steps.pop_back()) {
        const auto step = static_cast<int>(comm::gather(steps.back()).front());
        Manifest manifest;
        std::string damage;
        try {
            manifest = inspect_checkpoint(folder, step, {comm::place().rank, comm::place().count});
        } catch (const Error& error) {
            damage = error.what();
        }
        for (const std::string& found : comm::gather(damage)) damage = found.empty() ? damage : found;
        if (damage.empty()) return manifest;
        if (steps.size() == 1) fail("no checkpoint in %s can be resumed: %s", folder.c_str(), damage.c_str());
        notice("passing over the checkpoint at step %d: %s", step, damage.c_str());
    }
    return std::nullopt;
}

void RunFolder::check_new_tokenizer(const Tokenizer* next) const {
    const std::string config = join_path(path_, "tokenizer_config.json");
    if (path_exists(config) && !path_exists(join_path(path_, "tokenizer.json")) && log_file_names(path_).empty()) {
        OutputCheck().replacement("-o", config, nullptr);
    }
    check_shared_tokenizer("-o", path_, {"tokenizer.json"}, next,
                           [saved = saved_files(path_)](const std::string& name) { return saved.count(name) > 0; });
}

void RunFolder::set_earlier_run_aside(bool tokenizer_changes) const {
    const auto has = [&](const char* name) { return path_exists(join_path(path_, name)); };
    const bool tokenizer_goes = tokenizer_changes && (has("tokenizer.json") || has("tokenizer_config.json"));
    const std::vector<int> steps = checkpoint_steps(path_);
    const std::set<std::string> saved = saved_files(path_);
    if (saved.empty() && !tokenizer_goes) return;
    std::string aside;
    for (int n = 1; aside.empty() || path_exists(aside); n++) aside = join_path(path_, format("previous_%d", n));
    make_directories(aside);
    for (const char* name : {kMainLogName, "tokenizer.json", "tokenizer_config.json", "generation_config.json"}) {
        // Copied, not moved: the new run replaces only those that differ.
        const std::string from = join_path(path_, name);
        if (path_exists(from) && !is_stream(from)) write_file(join_path(aside, name), read_file(from, UINT32_MAX));
    }
    std::vector<std::string> moved = log_file_names(path_);
    moved.insert(moved.end(), saved.begin(), saved.end());  // DONE files sort first, so no half of a checkpoint counts
    for (const std::string& name : moved) {
        if (name != kMainLogName) std::filesystem::rename(join_path(path_, name), join_path(aside, name));
    }
    if (steps.empty())
        return notice("%s held an earlier %s. It is now in %s", path_.c_str(),
                      saved.empty() ? "tokenizer" : "run's model", aside.c_str());
    notice("%s held an earlier run, up to step %d. It is now in %s; -y 1 would have continued it", path_.c_str(),
           steps.back(), aside.c_str());
}

void RunFolder::remove_partial_files() const {
    for (const char* name : {"model_", "state_", "manifest_", "DONE_", "best.", "main.log.", "tokenizer",
                             "generation_config", "ranks.", ".ranks."}) {
        const std::string pattern = join_path(glob_literal(path_), format(".%s*.partial", name));
        for (const std::string& file : matching_files(pattern)) ::unlink(file.c_str());
    }
}

void RunFolder::prune(int step, int period, int kept, int major_period) const {
    if (kept == 0) return;
    std::vector<int> steps = checkpoint_steps(path_);
    steps.erase(std::upper_bound(steps.begin(), steps.end(), step), steps.end());  // damaged ones from before a resume
    steps.resize(steps.size() - std::min<size_t>(steps.size(), kept));
    for (const int old : steps) {
        const bool major = major_period > 0 && old % major_period == 0;
        if (!major && old <= step - int64_t{kept} * period) remove_checkpoint(path_, old);
    }
}

}  // namespace llmc
