#include "llmc/store/checkpoint_writer.h"

#include <algorithm>
#include <utility>

#include "llmc/base/host_memory.h"
#include "llmc/base/notice.h"
#include "llmc/comm.h"
#include "llmc/device.h"
#include "llmc/io/progress.h"
#include "llmc/store/optimizer_files.h"

namespace llmc {
namespace {

Weights weights_in(const char* flat, const Model& model) {
    const DType type = model.params.dtype();
    return {model.config, type, [flat, type, &model](TensorId id, int layer, float* values) {
                const TensorSpec& tensor = model.tensors[id];
                const int64_t first = tensor.offset + layer * tensor.layer_size();
                convert(values, DType::FP32, flat + first * size_of(type), type, tensor.layer_size());
            }};
}

}  // namespace

CheckpointWriter::CheckpointWriter(std::string directory, const Model& model, Runner& runner, bool in_background)
    : directory_(std::move(directory)), model_(model), runner_(runner) {
    if (!in_background) return;
    const size_t bytes = weight_bytes() + stored_bytes(model.trained_tensors, describe_state(0, runner, LoaderState()));
    const bool room = bytes * comm::place().local_count <= free_host_bytes() / 2;
    comm::barrier();  // or one rank would count another's copy twice
    if (room) copy_ = device::allocate_staging(bytes);
    if (!copy_) notice("training will wait for each checkpoint: its copy would take %s", format_bytes(bytes).c_str());
}

size_t CheckpointWriter::weight_bytes() const {
    return comm::leads() ? model_.trained().size() * size_of(model_.params.dtype()) : 0;
}

void CheckpointWriter::begin(int step, const LoaderState& loader, const RunRecord& record,
                             const std::function<void()>& first) {
    finish();
    // A damaged or unfinished one: its DONE file must not vouch for a mix of old and new.
    if (comm::leads()) remove_checkpoint(directory_, step);
    comm::barrier();
    manifest_ = {step, model_.config, {}, record};
    if (first) background_.add(first);
    const StateFileInfo info = describe_state(step, runner_, loader);
    copy_ ? write_from_copy(info) : write_from_device(info);
    uncommitted_ = true;
    if (info.processes == 1) commit();
}

// From a copy of the trained parameters, or if that is null from the device.
FileDigest CheckpointWriter::write_weights(int step, const char* copy) const {
    if (model_.adapter.empty())
        return write_checkpoint_weights(directory_, step, copy ? weights_in(copy, model_) : weights_of(model_));
    if (!copy) return write_checkpoint_weights(directory_, step, adapter_of(model_));
    Adapter adapter{model_.config, model_.lora, model_.adapter.dtype(), std::vector<float>(model_.adapter.size())};
    convert(adapter.values.data(), DType::FP32, copy, adapter.dtype, model_.adapter.size());
    return write_checkpoint_weights(directory_, step, adapter);
}

void CheckpointWriter::write_files(const char* copy, const StateFileInfo& info,
                                   const std::function<void(OutputFile&)>& write_vectors) {
    if (info.rank == 0) manifest_.files.push_back(write_weights(info.step, copy));
    manifest_.files.push_back(write_checkpoint_state(directory_, info, write_vectors));
}

void CheckpointWriter::write_from_copy(const StateFileInfo& info) {
    char *const vectors = copy_.get() + weight_bytes(), *end = vectors;
    if (comm::leads()) device::download(copy_.get(), model_.trained().as<char>(), weight_bytes());
    for_each_stored_run(model_, runner_, [&](const void* from, size_t bytes) {
        device::download(end, from, bytes);
        end += bytes;
    });
    background_.add([this, info, vectors, end] {
        write_files(copy_.get(), info, [&](OutputFile& file) { file.write(vectors, end - vectors); });
    });
}

void CheckpointWriter::write_from_device(const StateFileInfo& info) {
    constexpr size_t kPiece = 16 << 20;
    std::vector<char> piece;
    write_files(nullptr, info, [&](OutputFile& file) {
        for_each_stored_run(model_, runner_, [&](const void* from, size_t bytes) {
            for (size_t done = 0; done < bytes; done += kPiece) {
                piece.resize(std::min(kPiece, bytes - done));
                device::download(piece.data(), static_cast<const char*>(from) + done, piece.size());
                file.write(piece.data(), piece.size());
            }
        });
    });
}

// With several ranks, all must be idle. A lone one has nobody to hear from, and so can queue this at once.
void CheckpointWriter::commit() {
    if (comm::place().count > 1) {
        const FileDigest own = manifest_.files.back();
        const std::vector<int64_t> bytes = comm::gather(own.bytes), crcs = comm::gather(own.crc32);
        for (int rank = 1; rank < comm::place().count; rank++) {
            manifest_.files.push_back({state_name(manifest_.step, rank), static_cast<uint64_t>(bytes[rank]),
                                       static_cast<uint32_t>(crcs[rank])});
        }
    }
    uncommitted_ = false;
    if (comm::leads()) background_.add([this] { commit_checkpoint(directory_, manifest_); });
    if (when_whole_) when_whole(std::exchange(when_whole_, {}));
}

void CheckpointWriter::when_whole(const std::function<void()>& job) {
    if (uncommitted_) when_whole_ = job;
    if (!uncommitted_ && comm::leads()) background_.add(job);
}

void CheckpointWriter::poll() {
    const bool idle = background_.idle();
    if (uncommitted_ && comm::sum(!idle) == 0) commit();
}

void CheckpointWriter::finish() {
    background_.wait();
    if (uncommitted_) commit();
    background_.wait();
    comm::barrier();
}

void save_checkpoint(const std::string& directory, int step, const Model& model, Runner& runner, const Loader& loader) {
    CheckpointWriter writer(directory, model, runner, false);
    writer.begin(step, loader.state(), {});
    writer.finish();
}

}  // namespace llmc
