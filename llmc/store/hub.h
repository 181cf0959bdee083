// Files of a Hugging Face hub repository, kept in the cache layout that huggingface_hub uses, so that both share them.
#pragma once

#include <optional>
#include <string>

#include "llmc/store/http.h"

namespace llmc {

// OWNER/NAME, or OWNER/NAME@REVISION with a branch, a tag or a commit.
bool is_hub_name(const std::string& name);

// One commit of a repository. Without the network, it is the one that the cache last saw.
class HubSnapshot {
  public:
    explicit HubSnapshot(const std::string& name);

    // Puts a file in folder(), unless it is there already. False if the repository has no such file.
    bool fetch(const std::string& file);
    // Call when all files are fetched: only then may the revision's name lead here when offline.
    void remember() const;
    std::string folder() const;
    bool offline() const { return offline_; }

  private:
    struct RemoteFile {
        std::string commit, etag;
        uint64_t size = 0;
    };
    HttpResponse request(const std::string& revision, const std::string& file, HttpRequest request) const;
    std::optional<RemoteFile> describe(const HttpResponse& response, const std::string& file) const;
    void download(const std::string& file, const RemoteFile& remote, const std::string& blob) const;
    void resolve_revision();

    std::string repository_, revision_ = "main", commit_;
    std::string endpoint_, token_, cache_, locks_;
    bool offline_ = false;
};

}  // namespace llmc
