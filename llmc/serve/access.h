// Who may use the server: whoever has the key, or else this machine's programs; and which web pages may read its
// answers.
#pragma once

#include <string>
#include <vector>

#include "llmc/serve/http_server.h"

namespace llmc {

struct Access {
    std::string api_key;               // empty: this machine's own programs alone
    std::vector<std::string> origins;  // of other sites' pages, as browsers spell them

    // Refuses what is not an origin, naming the flag.
    void allow_origin(const std::string& flag, std::string origin);

    // Adds the CORS headers that the request's origin gets. True if it is a preflight, which needs nothing more.
    bool add_cors_headers(HttpExchange& exchange) const;
    // Each throws an ApiError. The first is all that guards the chat page, which holds nothing and asks for the key.
    void check_sender(const HttpExchange& exchange) const;
    void check_key(HttpExchange& exchange) const;
};

}  // namespace llmc
