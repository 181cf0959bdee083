// The transport where device memory is host memory: MPI, or without it plain TCP. Over TCP the ranks form a star, not a
// ring: rank 0 receives every buffer, adds them in the order of the ranks, and sends the sums back. Its traffic grows
// with the number of ranks, which suits the few processes of one machine.
#include <algorithm>
#include <sstream>

#include "llmc/comm/channel.h"
#include "llmc/comm/rendezvous.h"
#include "llmc/comm/transport.h"

namespace llmc::comm {
namespace {

class TcpTransport final : public Transport {
  public:
    explicit TcpTransport(Launch launch) : launch_(std::move(launch)) {
        if (launch_.address.empty()) launch_.address = "127.0.0.1";
    }
    std::string name() const override { return "TCP"; }

    // Where rank 0 listens, and a token that is this transport's alone.
    std::string make_id() override {
        listener_.emplace(launch_.address, 0);
        return format("%s %d %s", launch_.address.c_str(), listener_->port(), make_nonce().c_str());
    }

    void connect(const std::string& id) override {
        std::istringstream(id) >> launch_.address >> launch_.port >> launch_.token;
        if (leads()) {
            sockets_ = accept_handshakes([&] { return listener_->accept(); }, launch_, {}, "");
            return listener_.reset();
        }
        sockets_.push_back(Socket::connect(launch_.address, launch_.port, launch_.timeout));
        shake_hands(*sockets_[0], launch_, {});
    }

    void begin_reduce(const std::vector<Buffer>& buffers) override {
        for (const Buffer& buffer : buffers) {
            if (!leads()) {
                send(0, buffer);
                receive(0, shard_of(buffer, place().rank));
                continue;
            }
            for (int rank = 1; rank < place().count; rank++) add_from(rank, buffer);
            for (int rank = 1; rank < place().count; rank++) send(rank, shard_of(buffer, rank));
        }
    }

    void all_gather(const std::vector<Buffer>& buffers) override {
        for (const Buffer& buffer : buffers) {
            if (!leads()) {
                send(0, shard_of(buffer, place().rank));
                if (buffer.owner != place().rank) receive(0, buffer);
                continue;
            }
            for (int rank = 1; rank < place().count; rank++) receive(rank, shard_of(buffer, rank));
            for (int rank = 1; rank < place().count; rank++) {
                if (buffer.owner != rank) send(rank, buffer);
            }
        }
    }

  private:
    const Socket& socket(int rank) const { return static_cast<const Socket&>(*sockets_[rank]); }
    static void check(bool connected, int rank) {
        if (!connected) throw TransportError(format("the connection to rank %d is lost", rank));
    }
    void send(int rank, const Buffer& buffer) const {
        check(socket(rank).send_bytes(buffer.memory, buffer.bytes), rank);
    }
    void receive(int rank, const Buffer& buffer) const {
        check(socket(rank).receive_bytes(buffer.memory, buffer.bytes), rank);
    }

    void add_from(int rank, const Buffer& buffer) {
        const auto width = static_cast<int64_t>(size_of(buffer.dtype));
        for (int64_t done = 0; done < buffer.bytes; done += kPieceBytes) {
            const int64_t bytes = std::min(kPieceBytes, buffer.bytes - done);
            receive(rank, {piece_.data(), bytes, rank});
            add_values(static_cast<char*>(buffer.memory) + done, piece_.data(), bytes / width, buffer.dtype);
        }
    }

    static constexpr int64_t kPieceBytes = 1 << 18;
    Launch launch_;
    std::optional<SocketListener> listener_;
    Channels sockets_;
    std::vector<char> piece_ = std::vector<char>(kPieceBytes);
};

}  // namespace

std::unique_ptr<Transport> make_transport(const Launch& launch) {
    if (launch.rendezvous == Rendezvous::Mpi) return mpi::make_host_transport();
    return std::make_unique<TcpTransport>(launch);
}

}  // namespace llmc::comm
