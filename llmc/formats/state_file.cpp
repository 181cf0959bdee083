#include "llmc/formats/state_file.h"

#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "llmc/base/error.h"
#include "llmc/formats/llmc_header.h"

namespace llmc {
namespace {

constexpr int kVersion = 1;
enum Slot {
    kProcesses = 2,
    kRank = 3,
    kHasMaster = 4,
    kShuffles = 5,
    kDataOrder = 6,
    kStep = 10,
    kRng = 20,
    kRngBeforeUpdate = 22,
    kShardPosition = 30,
    kBlocksTaken = 32,
    kRowsTaken = 34,
    kLossScale = 36,
    kLossScaleSteps = 37,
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

void read_past_vectors(const InputFile& file, const TensorTable& tensors, StateFileInfo& info) {
    uint64_t end = kHeaderBytes + stored_bytes(tensors, info);
    if (info.loader.shuffles) read_shuffle(file, end, info.loader);
    expect_size(file, end);
}

StateFileInfo inspect(const InputFile& file, const TensorTable& tensors) {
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
    const DataOrder last_order = info.loader.shuffles ? DataOrder::Llmc : DataOrder::Mixed;
    info.loader.order = static_cast<DataOrder>(slot(kDataOrder, "data order", 0, static_cast<int>(last_order)));
    info.loader.rows_taken = header_uint64(header, kRowsTaken);
    if (info.rounding_rng == 0) fail("%s is damaged: its rounding generator is 0", file.path().c_str());
    info.loss_scale = {bit_cast<float>(header[kLossScale]),
                       slot(kLossScaleSteps, "loss scale's age", 0, INT32_MAX - 1)};
    if (const float scale = info.loss_scale.value; scale != 0 && !(std::isfinite(scale) && scale >= LossScale::kLeast))
        fail("%s is damaged: its loss scale is %g", file.path().c_str(), scale);

    // llm.c records no ZeRO stage, so only the layout tells.
    try {
        read_past_vectors(file, tensors, info);
    } catch (const Error&) {
        if (info.processes == 1) throw;
        info.sharded = true;
        read_past_vectors(file, tensors, info);
    }
    return info;
}

}  // namespace

const char* name_of(DataOrder order) {
    switch (order) {
        case DataOrder::Llmc: return "llmc";
        case DataOrder::Global: return "global";
        case DataOrder::Mixed: return "mixed";
    }
    return "";
}

std::vector<ParamRun> stored_runs(const TensorTable& tensors, const StateFileInfo& info) {
    if (!info.sharded) return {{0, parameter_count(tensors)}};
    std::vector<ParamRun> runs;
    for (const TensorSpec& tensor : tensors) {
        const int64_t size = tensor.layer_size(), N = info.processes;
        const auto cut = [&](int64_t rank) { return size / N * rank + size % N * rank / N; };  // size * rank / N
        const int64_t begin = cut(info.rank), end = cut(info.rank + 1);
        for (int64_t layer = 0; layer < tensor.layers && begin < end; layer++) {
            runs.push_back({tensor.offset + layer * size + begin, end - begin});
        }
    }
    return runs;
}

uint64_t stored_bytes(const TensorTable& tensors, const StateFileInfo& info) {
    uint64_t values = 0;
    for (const ParamRun& run : stored_runs(tensors, info)) values += run.size;
    return info.vectors() * values * sizeof(float);
}

StateFileInfo inspect_state_file(const std::string& path, const TensorTable& tensors) {
    return inspect(InputFile(path), tensors);
}

void read_state_vector(const std::string& path, const TensorTable& tensors, int vector, ParamRun wanted,
                       const TakeValues& take) {
    read_state_runs(path, tensors, vector, {wanted}, take);
}

void read_state_runs(const std::string& path, const TensorTable& tensors, int vector,
                     const std::vector<ParamRun>& wanted, const TakeValues& take) {
    const InputFile file(path);
    const StateFileInfo info = inspect(file, tensors);
    uint64_t run_at = kHeaderBytes + stored_bytes(tensors, info) / info.vectors() * vector;
    std::vector<float> staged;
    for (const ParamRun& run : stored_runs(tensors, info)) {
        for (const ParamRun& part : wanted) {
            const int64_t end = std::min(run.first + run.size, part.first + part.size);
            for (int64_t first = std::max(run.first, part.first); first < end; first += kPiece) {
                staged.resize(std::min(kPiece, end - first));
                file.read_at(run_at + (first - run.first) * sizeof(float), staged.data(),
                             staged.size() * sizeof(float));
                if (!std::all_of(staged.begin(), staged.end(), [](float x) { return std::isfinite(x); })) {
                    fail(
                        "%s holds a number that is not finite; delete its DONE file to resume from the checkpoint "
                        "before",
                        path.c_str());
                }
                take(first, staged);
            }
        }
        run_at += run.size * sizeof(float);
    }
}

void write_state_file(const std::string& path, const StateFileInfo& info,
                      const std::function<void(OutputFile&)>& write_vectors) {
    const LoaderState& loader = info.loader;
    Header header = make_header(FileKind::kTrainState, kVersion);
    header[kProcesses] = info.processes;
    header[kRank] = info.rank;
    header[kHasMaster] = info.has_master_weights;
    header[kDataOrder] = static_cast<int>(loader.order);
    header[kShuffles] = loader.shuffles;
    header[kStep] = info.step;
    header[kLossScale] = bit_cast<int32_t>(info.loss_scale.value);
    header[kLossScaleSteps] = info.loss_scale.steps_held;
    set_header_uint64(header, kRng, info.rounding_rng);
    set_header_uint64(header, kRngBeforeUpdate, info.rounding_rng_before_update);
    set_header_uint64(header, kShardPosition, loader.shard_position);
    set_header_uint64(header, kBlocksTaken, loader.blocks_taken);
    set_header_uint64(header, kRowsTaken, loader.rows_taken);

    OutputFile file(path);
    file.write(header.data(), kHeaderBytes);
    write_vectors(file);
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
