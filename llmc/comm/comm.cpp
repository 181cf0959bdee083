// comm.h: a process group from its rendezvous to its end, and the collectives in terms of its transport.
#include "llmc/comm.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "llmc/comm/channel.h"
#include "llmc/comm/rendezvous.h"
#include "llmc/comm/transport.h"
#include "llmc/comm/watchdog.h"

namespace llmc::comm {
namespace {

constexpr int64_t kGatherPiece = 4096;  // bytes from each rank at a time

struct Job {
    Launch launch;
    std::unique_ptr<Transport> transport;
    std::optional<Watchdog> watchdog;
    device::Array<char> gathered;  // (ranks,kGatherPiece)
};

// Null while there is one rank. A job that fails is never freed, since its transport would wait for the lost rank.
Job* job = nullptr;

Channels accept_peers(const Launch& launch, const Settings& settings, const std::string& id) {
    if (launch.rendezvous == Rendezvous::Folder) {
        return accept_handshakes([&] { return accept_from_folder(launch.folder); }, launch, settings, id);
    }
    if (launch.rendezvous == Rendezvous::Tcp) {
        const SocketListener listener(launch.address, launch.port);
        return accept_handshakes([&] { return listener.accept(); }, launch, settings, id);
    }
    int next = 1;
    return accept_handshakes([&] { return next < launch.place.count ? mpi::channel_to(next++) : nullptr; }, launch,
                             settings, id);
}

std::unique_ptr<Channel> connect_to_rank_0(const Launch& launch) {
    if (launch.rendezvous == Rendezvous::Folder) return connect_through_folder(launch.folder, launch.place.rank);
    if (launch.rendezvous == Rendezvous::Tcp) return Socket::connect(launch.address, launch.port, launch.timeout);
    return mpi::channel_to(0);
}

// Returns the transport's id, once every rank has joined.
std::string rendezvous(const Settings& settings) {
    Launch& launch = job->launch;
    if (launch.rendezvous == Rendezvous::Mpi) launch.place = mpi::start(launch.place.count);
    job->transport = make_transport(launch);
    std::string id;
    Channels channels;
    if (leads()) {
        id = job->transport->make_id();
        channels = accept_peers(launch, settings, id);
    } else {
        channels.push_back(connect_to_rank_0(launch));
        id = shake_hands(*channels[0], launch, settings);
    }
    job->watchdog.emplace(std::move(channels), *job->transport, launch.timeout);
    return id;
}

[[noreturn]] void abandon(const std::string& own_cause) {
    const std::string cause = format("rank %d: %s", place().rank, own_cause.c_str());
    if (job->watchdog) job->watchdog->say_failed(cause);
    job->watchdog.reset();
    job = nullptr;
    throw Error(cause);
}

// An all-gather of host memory: (ranks,bytes), from `bytes` of each rank. It goes through device memory, since NCCL
// moves nothing else.
std::string gather_equal(const char* own, int64_t bytes) {
    if (!job) return {own, static_cast<size_t>(bytes)};
    const Waiting waiting;
    const int64_t count = place().count;
    std::string all(count * bytes, '\0'), staged;
    for (int64_t done = 0; done < bytes; done += kGatherPiece) {
        const int64_t piece = std::min(kGatherPiece, bytes - done);
        std::vector<Buffer> buffers;
        for (int rank = 0; rank < count; rank++) buffers.push_back({job->gathered.get() + rank * piece, piece, rank});
        device::upload(buffers[place().rank].memory, own + done, piece);
        all_gather(buffers);
        staged.resize(count * piece);
        wait_for_device();
        device::download(staged.data(), job->gathered.get(), staged.size());
        for (int rank = 0; rank < count; rank++) std::memcpy(&all[rank * bytes + done], &staged[rank * piece], piece);
    }
    return all;
}

template <class Value>
std::vector<Value> gather_values(Value own) {
    std::vector<Value> all(place().count);
    std::memcpy(all.data(), gather_equal(reinterpret_cast<const char*>(&own), sizeof own).data(),
                all.size() * sizeof own);
    return all;
}

}  // namespace

Place expected_place(const Options& options) { return plan_launch(options, std::getenv).place; }

int run(const Options& options, const Settings& settings, const std::function<void()>& open_device,
        const std::function<int()>& body) {
    const Launch launch = plan_launch(options, std::getenv);
    if (launch.place.count == 1) return body();
    job = new Job{launch, nullptr, std::nullopt, nullptr};
    int exit_code = 0;
    try {
        const std::string id = rendezvous(settings);
        open_device();
        job->gathered = device::make_array<char>(launch.place.count * kGatherPiece);
        {
            const Waiting waiting;
            job->transport->connect(id);
        }
        exit_code = body();
        barrier();
    } catch (const TransportError& error) {
        std::this_thread::sleep_for(std::chrono::seconds(2));  // in which the watchdog may hear the real cause
        abandon(error.what());
    } catch (const std::bad_alloc&) {
        abandon("out of host memory");
    } catch (const std::exception& error) {
        abandon(error.what());
    }
    job->watchdog->say_goodbye();
    if (launch.rendezvous == Rendezvous::Mpi) mpi::finish();
    delete std::exchange(job, nullptr);
    return exit_code;
}

const Place& place() {
    static const Place alone;
    return job ? job->launch.place : alone;
}

std::string description() { return job ? job->transport->name() + ", met by " + name_of(job->launch.rendezvous) : ""; }

Waiting::Waiting() {
    if (job) job->watchdog->begin_wait();
}

Waiting::~Waiting() {
    if (job) job->watchdog->end_wait();
}

void begin_reduce(const std::vector<Buffer>& buffers) {
    for (const Buffer& buffer : buffers) {
        if (buffer.dtype == DType::FP16) fail("the ranks sum FP32 or BF16 values, and not FP16");
    }
    const Waiting waiting;
    if (job) job->transport->begin_reduce(coalesce(buffers, place().count));
}

void finish_reduce() {
    const Waiting waiting;
    if (job) job->transport->finish_reduce();
}

void all_gather(const std::vector<Buffer>& buffers) {
    const Waiting waiting;
    if (job) job->transport->all_gather(coalesce(buffers, place().count));
}

// A download would wait too, but outside the timeout, and may keep NCCL's threads out of the driver meanwhile.
void wait_for_device() {
    const Waiting waiting;
    if (job) device::synchronize();
}

std::vector<int64_t> gather(int64_t own) { return gather_values(own); }

std::vector<std::string> gather(const std::string& own) {
    const std::vector<int64_t> sizes = gather(static_cast<int64_t>(own.size()));
    const int64_t longest = *std::max_element(sizes.begin(), sizes.end());
    const std::string all = gather_equal((own + std::string(longest - own.size(), '\0')).data(), longest);
    std::vector<std::string> each;
    for (size_t rank = 0; rank < sizes.size(); rank++) each.push_back(all.substr(rank * longest, sizes[rank]));
    return each;
}

double sum(double own) {
    double total = 0;
    for (const double value : gather_values(own)) total += value;
    return total;
}

}  // namespace llmc::comm
