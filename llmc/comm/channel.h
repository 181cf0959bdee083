// The control channels, which carry short messages between rank 0 and one other rank: first their handshake, and then
// the watchdog's news of a failure. They are apart from the transport that carries the collectives, because a failure
// must get through while a collective hangs. Receiving never blocks.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace llmc::comm {

// A message is its kind, and then text without a null.
enum Kind : char {
    kChallenge = 'c',    // from rank 0: a nonce, which only a live peer can repeat
    kHello = 'h',        // that nonce, the peer's rank, its token and its settings
    kWelcome = 'w',      // the transport's id
    kFailed = 'f',       // why the job, or this peer's part in it, is over
    kTimedOut = 't',     // to rank 0: this peer has waited too long in a collective
    kRollCall = 'r',     // from rank 0, after any timeout: who else is waiting?
    kAlsoWaiting = 'a',  // the answer of a rank that is, and so is not to blame
    kGoodbye = 'g',      // a clean exit, so that the channel's closing is not taken for a crash
};

struct Message {
    Kind kind;
    std::string text;
};

class Channel {
  public:
    virtual ~Channel() = default;

    // A failure shows at the other end, as silence.
    void send(Kind kind, const std::string& text = "") {
        write((static_cast<char>(kind) + text.substr(0, kMaxBytes / 2)) + '\0');
    }

    std::optional<Message> receive() {
        if (!ended_ && unread_.find('\0') == std::string::npos) ended_ = !read(unread_) || unread_.size() > kMaxBytes;
        const size_t end = unread_.find('\0');
        if (end == std::string::npos) return std::nullopt;
        const Message message{static_cast<Kind>(unread_[0]), end == 0 ? "" : unread_.substr(1, end - 1)};
        unread_.erase(0, end + 1);
        return message;
    }

    // The other end is gone, and all that it sent has been received.
    bool closed() const { return ended_ && unread_.find('\0') == std::string::npos; }

  protected:
    static constexpr size_t kMaxBytes = 1 << 16;

    virtual void write(const std::string& bytes) = 0;
    // Appends what has arrived, up to about kMaxBytes. False if nothing more will.
    virtual bool read(std::string& bytes) = 0;

  private:
    std::string unread_;
    bool ended_ = false;
};

// By the rank at the other end. Rank 0 has one to each of the others, and they have only the one to it.
using Channels = std::vector<std::unique_ptr<Channel>>;

class Deadline {
  public:
    explicit Deadline(double seconds) : seconds_(seconds) {}
    bool passed() const {
        return std::chrono::duration<double>(std::chrono::steady_clock::now() - began_).count() > seconds_;
    }

  private:
    double seconds_;
    std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
};

// ---- Over TCP. The host transport sends its plain bytes over these too.

class Socket final : public Channel {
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
    std::unique_ptr<Channel> accept() const;  // a Socket, or null if nobody is there

  private:
    int descriptor_;
};

// ---- Through a shared folder: a file for each direction, which the peer makes under a name never used before

std::unique_ptr<Channel> connect_through_folder(const std::string& folder, int rank);
// Rank 0's end of a channel that nobody has written to yet; null if there is none. It may be a dead job's.
std::unique_ptr<Channel> accept_from_folder(const std::string& folder);

}  // namespace llmc::comm
