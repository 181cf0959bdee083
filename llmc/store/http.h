// Single HTTP requests through libcurl, honouring the usual proxy and certificate variables, and when to repeat one.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace llmc {

struct HttpRequest {
    std::string url;
    std::string bearer_token;  // may be empty
    uint64_t first_byte = 0;   // above 0 asks for a range; the status is then 206 if the server agreed
    long patience = 30;        // seconds to connect, and without a byte
    // Receives the body of a 2xx response, piece by piece. Without one the request is a HEAD.
    std::function<void(long status, std::string_view piece)> receive;
};

struct HttpResponse {
    std::string failure;   // why the exchange did not complete; empty if it did
    bool cut_off = false;  // that failure came after connecting, and may not recur
    long status = 0;
    std::map<std::string, std::string> headers;  // names in lower case
    std::string redirect;                        // an absolute URL, which is not followed; or empty

    std::string header(const std::string& name) const;  // empty if absent
    bool is_transient() const;                          // cut off, or the status 408, 429 or 5xx
    std::string cause() const;                          // the failure or the status, for a message
};

// Exponential backoff, with huggingface_hub's figures: five retries, after 1, 2, 4, 8 and 8 seconds.
class Backoff {
  public:
    // Says so and sleeps, for as long as the response asks if it does. False, at once, if it is time to give up.
    bool wait(const HttpResponse& response, const std::string& subject);

  private:
    int retries_ = 0;
};

// What `receive` throws is passed on.
HttpResponse http_request(const HttpRequest& request);

// "scheme://host:port", or empty if this is no http or https URL.
std::string url_origin(const std::string& url);
// For one segment of a path.
std::string url_escape(const std::string& text);

// The first of these environment variables that is set and not empty; otherwise "".
std::string first_variable(std::initializer_list<const char*> names);

}  // namespace llmc
