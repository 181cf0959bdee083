#include "llmc/store/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <cctype>
#include <chrono>
#include <cstdlib>
#include <ctime>
#include <memory>
#include <optional>
#include <thread>

#include "llmc/base/notice.h"
#include "llmc/io/progress.h"

namespace llmc {
namespace {

struct Transfer {
    CURL* curl;
    const HttpRequest& request;
    HttpResponse response;
    std::exception_ptr thrown;  // exceptions must not cross libcurl's frames
};

std::string lower_case(std::string text) {
    for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    return text;
}

size_t on_header(char* data, size_t, size_t size, void* context) {
    auto& headers = static_cast<Transfer*>(context)->response.headers;
    const std::string line(data, size);
    if (line.rfind("HTTP/", 0) == 0) headers.clear();  // the earlier ones were a proxy's
    const size_t colon = line.find(':');
    const size_t first = colon == std::string::npos ? colon : line.find_first_not_of(" \t\r\n", colon + 1);
    if (first != std::string::npos) {
        headers[lower_case(line.substr(0, colon))] = line.substr(first, line.find_last_not_of(" \t\r\n") + 1 - first);
    }
    return size;
}

size_t on_body(char* data, size_t, size_t size, void* context) {
    Transfer& exchange = *static_cast<Transfer*>(context);
    long status = 0;
    curl_easy_getinfo(exchange.curl, CURLINFO_RESPONSE_CODE, &status);
    try {
        if (status / 100 == 2 && exchange.request.receive) exchange.request.receive(status, {data, size});
    } catch (...) {
        exchange.thrown = std::current_exception();
        return 0;
    }
    return size;
}

// libcurl reads the proxy variables itself, except HTTP_PROXY, and none of the certificate ones.
void apply_environment(CURL* curl, const std::string& url) {
    const std::string bundle = first_variable({"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"});
    if (!bundle.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, bundle.c_str());
    const std::string folder = first_variable({"SSL_CERT_DIR"});
    if (!folder.empty()) curl_easy_setopt(curl, CURLOPT_CAPATH, folder.c_str());
    const std::string proxy = first_variable({"http_proxy", "HTTP_PROXY"});
    if (!proxy.empty() && url.rfind("http:", 0) == 0) curl_easy_setopt(curl, CURLOPT_PROXY, proxy.c_str());
}

// A wrong address, a certificate that is not trusted or a missing network would only fail again.
bool was_cut_off(CURL* curl, CURLcode result) {
    curl_off_t connected_after = 0;
    curl_easy_getinfo(curl, CURLINFO_CONNECT_TIME_T, &connected_after);
    const auto codes = {CURLE_OPERATION_TIMEDOUT, CURLE_PARTIAL_FILE, CURLE_GOT_NOTHING, CURLE_SEND_ERROR,
                        CURLE_RECV_ERROR,         CURLE_HTTP2,        CURLE_HTTP2_STREAM};
    return connected_after > 0 && std::count(codes.begin(), codes.end(), result) > 0;
}

// Retry-After holds seconds or a date. The hub's own limits come as RateLimit: "api";r=REMAINING;t=SECONDS.
std::optional<double> seconds_asked(const HttpResponse& response) {
    const std::string limit = response.header("ratelimit"), after = response.header("retry-after");
    int seconds = 0;
    if (response.status == 429 && std::sscanf(limit.c_str(), "%*[^;]; r = 0 ; t = %9d", &seconds) == 1) return seconds;
    if (after.empty()) return std::nullopt;
    if (after.find_first_not_of("0123456789.") == std::string::npos) return std::strtod(after.c_str(), nullptr);
    const time_t date = curl_getdate(after.c_str(), nullptr);
    return date < 0 ? std::nullopt : std::optional(std::difftime(date, std::time(nullptr)));
}

}  // namespace

bool HttpResponse::is_transient() const {
    return failure.empty() ? status == 408 || status == 429 || status >= 500 : cut_off;
}

std::string HttpResponse::cause() const { return failure.empty() ? format("HTTP status %ld", status) : failure; }

bool Backoff::wait(const HttpResponse& response, const std::string& subject) {
    constexpr int kMaxRetries = 5;
    constexpr double kMaxSeconds = 600;  // twice the window of the hub's rate limits
    if (retries_ == kMaxRetries) return false;
    const double seconds = std::max(1.0, seconds_asked(response).value_or(std::min(1 << retries_, 8)));
    if (seconds > kMaxSeconds) {
        notice("%s: the server asks for a wait of %s, which is too long to sit through", subject.c_str(),
               format_duration(std::min(seconds, 1e9)).c_str());
        return false;
    }
    notice("%s: %s; trying again in %.0f s (retry %d of %d)", subject.c_str(), response.cause().c_str(), seconds,
           ++retries_, kMaxRetries);
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
    return true;
}

std::string HttpResponse::header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
}

HttpResponse http_request(const HttpRequest& request) {
    if (url_origin(request.url).empty()) fail("%s is not an http or https address", request.url.c_str());
    static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
    const std::unique_ptr<CURL, void (*)(CURL*)> handle(curl_easy_init(), curl_easy_cleanup);
    if (started != CURLE_OK || !handle) fail("libcurl failed to start");
    CURL* curl = handle.get();

    Transfer exchange{curl, request, {}, nullptr};
    char detail[CURL_ERROR_SIZE] = "";
    curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "llmx");
    curl_easy_setopt(curl, CURLOPT_NOBODY, request.receive ? 0L : 1L);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, request.patience);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, request.patience);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, &exchange);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &exchange);
    if (request.first_byte > 0) {
        curl_easy_setopt(curl, CURLOPT_RANGE, (std::to_string(request.first_byte) + "-").c_str());
    }
    if (!request.bearer_token.empty()) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, request.bearer_token.c_str());
    }
    apply_environment(curl, request.url);

    const CURLcode result = curl_easy_perform(curl);
    if (exchange.thrown) std::rethrow_exception(exchange.thrown);
    HttpResponse& response = exchange.response;
    if (result != CURLE_OK) response.failure = detail[0] != '\0' ? detail : curl_easy_strerror(result);
    response.cut_off = was_cut_off(curl, result);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &response.status);
    char* redirect = nullptr;
    curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &redirect);
    if (redirect != nullptr) response.redirect = redirect;
    return response;
}

std::string url_origin(const std::string& url) {
    const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
    if (!parsed || curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return "";
    const auto part = [&](CURLUPart which) {
        char* text = nullptr;
        curl_url_get(parsed.get(), which, &text, CURLU_DEFAULT_PORT);
        const std::string value = text != nullptr ? text : "";
        curl_free(text);
        return lower_case(value);
    };
    const std::string scheme = part(CURLUPART_SCHEME);
    if (scheme != "http" && scheme != "https") return "";
    return scheme + "://" + part(CURLUPART_HOST) + ":" + part(CURLUPART_PORT);
}

std::string url_escape(const std::string& text) {
    std::string escaped;
    for (const unsigned char c : text) {
        const bool plain = std::isalnum(c) || c == '-' || c == '.' || c == '_';
        escaped += plain ? std::string(1, static_cast<char>(c)) : format("%%%02X", c);
    }
    return escaped;
}

std::string first_variable(std::initializer_list<const char*> names) {
    for (const char* name : names) {
        const char* value = std::getenv(name);
        if (value != nullptr && *value != '\0') return value;
    }
    return "";
}

}  // namespace llmc
