// The one check that every command makes of its outputs, before it does any work: we never replace what we read, what
// we did not write, or what is in use (docs/files.md).
//
//     OutputCheck check;
//     check.add_input(text_path);
//     OutputFile file(check.file("--logits", path, is_logits_file));
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace llmc {

// Each refusal is an Error that names `flag`, the one that chose the output. A file is known by its inode, so no
// spelling of its path and no link hides it. Nothing is changed, so a long job can check again before it commits.
class OutputCheck {
  public:
    // Whether the regular file at a path is an earlier output of the same kind, and so may be replaced.
    using IsOurs = std::function<bool(const std::string& path)>;

    // A file, or a folder that stands for the files in it; "-" is stdin. One that is not there is passed over.
    // Refuses a file that stdout is redirected to.
    void add_input(const std::string& path);

    // A file that the user named. It may be absent, empty, ours, or a pipe or device. Returns where to write it, which
    // is the end of any symbolic link. `forced` lets a file go that is not ours, unless it is part of an input or in
    // use.
    std::string file(const std::string& flag, const std::string& path, const IsOurs& is_ours,
                     bool forced = false) const;
    // A name that the command will rename a new file onto, or delete. A link there is replaced, not followed.
    void replacement(const std::string& flag, const std::string& path, const IsOurs& is_ours,
                     bool forced = false) const;
    // A folder to write in, which need not exist. It may not be a live run's, or part of the hub's cache. Each name
    // that will be written there needs a check of its own.
    void folder(const std::string& flag, const std::string& path) const;

  private:
    void refuse_input(const std::string& flag, const std::string& path) const;
    std::string input_holding(const std::string& path) const;

    std::vector<std::string> input_files_, input_folders_;
};

// While this lives, OutputCheck refuses these paths in every process on the machine. Any number may mark one path, and
// the kernel drops the marks of a process that dies.
class InUse {
  public:
    InUse() = default;
    ~InUse();
    InUse(const InUse&) = delete;
    InUse& operator=(const InUse&) = delete;

    void add_file(const std::string& path);
    void add_folder(const std::string& path);

  private:
    void mark(const std::string& folder, const std::string& name);

    std::map<std::string, int> descriptors_;  // of folders
};

}  // namespace llmc
