#include "llmc/store/optimizer_files.h"

#include <algorithm>
#include <utility>

#include "llmc/model/gradient_exchange.h"

namespace llmc {
namespace {

enum Vector { kM, kV, kMaster };

void copy_weights_to_master(const Model& model, DeviceVector& master, const UpdatePlan& own) {
    constexpr int64_t kPiece = 1 << 22;
    std::vector<float> staged;
    for (int64_t done = 0; done < own.size; done += kPiece) {
        const int64_t count = std::min(kPiece, own.size - done);
        staged.resize(count);
        model.trained().read(own.first + done, staged.data(), count);
        master.write(own.held + done, staged.data(), count);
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

// A rank's file holds llm.c's part of every layer, which is not always the part that it owns. So the ranks first put
// each whole vector together, in the gradients' memory, which is free between steps.
void for_each_stored_run(const Model& model, Runner& runner, const std::function<void(const void*, size_t)>& take) {
    const StateFileInfo info = describe_state(0, runner, LoaderState());
    const OptimizerState& optimizer = runner.optimizer();
    const GradientExchange exchange(model.config, runner.plan());
    const DeviceVector* vectors[] = {&optimizer.m, &optimizer.v,
                                     keeps_master(model, runner) ? &optimizer.master : &model.trained()};
    for (int index = 0; index < info.vectors(); index++) {
        const DeviceVector* whole = vectors[index];
        if (info.sharded && whole != &model.trained()) {
            const DeviceVector& own = *std::exchange(whole, &runner.gradients());
            for (const UpdatePlan& run : exchange.own_runs())
                device::copy(whole->as<float>() + run.first, own.as<float>() + run.held, run.size * sizeof(float));
            exchange.all_gather(*whole);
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
    const std::vector<UpdatePlan> own = plan_update(model.config, runner.plan());
    const auto read = [&](Vector vector, DeviceVector& to, const std::vector<UpdatePlan>& runs) {
        std::vector<ParamRun> wanted;
        for (const UpdatePlan& run : runs) wanted.push_back({run.first, run.size});
        for (const std::string& path : paths) {
            auto run = runs.begin();
            read_state_runs(path, model.trained_tensors, vector, wanted, [&](int64_t at, const auto& values) {
                while (at >= run->first + run->size) ++run;
                to.write(run->held + at - run->first, values.data(), static_cast<int64_t>(values.size()));
            });
        }
    };
    read(kM, optimizer.m, own);
    read(kV, optimizer.v, own);
    if (!keeps_master(model, runner)) {
        if (info.has_master_weights && weights_from_master)
            read(kMaster, model.trained(), {{0, model.trained().size(), 0, {}, {}}});
    } else if (info.has_master_weights) {
        read(kMaster, optimizer.master, own);
        if (weights_from_master) runner.restore_weights_from_master();
    } else {
        for (const UpdatePlan& run : own) copy_weights_to_master(model, optimizer.master, run);
    }
}

}  // namespace llmc
