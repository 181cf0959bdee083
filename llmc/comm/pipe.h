// Short messages between rank 0 and one other rank: their greeting, and later the news of a failure. Nothing waits.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace llmc::comm {

// A message is its kind, and then text without a null.
enum Kind : char {
    kChallenge = 'c',  // from rank 0: a fresh word, which only a live peer can repeat
    kHello = 'h',      // that word, the peer's rank, its token and its settings
    kWelcome = 'w',    // the transport's id
    kFailed = 'f',     // why the job, or this peer's part in it, is over
    kTimedOut = 't',   // to rank 0, which then calls the roll
    kRollCall = 'r',
    kAlsoWaiting = 'a',
    kGoodbye = 'g',
};

struct Message {
    Kind kind;
    std::string text;
};

class Pipe {
  public:
    virtual ~Pipe() = default;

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
using Pipes = std::vector<std::unique_ptr<Pipe>>;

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

}  // namespace llmc::comm
