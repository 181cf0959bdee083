// TCP connections, as pipes and for plain bytes.
#pragma once

#include "llmc/comm/pipe.h"

namespace llmc::comm {

class Socket final : public Pipe {
  public:
    explicit Socket(int descriptor);
    ~Socket() override;
    Socket(const Socket&) = delete;
    Socket& operator=(const Socket&) = delete;

    // Tries again until something listens there; an Error after `timeout` seconds.
    static std::unique_ptr<Socket> connect(const std::string& address, int port, double timeout);

    // These wait, and are false if the connection is lost. No message may be under way.
    bool send_bytes(const void* from, size_t bytes) const;
    bool receive_bytes(void* to, size_t bytes) const;

  private:
    void write(const std::string& bytes) override { send_bytes(bytes.data(), bytes.size()); }
    bool read(std::string& bytes) override;

    int descriptor_;
};

class SocketListener {
  public:
    // Binds that address alone. Port 0 takes a free one.
    SocketListener(const std::string& address, int port);
    ~SocketListener();
    SocketListener(const SocketListener&) = delete;
    SocketListener& operator=(const SocketListener&) = delete;

    int port() const;
    std::unique_ptr<Pipe> accept() const;  // a Socket, or null if nobody is there

  private:
    int descriptor_;
};

}  // namespace llmc::comm
