// HTTP on the calling thread, by libevent. Requests arrive only during `poll`, and may be answered at any later time.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

struct bufferevent;
struct evhttp_request;

namespace llmc {

// One request and its answer. If it goes before the answer has ended, the connection is cut, so that the client cannot
// take a part for the whole.
class HttpExchange {
  public:
    explicit HttpExchange(evhttp_request* request);
    ~HttpExchange();
    HttpExchange(const HttpExchange&) = delete;
    HttpExchange& operator=(const HttpExchange&) = delete;

    const std::string method, path;  // the path is decoded
    std::string header(const char* name) const;
    std::string take_body();
    // For each of them, in one system call.
    static std::vector<bool> clients_have_gone(const std::vector<const HttpExchange*>& exchanges);

    // The answer is one `respond`, or parts or events and then `end`. Nothing else may be called afterwards.
    void add_header(const char* name, const char* value);
    void respond(int status, const std::string& json);
    void respond_as(const char* content_type, int status, const std::string& bytes);
    void send_part(const std::string& json);   // of one JSON value, with the status 200
    void send_event(const std::string& data);  // server-sent; one line
    void end();
    bool streaming() const { return streaming_; }  // whether a part or an event has been sent
    size_t unsent_bytes() const;                   // of those, which the client has not made room for yet

  private:
    bufferevent* connection() const;  // null once it has failed
    int socket() const;
    void send_chunk(const char* content_type, const std::string& bytes);

    evhttp_request* request_;
    bool streaming_ = false;
};

class HttpServer {
  public:
    using Handler = std::function<void(std::unique_ptr<HttpExchange>)>;  // if it throws, the connection is cut

    // Takes the port, 0 for any, but lets no client in before `start`.
    HttpServer(const std::string& host, int port);
    ~HttpServer();

    bool on_loopback() const;
    std::string url() const;
    // A body over `most_body_bytes` is answered with 413 before it is held whole.
    void start(Handler handler, size_t most_body_bytes);
    // Reads and writes what is ready, after waiting for something if asked to. False after SIGINT or SIGTERM.
    bool poll(bool wait);

  private:
    struct State;
    std::unique_ptr<State> state_;
};

// Whether a Host header or the like names this machine itself: localhost, 127.x.x.x or [::1], with any port.
bool names_loopback(const std::string& host);
// "libevent 2.1.12-stable"
std::string http_library();

}  // namespace llmc
