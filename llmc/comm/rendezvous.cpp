#include "llmc/comm/rendezvous.h"

#include <algorithm>
#include <cinttypes>
#include <deque>
#include <random>
#include <sstream>
#include <thread>

#include "llmc/base/error.h"

namespace llmc::comm {
namespace {

constexpr size_t kMaxStrangers = 512;  // well within the usual limit of 1,024 open files

// The wait between polls. It starts short, and grows so as to be gentle on a shared file system.
class Pause {
  public:
    void take() { std::this_thread::sleep_for(std::chrono::milliseconds(std::min(1 + taken_++ / 4, 100))); }

  private:
    int taken_ = 0;
};

// FNV-1a. It only shortens a value, and hides nothing from someone who tries.
std::string digest(const std::string& value) {
    uint64_t hash = 0xcbf29ce484222325;
    for (const char byte : value) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
    return format("%016" PRIx64, hash);
}

// Words without blanks: the token, the rank count, and then each setting.
Settings credentials(const Launch& launch, const Settings& settings) {
    Settings words = {{"-pn", std::to_string(launch.place.count)}, {"token", "x"}};
    for (const char byte : launch.token) words["token"] += format("%02x", static_cast<unsigned char>(byte));
    for (const auto& [name, value] : settings) words[name] = digest(value);
    return words;
}

struct Hello {
    std::string challenge;
    int rank = -1;
    Settings credentials;

    explicit Hello(const std::string& text) {
        std::istringstream words(text);
        words >> challenge >> rank;
        for (std::string name, value; words >> name >> value;) credentials[name] = value;
    }
};

// Why that peer may not join; empty if it may. One without the token learns nothing else.
std::string objection(Hello hello, const std::string& challenge, const Settings& own, const Channels& joined) {
    if (hello.challenge != challenge) return "it did not answer rank 0's greeting";
    if (hello.credentials["token"] != own.at("token")) return "its LLMX_JOB_TOKEN is not rank 0's";
    for (const auto& [name, value] : own) {
        if (hello.credentials[name] != value) return "its " + name + " is not rank 0's";
    }
    if (hello.rank < 1 || hello.rank >= static_cast<int>(joined.size())) return "its rank is out of range";
    return joined[hello.rank] ? format("rank %d has joined already", hello.rank) : "";
}

std::vector<int> absent_ranks(const Channels& joined) {
    std::vector<int> absent;
    for (size_t rank = 1; rank < joined.size(); rank++) {
        if (!joined[rank]) absent.push_back(static_cast<int>(rank));
    }
    return absent;
}

[[noreturn]] void give_up(const Channels& joined, const std::string& cause) {
    for (const auto& channel : joined) {
        if (channel) channel->send(kFailed, cause);
    }
    throw Error(cause);
}

}  // namespace

Channels accept_handshakes(const std::function<std::unique_ptr<Channel>()>& accept, const Launch& launch,
                           const Settings& settings, const std::string& id) {
    const Settings own = credentials(launch, settings);
    const std::string challenge = make_nonce();
    const Deadline deadline(launch.timeout);
    Channels joined(launch.place.count);
    std::deque<std::unique_ptr<Channel>> strangers;
    std::string turned_away;
    std::optional<Deadline> patience(10);
    for (Pause pause; !absent_ranks(joined).empty(); pause.take()) {
        if (deadline.passed()) {
            give_up(joined, format("%s did not join within %g s%s", name_ranks(absent_ranks(joined)).c_str(),
                                   launch.timeout, turned_away.c_str()));
        }
        if (patience && patience->passed()) {
            std::fprintf(stderr, "waiting for %s to join%s\n", name_ranks(absent_ranks(joined)).c_str(),
                         turned_away.c_str());
            patience.reset();
        }
        for (size_t taken = 0; taken < kMaxStrangers / 4; taken++) {
            std::unique_ptr<Channel> channel = accept();
            if (!channel) break;
            channel->send(kChallenge, challenge);
            strangers.push_back(std::move(channel));
            if (strangers.size() > kMaxStrangers) strangers.pop_front();
        }
        for (std::unique_ptr<Channel>& channel : strangers) {
            const std::optional<Message> message = channel->receive();
            if (!message && !channel->closed()) continue;
            const Hello hello(message && message->kind == kHello ? message->text : "");
            const std::string reason = objection(hello, challenge, own, joined);
            if (reason.empty()) {
                joined[hello.rank] = std::move(channel);
            } else if (message) {
                channel->send(kFailed, "rank 0 turned this process away: " + reason);
                turned_away = "; a process was turned away because " + reason;
            }
            channel = nullptr;
        }
        strangers.erase(std::remove(strangers.begin(), strangers.end(), nullptr), strangers.end());
        for (size_t rank = 1; rank < joined.size(); rank++) {
            if (joined[rank] && (joined[rank]->receive() || joined[rank]->closed())) {
                give_up(joined, format("rank %zu ended before all had joined", rank));
            }
        }
    }
    for (size_t rank = 1; rank < joined.size(); rank++) joined[rank]->send(kWelcome, id);
    return joined;
}

std::string shake_hands(Channel& channel, const Launch& launch, const Settings& settings) {
    Deadline deadline(launch.timeout);
    for (Pause pause; !deadline.passed(); pause.take()) {
        const std::optional<Message> message = channel.receive();
        if (!message && channel.closed()) fail("rank 0 ended before all had joined");
        if (!message) continue;
        if (message->kind == kWelcome) return message->text;
        if (message->kind == kFailed) throw Error(message->text);
        if (message->kind != kChallenge) fail("what answered at %s is not llmx", launch.address.c_str());
        std::string hello = format("%s %d", message->text.c_str(), launch.place.rank);
        for (const auto& [name, value] : credentials(launch, settings)) hello += " " + name + " " + value;
        channel.send(kHello, hello);
        deadline = Deadline(launch.timeout + 2);  // rank 0 gives up first, and knows who is missing
    }
    fail("rank 0 did not answer within %g s", launch.timeout);
}

std::string make_nonce() {
    std::random_device source;
    return format("%08x%08x%08x%08x", source(), source(), source(), source());
}

std::string name_ranks(const std::vector<int>& ranks) {
    constexpr size_t kMaxNamed = 8;
    std::string names = ranks.size() == 1 ? "rank " : "ranks ";
    for (size_t i = 0; i < ranks.size(); i++) {
        if (i == kMaxNamed) return names + format(" and %zu more", ranks.size() - i);
        names += (i == 0 ? "" : i + 1 == ranks.size() ? " and " : ", ") + std::to_string(ranks[i]);
    }
    return names;
}

}  // namespace llmc::comm
