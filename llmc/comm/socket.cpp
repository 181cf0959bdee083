// Control channels over TCP.
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <thread>

#include "llmc/base/error.h"
#include "llmc/comm/channel.h"

namespace llmc::comm {
namespace {

using Addresses = std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)>;

// IPv4 first, so that every node takes a name with several addresses to mean the same one.
Addresses resolve(const std::string& address, int port) {
    addrinfo hints{}, *found = nullptr;
    hints.ai_socktype = SOCK_STREAM;
    int problem = 0;
    for (const int family : {AF_INET, AF_INET6}) {
        hints.ai_family = family;
        problem = ::getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found);
        if (problem == 0) return {found, ::freeaddrinfo};
    }
    fail("cannot find rank 0's address, %s: %s", address.c_str(), ::gai_strerror(problem));
}

template <class Value>
void set_option(int descriptor, int level, int option, const Value& value) {
    ::setsockopt(descriptor, level, option, &value, sizeof value);
}

// A connection to a port on this machine that nobody listens on can, rarely, be given that same port as its own.
bool talks_to_itself(int descriptor) {
    sockaddr_storage own{}, other{};
    socklen_t size = sizeof own;
    ::getsockname(descriptor, reinterpret_cast<sockaddr*>(&own), &size);
    ::getpeername(descriptor, reinterpret_cast<sockaddr*>(&other), &size);
    return std::memcmp(&own, &other, size) == 0;
}

}  // namespace

Socket::Socket(int descriptor) : descriptor_(descriptor) { set_option(descriptor_, IPPROTO_TCP, TCP_NODELAY, 1); }

Socket::~Socket() { ::close(descriptor_); }

std::unique_ptr<Socket> Socket::connect(const std::string& address, int port, double timeout) {
    const Addresses to = resolve(address, port);
    const Deadline deadline(timeout);
    for (int pause_ms = 2;; pause_ms = std::min(2 * pause_ms, 500)) {
        auto socket = std::make_unique<Socket>(::socket(to->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
        const int descriptor = socket->descriptor_;
        set_option(descriptor, SOL_SOCKET, SO_SNDTIMEO, timeval{3, 0});  // which bounds one attempt
        const int cause = ::connect(descriptor, to->ai_addr, to->ai_addrlen) == 0 ? 0 : errno;
        set_option(descriptor, SOL_SOCKET, SO_SNDTIMEO, timeval{});
        if (cause == 0 && !talks_to_itself(descriptor)) return socket;
        if (deadline.passed()) {
            fail("cannot reach rank 0 at %s, port %d, within %g s: %s", address.c_str(), port, timeout,
                 std::strerror(cause == EINPROGRESS ? ETIMEDOUT : cause));
        }
        std::this_thread::sleep_for(std::chrono::milliseconds(pause_ms));
    }
}

bool Socket::send_bytes(const void* from, size_t bytes) const {
    for (size_t done = 0; done < bytes;) {
        const ssize_t put = ::send(descriptor_, static_cast<const char*>(from) + done, bytes - done, MSG_NOSIGNAL);
        if (put < 0 && errno != EINTR) return false;
        done += std::max<ssize_t>(put, 0);
    }
    return true;
}

bool Socket::receive_bytes(void* to, size_t bytes) const {
    for (size_t done = 0; done < bytes;) {
        const ssize_t got = ::recv(descriptor_, static_cast<char*>(to) + done, bytes - done, 0);
        if (got == 0 || (got < 0 && errno != EINTR)) return false;
        done += std::max<ssize_t>(got, 0);
    }
    return true;
}

// Takes nothing past the end of a message, since plain bytes may follow it.
bool Socket::read(std::string& bytes) {
    char piece[4096];
    const ssize_t seen = ::recv(descriptor_, piece, sizeof piece, MSG_DONTWAIT | MSG_PEEK);
    if (seen <= 0) return seen < 0 && (errno == EAGAIN || errno == EINTR);
    const size_t taken = std::min<size_t>(seen, ::strnlen(piece, seen) + 1);
    bytes.append(piece, taken);
    return receive_bytes(piece, taken);
}

SocketListener::SocketListener(const std::string& address, int port) {
    const Addresses own = resolve(address, port);
    descriptor_ = ::socket(own->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    set_option(descriptor_, SOL_SOCKET, SO_REUSEADDR, 1);  // or a job could not be started again at once
    if (::bind(descriptor_, own->ai_addr, own->ai_addrlen) == 0 && ::listen(descriptor_, SOMAXCONN) == 0) return;
    const int cause = errno;
    ::close(descriptor_);
    fail("cannot listen at %s, port %d: %s; -ps and --rendezvous-port choose others", address.c_str(), port,
         std::strerror(cause));
}

SocketListener::~SocketListener() { ::close(descriptor_); }

int SocketListener::port() const {
    sockaddr_in6 own{};  // the port lies where IPv4's does
    socklen_t size = sizeof own;
    ::getsockname(descriptor_, reinterpret_cast<sockaddr*>(&own), &size);
    return ntohs(own.sin6_port);
}

std::unique_ptr<Channel> SocketListener::accept() const {
    const int descriptor = ::accept4(descriptor_, nullptr, nullptr, SOCK_CLOEXEC);
    return descriptor < 0 ? nullptr : std::make_unique<Socket>(descriptor);
}

}  // namespace llmc::comm
