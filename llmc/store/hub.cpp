#include "llmc/store/hub.h"

#include <fnmatch.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <utility>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/io/file.h"
#include "llmc/io/progress.h"

namespace llmc {
namespace {

constexpr int kMaxRedirects = 10;

// From before every repository had an owner. huggingface_hub files a model under whichever name it was asked for.
constexpr std::pair<const char*, const char*> kShortNames[] = {{"gpt2", "openai-community/gpt2"},
                                                               {"gpt2-medium", "openai-community/gpt2-medium"},
                                                               {"gpt2-large", "openai-community/gpt2-large"},
                                                               {"gpt2-xl", "openai-community/gpt2-xl"},
                                                               {"distilgpt2", "distilbert/distilgpt2"}};

// All the names of a repository, the one with an owner first.
std::vector<std::string> names_of(const std::string& repository) {
    for (const auto& [brief, full] : kShortNames) {
        if (repository == brief || repository == full) return {full, brief};
    }
    return {repository};
}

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

bool has_home(std::initializer_list<const char*> variables) {
    return !first_variable(variables).empty() || !first_variable({"HF_HOME", "XDG_CACHE_HOME", "HOME"}).empty();
}

std::string cache_root() { return folder_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, in_hf_home("hub")); }

std::string cache_name(std::string repository) {
    if (const size_t slash = repository.find('/'); slash != std::string::npos) repository.replace(slash, 1, "--");
    return "models--" + repository;
}

std::string first_word(const std::string& text) {
    std::string word;
    std::istringstream(text) >> word;
    return word;
}

std::string first_word_of_file(const std::string& path) {
    return first_word(first_bytes(path, 4096));  // a shared HF_HOME has its owner's token, which others cannot read
}

std::string find_token() {
    if (is_set({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return "";
    const std::string token = first_word(first_variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}));
    if (!token.empty() || !has_home({"HF_TOKEN_PATH"})) return token;
    return first_word_of_file(folder_variable({"HF_TOKEN_PATH"}, in_hf_home("token")));
}

long patience(const char* variable) {
    constexpr long kDefault = 30, kMax = 3600;
    const long seconds = std::atol(first_variable({variable}).c_str());
    return seconds > 0 ? std::min(seconds, kMax) : kDefault;
}

// Commits and ETags come from the server and become file names.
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

bool has_slashes(const std::string& name, int count) {
    const size_t at = name.find('@');
    const std::string repository = name.substr(0, at);
    return is_plain_path(repository) && std::count(repository.begin(), repository.end(), '/') == count &&
           repository.find("--") == std::string::npos &&
           (at == std::string::npos || is_plain_path(name.substr(at + 1)));
}

bool is_unreachable(const HttpResponse& response) { return !response.failure.empty() || response.is_transient(); }
bool is_refusal(const HttpResponse& response) { return response.status == 401 || response.status == 403; }

// With the hub's own words, if it gave any.
std::string cause_of(const HttpResponse& response) {
    const std::string message = response.header("x-error-message");
    return response.cause() + (message.empty() ? "" : ": " + message);
}

// A note in the cache, whose loss only costs a request the next time.
void try_to_write(const std::string& path, const std::string& text) {
    try {
        make_directories(parent_directory(path));
        write_file(path, text);
    } catch (const Error&) {
    }
}

}  // namespace

bool is_hub_name(const std::string& name) { return has_slashes(name, 1); }

bool is_short_hub_name(const std::string& name) {
    const std::string repository = name.substr(0, name.find('@'));
    if (!has_slashes(name, 0)) return false;
    if (names_of(repository).size() > 1) return true;
    return has_home({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}) &&
           is_directory(join_path(cache_root(), cache_name(repository)));
}

// ---- Choosing the commit

HubSnapshot::HubSnapshot(const std::string& name, const IsUsable& is_usable)
    : repository_(names_of(name.substr(0, name.find('@'))).front()),
      endpoint_(first_variable({"HF_ENDPOINT"})),
      offline_(is_set({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})) {
    if (!is_hub_name(name) && !is_short_hub_name(name)) {
        fail("%s is not a hub name, which has the form OWNER/NAME", name.c_str());
    }
    if (const size_t at = name.find('@'); at != std::string::npos) revision_ = name.substr(at + 1);
    if (endpoint_.empty()) endpoint_ = "https://huggingface.co";
    endpoint_.erase(endpoint_.find_last_not_of('/') + 1);
    if (url_origin(endpoint_).empty())
        fail("HF_ENDPOINT is %s, which is not an http or https address", endpoint_.c_str());

    token_ = find_token();
    find_in_cache(is_usable);
    if (!offline_) {
        resolve_revision();
    } else if (!is_hash(commit_) || !is_directory(folder())) {
        fail("%s is not a file or folder here, nor in the cache (%s), and HF_HUB_OFFLINE is set", name.c_str(),
             cache_.c_str());
    }
}

// Under the first of the repository's names that has a usable copy, or else under its full name.
void HubSnapshot::find_in_cache(const IsUsable& is_usable) {
    const auto look_under = [&](const std::string& name) {
        cache_ = join_path(cache_root(), cache_name(name));
        locks_ = join_path(cache_root(), ".locks/" + cache_name(name));
        commit_ = is_hash(revision_) ? revision_ : first_word_of_file(cache_ + "/refs/" + revision_);
        return is_hash(commit_) && is_usable(folder());
    };
    const std::vector<std::string> names = names_of(repository_);
    cached_ = std::any_of(names.begin(), names.end(), look_under);
    if (!cached_) look_under(repository_);
    read_only_ = is_directory(cache_) && ::access(cache_.c_str(), W_OK) != 0;
}

void HubSnapshot::resolve_revision() {
    const HttpResponse response = head(revision_, "config.json");
    if (falls_back_on_cache(response)) return;
    const char* name = repository_.c_str();
    if (is_unreachable(response)) {
        fail("%s is not a file or folder here, and the hub at %s cannot be reached: %s", name, endpoint_.c_str(),
             cause_of(response).c_str());
    }
    refuse_if_gated(response);
    // A tokenizer's repository may have no config.json, and then the 404 names the commit.
    if (is_refusal(response) || (response.status == 404 && response.header("x-error-code") != "EntryNotFound")) {
        fail(
            "%s is not a file or folder here, and the hub has no such model at revision %s, or keeps it private "
            "(%s). Check the name; for a private model, set HF_TOKEN",
            name, revision_.c_str(), cause_of(response).c_str());
    }
    if (response.status >= 400 && response.status != 404) fail_to_get("config.json", response);

    const std::string newest = commit_of(response, "config.json");
    if (newest == commit_) return;
    if (cached_ && read_only_) {
        notice("%s has a newer commit, but %s is read-only; using the cached copy", name, cache_.c_str());
        return;
    }
    commit_ = newest;
    cached_ = false;
}

bool HubSnapshot::falls_back_on_cache(const HttpResponse& response) {
    // An answer without a commit is not the hub's: it may be a proxy's page for signing in.
    const bool is_foreign = response.status != 404 && response.header("x-repo-commit").empty();
    if (!cached_ || !(is_unreachable(response) || is_refusal(response) || is_foreign)) return false;
    notice("cannot check %s for updates (%s); using the cached copy", repository_.c_str(), cause_of(response).c_str());
    return offline_ = true;
}

// ---- Requests

// A HEAD stops at the redirect that describes the file; a GET follows it to the storage host.
HttpResponse HubSnapshot::follow_redirects(const std::string& revision, const std::string& file,
                                           HttpRequest request) const {
    request.url = endpoint_ + "/" + repository_ + "/resolve/" + url_escape(revision) + "/" + url_escape(file);
    request.patience = patience(request.receive ? "HF_HUB_DOWNLOAD_TIMEOUT" : "HF_HUB_ETAG_TIMEOUT");
    for (int hop = 0; hop <= kMaxRedirects; hop++) {
        request.bearer_token = url_origin(request.url) == url_origin(endpoint_) ? token_ : "";
        const HttpResponse response = http_request(request);
        const bool described =
            !response.header("x-repo-commit").empty() &&
            (!response.header("x-linked-etag").empty() || url_origin(response.redirect) != url_origin(request.url));
        if (response.redirect.empty() || (described && !request.receive)) return response;
        if (url_origin(request.url).rfind("https:", 0) == 0 && url_origin(response.redirect).rfind("https:", 0) != 0) {
            fail("the hub redirects %s of %s away from https", file.c_str(), repository_.c_str());
        }
        request.url = response.redirect;
    }
    fail("the hub redirects %s of %s more than %d times", file.c_str(), repository_.c_str(), kMaxRedirects);
}

HttpResponse HubSnapshot::head(const std::string& revision, const std::string& file) const {
    for (Backoff backoff;;) {
        HttpResponse response = follow_redirects(revision, file, {});
        if (cached_ || !response.is_transient() || !backoff.wait(response, file + " of " + repository_))
            return response;
    }
}

void HubSnapshot::refuse_if_gated(const HttpResponse& response) const {
    if (response.header("x-error-code") != "GatedRepo") return;
    fail("%s is gated (%s). Ask for access at %s/%s, and %s", repository_.c_str(), cause_of(response).c_str(),
         endpoint_.c_str(), repository_.c_str(),
         token_.empty() ? "set HF_TOKEN to a token of that account"
                        : "check that HF_TOKEN is of that account and may read gated repositories");
}

void HubSnapshot::fail_to_get(const std::string& file, const HttpResponse& response) const {
    refuse_if_gated(response);
    fail("cannot get %s of %s: %s", file.c_str(), repository_.c_str(), cause_of(response).c_str());
}

std::string HubSnapshot::commit_of(const HttpResponse& response, const std::string& file) const {
    if (is_hash(response.header("x-repo-commit"))) return response.header("x-repo-commit");
    fail("%s does not answer as a Hugging Face hub does: it gives no commit for %s. Check HF_ENDPOINT and any proxy",
         endpoint_.c_str(), file.c_str());
}

HubSnapshot::RemoteFile HubSnapshot::describe(const HttpResponse& response, const std::string& file) const {
    const std::string commit = commit_of(response, file);
    std::string etag = bare_etag(response.header("x-linked-etag")), size = response.header("x-linked-size");
    if (etag.empty()) etag = bare_etag(response.header("etag"));
    if (size.empty() && response.redirect.empty()) size = response.header("content-length");

    // The hub's tags are git's SHA-1 for small files and SHA-256 for large ones. A mirror's may be any text, and need
    // not differ between files.
    constexpr size_t kSha1Digits = 40, kSha256Digits = 64;
    const bool of_content = is_hash(etag) && (etag.size() == kSha1Digits || etag.size() == kSha256Digits);
    RemoteFile remote{of_content ? etag : sha256_of(commit + "/" + file + "/" + etag), "", std::nullopt};
    if (of_content && etag.size() == kSha256Digits) remote.sha256 = etag;
    // Some servers answer every HEAD with a length of 0, and a file that is empty is no slower without its size.
    if (const uint64_t bytes = std::strtoull(size.c_str(), nullptr, 10); bytes > 0) remote.size = bytes;
    return remote;
}

// ---- Fetching

// Goes on from where each attempt stopped. Only attempts that bring no new byte count towards giving up.
void HubSnapshot::receive(const std::string& file, const RemoteFile& remote, PartialDownload& partial) const {
    Progress progress(file, remote.size.value_or(0), Progress::Unit::kBytes, partial.size());
    const bool shown = !is_set({"HF_HUB_DISABLE_PROGRESS_BARS"});
    uint64_t furthest = partial.size();
    for (Backoff backoff; partial.size() != remote.size;) {
        HttpRequest get;
        get.first_byte = partial.size();
        get.receive = [&, first = true](long status, std::string_view piece) mutable {
            if (std::exchange(first, false) && status != 206) partial.restart();
            partial.append(piece);
            if (shown) progress.update(partial.size());
        };
        const HttpResponse response = follow_redirects(commit_, file, get);
        const bool succeeded = response.failure.empty() && response.status / 100 == 2;
        if (succeeded && !remote.size) return;
        if (response.failure.empty() && !succeeded && !response.is_transient()) fail_to_get(file, response);
        progress.clear();
        if (partial.size() > furthest) {
            furthest = partial.size();
            backoff = {};
        } else if (!backoff.wait(response, file + " of " + repository_)) {
            fail("the download of %s of %s stopped at byte %" PRIu64 "%s (%s). Run again to resume it", file.c_str(),
                 repository_.c_str(), partial.size(), remote.size ? format(" of %" PRIu64, *remote.size).c_str() : "",
                 cause_of(response).c_str());
        }
    }
}

// A wrong checksum gets a second try from the first byte, since the fault may lie in what an earlier run left.
void HubSnapshot::download(const std::string& file, const RemoteFile& remote, const std::string& blob) const {
    make_directories(parent_directory(blob));
    PartialDownload partial(blob, remote.size);
    notice("downloading %s of %s%s", file.c_str(), repository_.c_str(),
           remote.size ? format(" (%s)", format_bytes(*remote.size).c_str()).c_str() : "");
    for (bool first_try = true;; first_try = false) {
        receive(file, remote, partial);
        const std::string found = remote.sha256.empty() ? "" : partial.sha256();
        if (found == remote.sha256) return partial.commit();
        if (!first_try) {
            partial.discard();
            fail("%s of %s arrived damaged twice: its SHA-256 checksum is %s, and the hub says %s. Check any proxy",
                 file.c_str(), repository_.c_str(), found.c_str(), remote.sha256.c_str());
        }
        notice("%s does not match its SHA-256 checksum; downloading it again", file.c_str());
        partial.restart();
    }
}

bool HubSnapshot::fetch(const std::string& file) {
    const std::string link = join_path(folder(), file), absence = cache_ + "/.no_exist/" + commit_ + "/" + file;
    if (path_exists(link)) return true;
    if (offline_ || path_exists(absence)) return false;

    const HttpResponse response = head(commit_, file);
    if (falls_back_on_cache(response)) return false;
    if (response.status == 404) {
        if (response.header("x-repo-commit") == commit_) try_to_write(absence, "");  // a mirror's bare 404 may pass
        return false;
    }
    if (!response.failure.empty() || response.status >= 400) fail_to_get(file, response);
    if (read_only_) {
        const std::string lack = format("%s is read-only, and lacks %s", cache_.c_str(), file.c_str());
        if (!cached_) fail("%s; set HF_HUB_CACHE to a folder that you can write", lack.c_str());
        notice("%s; going on without it", lack.c_str());
        return false;
    }

    // The link is made under the lock too, or one process could remove the one that another has just made.
    const RemoteFile remote = describe(response, file);
    std::error_code problem;
    std::filesystem::create_directories(locks_, problem);
    const DownloadLock lock(join_path(locks_, remote.blob + ".lock"));
    if (path_exists(link)) return true;  // another process fetched it meanwhile

    const std::string blob = cache_ + "/blobs/" + remote.blob;
    if (!path_exists(blob) || (remote.size && InputFile(blob).size() != remote.size)) download(file, remote, blob);
    make_directories(folder());
    if (!path_exists(link)) std::filesystem::remove(link, problem);  // a link whose blob was deleted
    std::filesystem::create_symlink("../../blobs/" + remote.blob, link, problem);
    if (!path_exists(link)) std::filesystem::rename(blob, link, problem);  // a file system without links
    if (!path_exists(link)) fail("cannot write %s: %s", link.c_str(), problem.message().c_str());
    return true;
}

void HubSnapshot::remember() const {
    const std::string reference = cache_ + "/refs/" + revision_;
    if (revision_ != commit_ && first_word_of_file(reference) != commit_) try_to_write(reference, commit_);
}

std::string HubSnapshot::folder() const { return cache_ + "/snapshots/" + commit_; }

}  // namespace llmc
