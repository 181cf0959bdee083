#include "llmc/serve/http_server.h"

#include <arpa/inet.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <deque>
#include <utility>

#include "llmc/base/error.h"
#include "llmc/io/progress.h"

namespace llmc {
namespace {

constexpr int kSilentSeconds = 60, kMaxHeaderBytes = 16 << 10;
// A flood of traffic holds generation up for no longer than this.
constexpr timeval kLongestPoll{0, 20'000};
// Parsing a long prompt takes about 0.1 ms for 1,000 ids. So that a crowd of them leaves no GPU idle, a poll handles
// requests for this long, or for half as long as the caller was away, and keeps the rest for the next.
constexpr double kHandlingSeconds = 0.002;

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

std::string method_of(const evhttp_request* request) {
    switch (evhttp_request_get_command(request)) {
        case EVHTTP_REQ_GET: return "GET";
        case EVHTTP_REQ_HEAD: return "HEAD";
        case EVHTTP_REQ_POST: return "POST";
        case EVHTTP_REQ_OPTIONS: return "OPTIONS";
        default: return "OTHER";
    }
}

std::string path_of(const evhttp_request* request) {
    const char* encoded = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    size_t size = 0;
    const Owned<void> decoded(evhttp_uridecode(encoded ? encoded : "", 0, &size), std::free);
    return decoded ? std::string(static_cast<const char*>(decoded.get()), size) : "";
}

Owned<evbuffer> buffer_of(const std::string& bytes) {
    Owned<evbuffer> buffer(evbuffer_new(), evbuffer_free);
    if (!buffer || evbuffer_add(buffer.get(), bytes.data(), bytes.size()) != 0) throw std::bad_alloc();
    return buffer;
}

// Prefers IPv4, which is what clients try for "localhost" most reliably.
int bound_socket(const std::string& host, int port) {
    addrinfo wanted{}, *found = nullptr;
    wanted.ai_socktype = SOCK_STREAM;
    if (const int problem = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &wanted, &found)) {
        fail("--host %s: %s", host.c_str(), ::gai_strerror(problem));
    }
    const Owned<addrinfo> owner(found, ::freeaddrinfo);
    const addrinfo* address = found;
    while (address && address->ai_family != AF_INET) address = address->ai_next;
    if (!address) address = found;

    const int descriptor = ::socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), on = 1;
    ::setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    ::setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);  // connections inherit it
    if (descriptor >= 0 && ::bind(descriptor, address->ai_addr, address->ai_addrlen) == 0) return descriptor;
    const int problem = errno;
    ::close(descriptor);
    fail("cannot listen on %s port %d: %s; choose another --%s", host.c_str(), port, std::strerror(problem),
         problem == EADDRINUSE || problem == EACCES ? "port" : "host");
}

// As it is written in a URL.
std::string address_of(int descriptor) {
    sockaddr_storage address{};
    socklen_t size = sizeof address;
    char host[NI_MAXHOST] = "", port[NI_MAXSERV] = "";
    ::getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &size);
    ::getnameinfo(reinterpret_cast<sockaddr*>(&address), size, host, sizeof host, port, sizeof port,
                  NI_NUMERICHOST | NI_NUMERICSERV);
    return format(address.ss_family == AF_INET6 ? "[%s]:%s" : "%s:%s", host, port);
}

// Out of descriptors, accept fails at once each time. The pause keeps that from taking a core.
void pause_after_failed_accept(evconnlistener*, void*) { ::usleep(1000); }

// An exception must neither cross libevent's frames nor end the server.
template <class Work>
void or_drop_request(Work work) {
    try {
        work();
    } catch (const std::exception& error) {
        std::fprintf(stderr, "dropped a request: %s\n", error.what());  // a notice would need memory
    }
}

}  // namespace

bool names_loopback(const std::string& host) {
    const std::string name = host.substr(0, host.find(':', host[0] == '[' ? host.find(']') : 0));
    in_addr address{};
    if (::inet_pton(AF_INET, name.c_str(), &address) == 1) return ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET;
    return name == "[::1]" || ::strcasecmp(name.c_str(), "localhost") == 0;
}

std::string http_library() { return format("libevent %s", event_get_version()); }

// ---- HttpExchange. Once its connection has failed, libevent keeps a request, without the connection, until it is
// answered.

HttpExchange::HttpExchange(evhttp_request* request)
    : method(method_of(request)), path(path_of(request)), request_(request) {
    // Or the timeout for silent clients would run while they wait for us.
    bufferevent_disable(connection(), EV_READ);
}

HttpExchange::~HttpExchange() {
    if (!request_) return;
    ::shutdown(socket(), SHUT_RDWR);
    streaming_ ? evhttp_send_reply_end(request_) : evhttp_send_reply(request_, HTTP_SERVUNAVAIL, nullptr, nullptr);
}

bufferevent* HttpExchange::connection() const {
    evhttp_connection* http = evhttp_request_get_connection(request_);
    return http ? evhttp_connection_get_bufferevent(http) : nullptr;
}

int HttpExchange::socket() const { return connection() ? bufferevent_getfd(connection()) : -1; }

std::string HttpExchange::header(const char* name) const {
    const char* value = evhttp_find_header(evhttp_request_get_input_headers(request_), name);
    return value ? value : "";
}

std::string HttpExchange::take_body() {
    evbuffer* buffer = evhttp_request_get_input_buffer(request_);
    std::string bytes(evbuffer_get_length(buffer), '\0');
    evbuffer_remove(buffer, bytes.data(), bytes.size());
    return bytes;
}

std::vector<bool> HttpExchange::clients_have_gone(const std::vector<const HttpExchange*>& exchanges) {
    std::vector<pollfd> sockets;
    sockets.reserve(exchanges.size());
    for (const HttpExchange* exchange : exchanges) sockets.push_back({exchange->socket(), POLLRDHUP, 0});
    ::poll(sockets.data(), sockets.size(), 0);
    std::vector<bool> gone(sockets.size());
    for (size_t i = 0; i < sockets.size(); i++) gone[i] = sockets[i].fd < 0 || sockets[i].revents != 0;
    return gone;
}

void HttpExchange::add_header(const char* name, const char* value) {
    evhttp_add_header(evhttp_request_get_output_headers(request_), name, value);
}

void HttpExchange::respond(int status, const std::string& json) { respond_as("application/json", status, json + "\n"); }

void HttpExchange::respond_as(const char* content_type, int status, const std::string& bytes) {
    add_header("Content-Type", content_type);
    const Owned<evbuffer> body = buffer_of(method == "HEAD" ? "" : bytes);
    const char* reason = status == 429 ? "Too Many Requests" : nullptr;  // libevent knows the others
    evhttp_send_reply(std::exchange(request_, nullptr), status, reason, body.get());
}

void HttpExchange::send_chunk(const char* content_type, const std::string& bytes) {
    if (socket() < 0) return;
    const Owned<evbuffer> chunk = buffer_of(bytes);
    if (!streaming_) {
        // HTTP/1.0 has no chunks, so closing the connection is what ends its body. HTTP/1.1 keeps alive unasked.
        if (::strcasecmp(header("Connection").c_str(), "keep-alive") == 0) {
            evhttp_remove_header(evhttp_request_get_input_headers(request_), "Connection");
        }
        add_header("Content-Type", content_type);
        add_header("Cache-Control", "no-cache");
        evhttp_send_reply_start(request_, HTTP_OK, nullptr);
        streaming_ = true;
    }
    evhttp_send_reply_chunk(request_, chunk.get());
}

void HttpExchange::send_part(const std::string& json) { send_chunk("application/json", json); }

void HttpExchange::send_event(const std::string& data) {
    send_chunk("text/event-stream; charset=utf-8", "data: " + data + "\n\n");
}

void HttpExchange::end() { evhttp_send_reply_end(std::exchange(request_, nullptr)); }

size_t HttpExchange::unsent_bytes() const {
    return connection() ? evbuffer_get_length(bufferevent_get_output(connection())) : 0;
}

// ---- HttpServer

struct HttpServer::State {
    int unstarted_socket = -1;
    std::string address;
    Handler handler;
    bool stopping = false;
    Owned<event_base> base{event_base_new(), event_base_free};
    Owned<evhttp> http{nullptr, evhttp_free};
    Owned<event> interrupt{nullptr, event_free}, terminate{nullptr, event_free}, deadline{nullptr, event_free};
    std::deque<std::unique_ptr<HttpExchange>> arrived;  // and not handled yet
    Stopwatch away;                                     // since the last poll

    void read_and_write() const {
        event_add(deadline.get(), &kLongestPoll);
        event_base_loop(base.get(), EVLOOP_NONBLOCK);
        event_del(deadline.get());
    }

    ~State() { ::close(unstarted_socket); }
};

HttpServer::HttpServer(const std::string& host, int port) : state_(std::make_unique<State>()) {
    if (!state_->base) fail("libevent cannot start: %s", std::strerror(errno));
    state_->unstarted_socket = bound_socket(host, port);
    state_->address = address_of(state_->unstarted_socket);
}

HttpServer::~HttpServer() = default;
bool HttpServer::on_loopback() const { return names_loopback(state_->address); }
std::string HttpServer::url() const { return "http://" + state_->address; }

void HttpServer::start(Handler handler, size_t most_body_bytes) {
    State& s = *state_;
    s.handler = std::move(handler);
    s.http.reset(evhttp_new(s.base.get()));
    evhttp* http = s.http.get();
    evhttp_bound_socket* listener = http && ::listen(s.unstarted_socket, SOMAXCONN) == 0
                                        ? evhttp_accept_socket_with_handle(http, s.unstarted_socket)
                                        : nullptr;
    if (!listener) fail("cannot listen on %s: %s", s.address.c_str(), std::strerror(errno));
    s.unstarted_socket = -1;
    evconnlistener_set_error_cb(evhttp_bound_socket_get_listener(listener), pause_after_failed_accept);
    evhttp_set_timeout(http, kSilentSeconds);
    evhttp_set_max_headers_size(http, kMaxHeaderBytes);
    evhttp_set_max_body_size(http, static_cast<ev_ssize_t>(most_body_bytes));
    evhttp_set_flags(http, EVHTTP_SERVER_LINGERING_CLOSE);  // so that a client which is still sending sees the 413
    evhttp_set_allowed_methods(http, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD | EVHTTP_REQ_POST | EVHTTP_REQ_PUT |
                                         EVHTTP_REQ_DELETE | EVHTTP_REQ_OPTIONS | EVHTTP_REQ_PATCH);
    const auto handle = [](evhttp_request* request, void* state) {
        or_drop_request(
            [&] { static_cast<State*>(state)->arrived.push_back(std::make_unique<HttpExchange>(request)); });
    };
    evhttp_set_gencb(http, handle, &s);

    std::signal(SIGPIPE, SIG_IGN);
    const auto stop = [](evutil_socket_t, short, void* state) { static_cast<State*>(state)->stopping = true; };
    const auto leave = [](evutil_socket_t, short, void* base) { event_base_loopbreak(static_cast<event_base*>(base)); };
    s.interrupt.reset(evsignal_new(s.base.get(), SIGINT, stop, &s));
    s.terminate.reset(evsignal_new(s.base.get(), SIGTERM, stop, &s));
    s.deadline.reset(evtimer_new(s.base.get(), leave, s.base.get()));
    if (!s.interrupt || !s.terminate || !s.deadline) throw std::bad_alloc();
    event_add(s.interrupt.get(), nullptr);
    event_add(s.terminate.get(), nullptr);
}

bool HttpServer::poll(bool wait) {
    State& s = *state_;
    const double allowed = std::max(kHandlingSeconds, s.away.seconds() / 2);
    if (wait && s.arrived.empty()) event_base_loop(s.base.get(), EVLOOP_ONCE);
    s.read_and_write();
    const bool any_arrived = !s.arrived.empty();
    for (const Stopwatch handling; !s.arrived.empty() && (s.stopping || handling.seconds() < allowed);) {
        or_drop_request([&] { s.handler(std::move(s.arrived.front())); });
        s.arrived.pop_front();
    }
    if (any_arrived) s.read_and_write();  // the answers that are ready at once
    s.away = {};
    return !s.stopping;
}

}  // namespace llmc
