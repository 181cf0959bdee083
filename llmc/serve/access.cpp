#include "llmc/serve/access.h"

#include <strings.h>

#include <algorithm>
#include <cctype>

#include "llmc/io/utf8.h"
#include "llmc/serve/api_request.h"

namespace llmc {
namespace {

// In a time that does not tell how much of a guess was right.
bool is_same_secret(const std::string& guess, const std::string& secret) {
    size_t difference = guess.size() ^ secret.size();
    for (size_t i = 0; i < guess.size(); i++)
        difference |= static_cast<unsigned char>(guess[i] ^ secret[i % secret.size()]);
    return difference == 0;
}

bool is_from_one_of(const std::vector<std::string>& origins, const HttpExchange& exchange) {
    return std::find(origins.begin(), origins.end(), exchange.header("Origin")) != origins.end();
}

}  // namespace

// Browsers send it in lower case, with no path, and without the scheme's usual port.
void Access::allow_origin(const std::string& flag, std::string origin) {
    for (char& c : origin) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    if (ends_with(origin, "/")) origin.pop_back();
    const size_t scheme = origin.find("://");
    if (scheme == 0 || scheme == std::string::npos || scheme + 3 == origin.size() ||
        origin.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-._:[]", scheme + 3) != std::string::npos) {
        fail("%s %s: expected one origin in ASCII, such as https://example.org or http://localhost:3000", flag.c_str(),
             quote(origin).c_str());
    }
    const std::string usual_port = starts_with(origin, "https:") ? ":443" : ":80";
    origins.push_back(origin.substr(0, origin.size() - (ends_with(origin, usual_port) ? usual_port.size() : 0)));
}

bool Access::add_cors_headers(HttpExchange& exchange) const {
    if (!origins.empty()) exchange.add_header("Vary", "Origin");
    if (!is_from_one_of(origins, exchange)) return false;
    exchange.add_header("Access-Control-Allow-Origin", exchange.header("Origin").c_str());
    exchange.add_header("Access-Control-Expose-Headers", "Retry-After");
    if (exchange.method != "OPTIONS") return false;
    exchange.add_header("Access-Control-Allow-Methods", "GET, POST");
    // OpenAI's client sends a dozen of its own.
    exchange.add_header("Access-Control-Allow-Headers", exchange.header("Access-Control-Request-Headers").c_str());
    exchange.add_header("Access-Control-Max-Age", "600");
    return true;
}

// Any web page that the user visits can make their browser send to loopback, directly or under a name of its own.
void Access::check_sender(const HttpExchange& exchange) const {
    if (!api_key.empty()) return;
    for (const std::string name : {"Host", "Origin"}) {
        const std::string value = exchange.header(name.c_str());
        const size_t scheme = value.find("://");
        if (value.empty() || names_loopback(scheme == std::string::npos ? value : value.substr(scheme + 3))) continue;
        if (name == "Origin" && is_from_one_of(origins, exchange)) continue;
        throw ApiError(403, format("%s is %s; without an API key, this server answers only to localhost", name.c_str(),
                                   quote(value).c_str()));
    }
}

void Access::check_key(HttpExchange& exchange) const {
    if (api_key.empty()) return;
    const std::string given = exchange.header("Authorization"), scheme = "Bearer ";
    const bool is_bearer = ::strncasecmp(given.c_str(), scheme.c_str(), scheme.size()) == 0;
    if (is_bearer && is_same_secret(given.substr(scheme.size()), api_key)) return;
    exchange.add_header("WWW-Authenticate", "Bearer");
    throw ApiError(401, is_bearer ? "the API key is wrong" : "this server needs the header Authorization: Bearer KEY",
                   "", "invalid_api_key");
}

}  // namespace llmc
