// Files of a Hugging Face hub repository, kept in the cache layout that huggingface_hub uses, so that both share them.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "llmc/store/http.h"
#include "llmc/store/partial_download.h"

namespace llmc {

// OWNER/NAME, or OWNER/NAME@REVISION with a branch, a tag or a commit.
bool is_hub_name(const std::string& name);
// A name without an owner that means a repository: "gpt2" and its kin, and any that the cache holds.
bool is_short_hub_name(const std::string& name);

// One commit of a repository. Without the network, it is the one that the cache last saw.
class HubSnapshot {
  public:
    // Whether a snapshot's folder has what the caller cannot do without. Such a copy in the cache is used at once if
    // the hub has trouble; without one, we wait for the hub.
    using IsUsable = std::function<bool(const std::string& folder)>;
    HubSnapshot(const std::string& name, const IsUsable& is_usable);

    // Puts a file in folder(), unless it is there already. False if the repository has no such file.
    bool fetch(const std::string& file);
    // Call when all files are fetched: only then may the revision's name lead here when offline.
    void remember() const;
    std::string folder() const;
    // Whether the files are limited to those in the cache.
    bool offline() const { return offline_ || (cached_ && read_only_); }

  private:
    struct RemoteFile {
        std::string blob;    // its name in blobs/
        std::string sha256;  // empty if the hub does not say
        std::optional<uint64_t> size;
    };
    void find_in_cache(const IsUsable& is_usable);
    void resolve_revision();
    bool falls_back_on_cache(const HttpResponse& response);

    HttpResponse follow_redirects(const std::string& revision, const std::string& file, HttpRequest request) const;
    HttpResponse head(const std::string& revision, const std::string& file) const;
    void refuse_if_gated(const HttpResponse& response) const;
    [[noreturn]] void fail_to_get(const std::string& file, const HttpResponse& response) const;
    std::string commit_of(const HttpResponse& response, const std::string& file) const;
    RemoteFile describe(const HttpResponse& response, const std::string& file) const;
    void receive(const std::string& file, const RemoteFile& remote, PartialDownload& partial) const;
    void download(const std::string& file, const RemoteFile& remote, const std::string& blob) const;

    std::string repository_, revision_ = "main", commit_;
    std::string endpoint_, token_, cache_, locks_;
    bool offline_ = false, read_only_ = false;
    bool cached_ = false;  // the cache had a usable copy of commit_ to begin with
};

}  // namespace llmc
