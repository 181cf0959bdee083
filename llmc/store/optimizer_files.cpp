#include "llmc/store/optimizer_files.h"

#include <algorithm>
#include <utility>

#include "llmc/model/gradient_exchange.h"

namespace llmc {
namespace {

enum Vector { kM, kV, kMaster };

void copy_weights_to_master(const Model& model, OptimizerState& optimizer) {
    constexpr int64_t kPiece = 1 << 22;
    std::vector<float> staged;
    for (int64_t done = 0; done < optimizer.master.size(); done += kPiece) {
        const int64_t count = std::min(kPiece, optimizer.master.size() - done);
        staged.resize(count);
        model.trained().read(optimizer.first + done, staged.data(), count);
        optimizer.master.write(done, staged.data(), count);
    }
}

// A rank may own nothing, so its own vectors do not tell.
bool keeps_master(const Model& model, const Runner& runner) {
    return runner.plan().master_weights && model.trained().dtype() != DType::FP32;
}

}  // namespace

StateFileInfo describe_state(int step, Runner& runner, const LoaderState& loader) {
    const Ranks& ranks = runner.plan().ranks;
    const OptimizerState& optimizer = runner.optimizer();
    const bool with_master = runner.plan().master_weights;  // llm.c expects them of an FP32 run too
    return {step,
            ranks.own,
            ranks.count,
            ranks.sharded,
            with_master,
            optimizer.rounding_rng,
            optimizer.rounding_rng_before_update,
            loader,
            optimizer.loss_scale};
}

// A rank owns one long run of the parameters, but its file holds llm.c's part of every layer. So the ranks first put
// each whole vector together, in the gradients' memory, which is free between steps.
void for_each_stored_run(const Model& model, Runner& runner, const std::function<void(const void*, size_t)>& take) {
    const StateFileInfo info = describe_state(0, runner, LoaderState());
    const OptimizerState& optimizer = runner.optimizer();
    const DeviceVector* vectors[] = {&optimizer.m, &optimizer.v,
                                     keeps_master(model, runner) ? &optimizer.master : &model.trained()};
    for (int index = 0; index < info.vectors(); index++) {
        const DeviceVector* whole = vectors[index];
        if (info.sharded && whole != &model.trained()) {
            const DeviceVector& own = *std::exchange(whole, &runner.gradients());
            if (!own.empty())
                device::copy(whole->as<float>() + optimizer.first, own.as<float>(), own.size() * sizeof(float));
            GradientExchange(model.config, runner.plan()).all_gather(*whole);
            comm::wait_for_device();
        }
        for (const ParamRun& run : stored_runs(model.trained_tensors, info)) {
            take(whole->as<float>() + run.first, run.size * sizeof(float));
        }
    }
}

void load_optimizer(const std::vector<std::string>& paths, Model& model, Runner& runner, bool weights_from_master) {
    OptimizerState& optimizer = runner.optimizer();
    const StateFileInfo info = inspect_state_file(paths.front(), model.trained_tensors);
    optimizer.rounding_rng = info.rounding_rng;
    optimizer.rounding_rng_before_update = info.rounding_rng_before_update;
    if (optimizer.loss_scale.value > 0 && info.loss_scale.value > 0) optimizer.loss_scale = info.loss_scale;
    const auto read = [&](Vector vector, DeviceVector& to, int64_t first) {
        for (const std::string& path : paths) {
            read_state_vector(path, model.trained_tensors, vector, {first, to.size()},
                              [&](int64_t at, const auto& values) {
                                  to.write(at - first, values.data(), static_cast<int64_t>(values.size()));
                              });
        }
    };
    read(kM, optimizer.m, optimizer.first);
    read(kV, optimizer.v, optimizer.first);
    if (!keeps_master(model, runner)) {
        if (info.has_master_weights && weights_from_master) read(kMaster, model.trained(), 0);
    } else if (info.has_master_weights) {
        read(kMaster, optimizer.master, optimizer.first);
        if (weights_from_master) runner.restore_weights_from_master();
    } else {
        copy_weights_to_master(model, optimizer);
    }
}

}  // namespace llmc
