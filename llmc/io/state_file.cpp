#include "llmc/io/state_file.h"

#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "llmc/error.h"
#include "llmc/io/llmc_header.h"

namespace llmc {
namespace {

constexpr int kVersion = 1;
enum Slot {
    kProcesses = 2,
    kRank = 3,
    kHasMaster = 4,
    kShuffles = 5,
    kStep = 10,
    kRng = 20,
    kRngBeforeUpdate = 22,
    kShardPosition = 30,
    kBlocksTaken = 32,
};
constexpr int64_t kPiece = 1 << 22;  // values staged on the host at a time

// The generator as llm.c's struct lies in memory.
struct StoredRng {
    uint64_t unused = 0;
    int32_t countdown = 0;  // 625 - the words drawn
    uint32_t next = 0;
    std::array<uint32_t, Mt19937::kWords> words{};
    std::array<uint32_t, 2> twist_constants{0, 0x9908b0dfu};
};
static_assert(sizeof(StoredRng) == 2520);

// A uint64 count, then a permutation of that many int32.
std::vector<int> read_order(const InputFile& file, uint64_t& offset, const char* what) {
    uint64_t count = 0;
    file.read_at(offset, &count, sizeof count);
    offset += sizeof count;
    if (count == 0 || count > (file.size() - offset) / sizeof(int)) {
        fail("%s is cut short, damaged or of another model: its %s order claims %" PRIu64 " entries",
             file.path().c_str(), what, count);
    }
    std::vector<int> order(count);
    file.read_at(offset, order.data(), count * sizeof(int));
    offset += count * sizeof(int);
    std::vector<bool> seen(count);
    for (const int item : order) {
        if (item < 0 || static_cast<uint64_t>(item) >= count || seen[item]) {
            fail("%s is damaged: its %s order is not a permutation", file.path().c_str(), what);
        }
        seen[item] = true;
    }
    return order;
}

void write_order(OutputFile& file, const std::vector<int>& order) {
    const uint64_t count = order.size();
    file.write(&count, sizeof count);
    file.write(order.data(), count * sizeof(int));
}

void read_shuffle(const InputFile& file, uint64_t& offset, LoaderState& loader) {
    loader.shard_order = read_order(file, offset, "shard");
    loader.block_order = read_order(file, offset, "block");
    StoredRng stored;
    file.read_at(offset, &stored, sizeof stored);
    offset += sizeof stored;
    if (stored.countdown < 1 || stored.countdown > Mt19937::kWords + 1) {
        fail("%s is damaged: its generator's countdown is %d", file.path().c_str(), stored.countdown);
    }
    loader.rng.words = stored.words;
    loader.rng.drawn = Mt19937::kWords + 1 - stored.countdown;
}

StateFileInfo inspect(const InputFile& file, int64_t parameters) {
    const Header header = read_header(file, FileKind::kTrainState, {kVersion});
    const auto slot = [&](Slot index, const char* field, int least, int most) {
        const int value = header[index];
        if (value < least || value > most) fail("%s is damaged: its %s is %d", file.path().c_str(), field, value);
        return value;
    };
    StateFileInfo info;
    info.processes = slot(kProcesses, "process count", 1, INT32_MAX);
    info.rank = slot(kRank, "rank", 0, info.processes - 1);
    info.has_master_weights = slot(kHasMaster, "master-weights flag", 0, 1) == 1;
    info.step = slot(kStep, "step", 0, INT32_MAX);
    info.rounding_rng = header_uint64(header, kRng);
    info.rounding_rng_before_update = header_uint64(header, kRngBeforeUpdate);
    info.loader.shuffles = slot(kShuffles, "shuffle flag", 0, 1) == 1;
    info.loader.shard_position = header_uint64(header, kShardPosition);
    info.loader.blocks_taken = header_uint64(header, kBlocksTaken);
    if (info.processes != 1) {
        fail("%s was saved by a run of %d processes, and this one has 1; start from its model file with -e instead",
             file.path().c_str(), info.processes);
    }
    if (info.rounding_rng == 0) fail("%s is damaged: its rounding generator is 0", file.path().c_str());

    uint64_t end = kHeaderBytes + (info.has_master_weights ? 3 : 2) * parameters * sizeof(float);
    if (info.loader.shuffles) read_shuffle(file, end, info.loader);
    expect_size(file, end);
    return info;
}

void read_vector(const InputFile& file, int index, DeviceVector& to) {
    const uint64_t start = kHeaderBytes + index * to.size() * sizeof(float);
    std::vector<float> staged;
    for (int64_t done = 0; done < to.size(); done += kPiece) {
        staged.resize(std::min(kPiece, to.size() - done));
        file.read_at(start + done * sizeof(float), staged.data(), staged.size() * sizeof(float));
        if (!std::all_of(staged.begin(), staged.end(), [](float x) { return std::isfinite(x); })) {
            fail("%s holds a number that is not finite; delete its DONE file to resume from the checkpoint before",
                 file.path().c_str());
        }
        to.write(done, staged.data(), static_cast<int64_t>(staged.size()));
    }
}

// Calls visit(first, values) for each piece.
template <class Visit>
void for_each_piece(const DeviceVector& from, Visit visit) {
    std::vector<float> staged;
    for (int64_t done = 0; done < from.size(); done += kPiece) {
        staged.resize(std::min(kPiece, from.size() - done));
        from.read(done, staged.data(), static_cast<int64_t>(staged.size()));
        visit(done, staged);
    }
}

void write_vector(OutputFile& file, const DeviceVector& from) {
    for_each_piece(from,
                   [&](int64_t, const auto& values) { file.write(values.data(), values.size() * sizeof(float)); });
}

}  // namespace

StateFileInfo inspect_state_file(const std::string& path, int64_t parameters) {
    return inspect(InputFile(path), parameters);
}

StateFileInfo read_state_file(const std::string& path, Model& model, Runner& runner, bool weights_from_master) {
    const InputFile file(path);
    StateFileInfo info = inspect(file, model.params.size());
    OptimizerState& optimizer = runner.optimizer();
    optimizer.rounding_rng = info.rounding_rng;
    optimizer.rounding_rng_before_update = info.rounding_rng_before_update;
    read_vector(file, 0, optimizer.m);
    read_vector(file, 1, optimizer.v);
    if (optimizer.master.empty()) {
        if (info.has_master_weights && weights_from_master) read_vector(file, 2, model.params);
    } else if (info.has_master_weights) {
        read_vector(file, 2, optimizer.master);
        if (weights_from_master) runner.restore_weights_from_master();
    } else {
        for_each_piece(model.params, [&](int64_t first, const auto& values) {
            optimizer.master.write(first, values.data(), static_cast<int64_t>(values.size()));
        });
    }
    return info;
}

void write_state_file(const std::string& path, int step, const Model& model, Runner& runner,
                      const LoaderState& loader) {
    const OptimizerState& optimizer = runner.optimizer();
    const bool with_master = runner.plan().master_weights;  // llm.c expects them of an FP32 run too
    Header header = make_header(FileKind::kTrainState, kVersion);
    header[kProcesses] = 1;
    header[kHasMaster] = with_master;
    header[kShuffles] = loader.shuffles;
    header[kStep] = step;
    set_header_uint64(header, kRng, optimizer.rounding_rng);
    set_header_uint64(header, kRngBeforeUpdate, optimizer.rounding_rng_before_update);
    set_header_uint64(header, kShardPosition, loader.shard_position);
    set_header_uint64(header, kBlocksTaken, loader.blocks_taken);

    OutputFile file(path);
    file.write(header.data(), kHeaderBytes);
    write_vector(file, optimizer.m);
    write_vector(file, optimizer.v);
    if (with_master) write_vector(file, optimizer.master.empty() ? model.params : optimizer.master);
    if (loader.shuffles) {
        write_order(file, loader.shard_order);
        write_order(file, loader.block_order);
        StoredRng stored;
        stored.countdown = Mt19937::kWords + 1 - loader.rng.drawn;
        stored.next = loader.rng.drawn;
        stored.words = loader.rng.words;
        file.write(&stored, sizeof stored);
    }
    file.commit();
}

}  // namespace llmc
