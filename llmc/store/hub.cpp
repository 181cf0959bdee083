#include "llmc/store/hub.h"

#include <fnmatch.h>
#include <strings.h>

#include <algorithm>
#include <cinttypes>
#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <utility>

#include "llmc/base/error.h"
#include "llmc/io/file.h"
#include "llmc/io/progress.h"
#include "llmc/store/partial_download.h"

namespace llmc {
namespace {

constexpr int kMaxRedirects = 10;
constexpr int kMaxStalls = 3;  // attempts in a row that bring no new byte

bool is_set(std::initializer_list<const char*> names) {
    const std::string value = first_variable(names);
    for (const char* word : {"1", "on", "yes", "true"}) {
        if (strcasecmp(value.c_str(), word) == 0) return true;
    }
    return false;
}

std::string folder_variable(std::initializer_list<const char*> names, const std::string& fallback) {
    std::string path = first_variable(names);
    if (path.empty()) path = fallback;
    if (path.rfind("~/", 0) != 0) return path;
    const std::string home = first_variable({"HOME"});
    if (home.empty()) fail("HOME is not set: set HF_HOME to the folder where downloads should go");
    return home + path.substr(1);
}

std::string in_hf_home(const std::string& name) {
    const std::string home = first_variable({"HF_HOME"}), caches = first_variable({"XDG_CACHE_HOME"});
    return join_path(!home.empty() ? home : (caches.empty() ? "~/.cache" : caches) + "/huggingface", name);
}

std::string first_word(const std::string& text) {
    std::string word;
    std::istringstream(text) >> word;
    return word;
}

std::string first_word_of_file(const std::string& path) {
    return path_exists(path) ? first_word(read_file(path, 4096)) : "";
}

std::string find_token() {
    if (is_set({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return "";
    const std::string token = first_word(first_variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}));
    const bool has_home = !first_variable({"HF_TOKEN_PATH", "HF_HOME", "XDG_CACHE_HOME", "HOME"}).empty();
    if (!token.empty() || !has_home) return token;
    return first_word_of_file(folder_variable({"HF_TOKEN_PATH"}, in_hf_home("token")));
}

long patience(const char* variable) {
    constexpr long kDefault = 30, kMax = 3600;
    const long seconds = std::atol(first_variable({variable}).c_str());
    return seconds > 0 ? std::min(seconds, kMax) : kDefault;
}

// Commits and entity tags come from the server and become file names.
bool is_hash(const std::string& text) {
    return text.size() >= 32 && text.size() <= 128 && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

bool is_plain_path(const std::string& text) {
    const bool plain = std::all_of(text.begin(), text.end(), [](unsigned char c) {
        return std::isalnum(c) || std::string_view("_-./").find(c) != std::string_view::npos;
    });
    for (const char* bad : {"", "[-./]*", "*/", "*//*", "*/.*", "*..*"}) {
        if (fnmatch(bad, text.c_str(), 0) == 0) return false;
    }
    return plain;
}

std::string bare_etag(std::string etag) {
    if (etag.rfind("W/", 0) == 0) etag.erase(0, 2);
    etag.erase(std::remove(etag.begin(), etag.end(), '"'), etag.end());
    return etag;
}

bool is_unreachable(const HttpResponse& response) {
    return !response.failure.empty() || response.status >= 500 || response.status == 429;
}

std::string cause_of(const HttpResponse& response) {
    return response.failure.empty() ? format("HTTP status %ld", response.status) : response.failure;
}

void note_absence(const std::string& marker) {
    try {
        make_directories(parent_directory(marker));
        write_file(marker, "");
    } catch (const Error&) {  // a read-only cache only costs the request again
    }
}

}  // namespace

bool is_hub_name(const std::string& name) {
    const size_t at = name.find('@');
    const std::string repository = name.substr(0, at);
    return is_plain_path(repository) && std::count(repository.begin(), repository.end(), '/') == 1 &&
           repository.find("--") == std::string::npos &&
           (at == std::string::npos || is_plain_path(name.substr(at + 1)));
}

HubSnapshot::HubSnapshot(const std::string& name)
    : repository_(name.substr(0, name.find('@'))),
      endpoint_(first_variable({"HF_ENDPOINT"})),
      offline_(is_set({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})) {
    if (!is_hub_name(name)) fail("%s is not a hub name, which has the form OWNER/NAME", name.c_str());
    if (name != repository_) revision_ = name.substr(repository_.size() + 1);
    if (endpoint_.empty()) endpoint_ = "https://huggingface.co";
    endpoint_.erase(endpoint_.find_last_not_of('/') + 1);
    if (url_origin(endpoint_).empty())
        fail("HF_ENDPOINT is %s, which is not an http or https address", endpoint_.c_str());

    const std::string root = folder_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, in_hf_home("hub"));
    std::string flat = "models--" + repository_;
    flat.replace(flat.find('/'), 1, "--");
    cache_ = join_path(root, flat);
    locks_ = join_path(root, ".locks/" + flat);
    token_ = find_token();
    resolve_revision();
}

void HubSnapshot::resolve_revision() {
    commit_ = is_hash(revision_) ? revision_ : first_word_of_file(cache_ + "/refs/" + revision_);
    const bool cached = is_hash(commit_) && path_exists(join_path(folder(), "config.json"));
    const char* name = repository_.c_str();
    if (offline_) {
        if (cached) return;
        fail("%s is not a file or folder here, nor in the cache (%s), and HF_HUB_OFFLINE is set", name, cache_.c_str());
    }
    const HttpResponse response = request(revision_, "config.json", {});
    const bool refused = response.status == 401 || response.status == 403;
    if (cached && (is_unreachable(response) || refused)) {
        std::fprintf(stderr, "cannot check %s for updates (%s); using the cached copy\n", name,
                     cause_of(response).c_str());
        offline_ = true;
    } else if (is_unreachable(response)) {
        fail("%s is not a file or folder here, and the hub at %s cannot be reached: %s", name, endpoint_.c_str(),
             cause_of(response).c_str());
    } else if (refused || response.status == 404) {
        fail(
            "%s is not a file or folder here, and the hub has no such model at revision %s, or keeps it private "
            "(%s). Check the name; for a private or gated model, set HF_TOKEN",
            name, revision_.c_str(), cause_of(response).c_str());
    } else {
        commit_ = describe(response, "config.json")->commit;
    }
}

// A HEAD stops at the redirect that describes the file; a GET follows it to the storage host.
HttpResponse HubSnapshot::request(const std::string& revision, const std::string& file, HttpRequest request) const {
    request.url = endpoint_ + "/" + repository_ + "/resolve/" + url_escape(revision) + "/" + url_escape(file);
    request.patience = patience(request.receive ? "HF_HUB_DOWNLOAD_TIMEOUT" : "HF_HUB_ETAG_TIMEOUT");
    for (int hop = 0; hop <= kMaxRedirects; hop++) {
        request.bearer_token = url_origin(request.url) == url_origin(endpoint_) ? token_ : "";
        const HttpResponse response = http_request(request);
        const bool described = !response.header("x-linked-etag").empty() && !response.header("x-linked-size").empty();
        if (response.redirect.empty() || (described && !request.receive)) return response;
        if (url_origin(request.url).rfind("https:", 0) == 0 && url_origin(response.redirect).rfind("https:", 0) != 0) {
            fail("the hub redirects %s of %s away from https", file.c_str(), repository_.c_str());
        }
        request.url = response.redirect;
    }
    fail("the hub redirects %s of %s more than %d times", file.c_str(), repository_.c_str(), kMaxRedirects);
}

std::optional<HubSnapshot::RemoteFile> HubSnapshot::describe(const HttpResponse& response,
                                                             const std::string& file) const {
    if (response.status == 404) return std::nullopt;
    if (!response.failure.empty() || response.status >= 400) {
        fail("cannot get %s of %s: %s", file.c_str(), repository_.c_str(), cause_of(response).c_str());
    }
    const auto either = [&](const char* linked, const char* plain) {
        return response.header(response.header(linked).empty() ? plain : linked);
    };
    const std::string size = either("x-linked-size", "content-length");
    const RemoteFile remote{response.header("x-repo-commit"), bare_etag(either("x-linked-etag", "etag")),
                            std::strtoull(size.c_str(), nullptr, 10)};
    const bool sized = !size.empty() && size.size() < 16 && size.find_first_not_of("0123456789") == std::string::npos;
    if (!sized || !is_hash(remote.etag) || !is_hash(remote.commit)) {
        fail(
            "%s does not answer as a Hugging Face hub does: it gives no commit, hash and size for %s. Check "
            "HF_ENDPOINT and any proxy",
            endpoint_.c_str(), file.c_str());
    }
    return remote;
}

void HubSnapshot::download(const std::string& file, const RemoteFile& remote, const std::string& blob) const {
    make_directories(parent_directory(blob));
    PartialDownload partial(blob, remote.size);
    std::fprintf(stderr, "downloading %s of %s (%s)\n", file.c_str(), repository_.c_str(),
                 format_bytes(remote.size).c_str());
    Progress progress(file, remote.size, Progress::Unit::kBytes, partial.size());
    const bool shown = !is_set({"HF_HUB_DISABLE_PROGRESS_BARS"});
    uint64_t furthest = partial.size();
    for (int stalls = 0; partial.size() < remote.size;) {
        HttpRequest get;
        get.first_byte = partial.size();
        get.receive = [&, first = true](long status, std::string_view piece) mutable {
            if (std::exchange(first, false) && status != 206) partial.restart();
            partial.append(piece);
            if (shown) progress.update(partial.size());
        };
        const HttpResponse response = request(commit_, file, get);
        stalls = partial.size() > furthest ? 0 : stalls + 1;
        furthest = std::max(furthest, partial.size());
        if (stalls == kMaxStalls) {
            fail("the download of %s of %s stopped at byte %" PRIu64 " of %" PRIu64 " (%s). Run again to resume it",
                 file.c_str(), repository_.c_str(), partial.size(), remote.size, cause_of(response).c_str());
        }
    }
    partial.commit();
}

bool HubSnapshot::fetch(const std::string& file) {
    const std::string link = join_path(folder(), file), absence = cache_ + "/.no_exist/" + commit_ + "/" + file;
    if (path_exists(link)) return true;
    if (offline_ || path_exists(absence)) return false;

    const HttpResponse response = request(commit_, file, {});
    const std::optional<RemoteFile> remote = describe(response, file);
    if (!remote) {
        if (response.header("x-repo-commit") == commit_) note_absence(absence);  // a mirror's bare 404 may pass
        return false;
    }
    // The link is made under the lock too, or one process could remove the one that another has just made.
    make_directories(locks_);
    const DownloadLock lock(join_path(locks_, remote->etag + ".lock"));
    if (path_exists(link)) return true;  // another process fetched it meanwhile

    std::error_code problem;
    const std::string blob = cache_ + "/blobs/" + remote->etag;
    if (!path_exists(blob)) download(file, *remote, blob);
    make_directories(folder());
    if (!path_exists(link)) std::filesystem::remove(link, problem);  // a link whose blob was deleted
    std::filesystem::create_symlink("../../blobs/" + remote->etag, link, problem);
    if (!path_exists(link)) std::filesystem::rename(blob, link, problem);  // a file system without links
    if (!path_exists(link)) fail("cannot write %s: %s", link.c_str(), problem.message().c_str());
    return true;
}

void HubSnapshot::remember() const {
    const std::string reference = cache_ + "/refs/" + revision_;
    if (revision_ == commit_ || first_word_of_file(reference) == commit_) return;
    make_directories(parent_directory(reference));
    write_file(reference, commit_);
}

std::string HubSnapshot::folder() const { return cache_ + "/snapshots/" + commit_; }

}  // namespace llmc
