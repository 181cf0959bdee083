// This back end against the committed PyTorch fixtures, and proof that test_gpt2's limits catch wrong gradients.
#include "dev/reference/agreement.h"
#include "dev/test/ops/harness.h"
#include "dev/test/support/files.h"
#include "llmc/formats/debug_state.h"
#include "llmc/store/model_source.h"

namespace llmc::test {
namespace {

struct Row {
    Kind kind;
    const char *label, *model, *state;

    std::string name() const { return label; }
};

// Spoils the last layer of a tensor.
struct Fault {
    const char* name;
    void (*plant)(float* layer, int64_t size);
};

float* largest(float* values, int64_t count) {
    return std::max_element(values, values + count, [](float a, float b) { return std::abs(a) < std::abs(b); });
}

const Fault kFaults[] = {
    {"a scale slightly off",
     [](float* g, int64_t size) { std::for_each(g, g + size, [](float& x) { x *= kHalf ? 1.025f : 1.0001f; }); }},
    {"an error in every element",
     [](float* g, int64_t size) {
         for (int64_t i = 0; i < size; i++) g[i] *= 1 + (i % 2 == 0 ? 1.0f : -1.0f) * (kHalf ? 0.05f : 0.0001f);
     }},
    {"one element of the wrong sign", [](float* g, int64_t size) { *largest(g, size) *= -1; }},
    {"one element not written", [](float* g, int64_t size) { *largest(g, size) = 0; }},
    {"one NaN", [](float* g, int64_t size) { g[size - 1] = NAN; }},
    {"one infinity", [](float* g, int64_t) { g[0] = INFINITY; }},
    {"everything moved by one", [](float* g, int64_t size) { std::rotate(g, g + 1, g + size); }},
};

void check_gradients(const Row& row) {
    const std::string folder = project_path("dev/reference/fixtures/");
    const ModelSource source = open_model(folder + row.model);
    const DebugState state = read_debug_state(folder + row.state, source.weights.config);
    Model model(source.weights.config);
    load_weights(model, source.weights);
    Runner runner(model, {state.B, state.T, true});
    runner.accumulate(state.inputs.data(), state.targets.data(), 0);
    const std::vector<float> gradients = runner.gradients().read();
    const Limits limits = agreement_limits(dtype_of<floatX>, state.random_weights);
    expect(std::abs(runner.totals().loss - state.loss) <= limits.loss, "the loss is PyTorch's");

    for (const TensorSpec& tensor : model.tensors) {
        if (tensor.layers == 0) continue;
        const Gap gap = tensor_gap(gradients, state.gradients, tensor);
        expect(gap.within(limits.gradients), format("d%s is PyTorch's, not off by %g overall, %g in scale, %g at worst",
                                                    tensor.name, gap.overall, gap.scale, gap.element));
        for (const Fault& fault : kFaults) {
            std::vector<float> spoilt = gradients;
            fault.plant(&spoilt[tensor.offset + tensor.size() - tensor.layer_size()], tensor.layer_size());
            expect(!tensor_gap(spoilt, state.gradients, tensor).within(limits.gradients),
                   format("%s in d%s is caught", fault.name, tensor.name));
        }
    }
}

const bool fixtures = add_rows(
    "PyTorchGradients", check_gradients,
    {{Small, "Gpt2", "gpt2_bf16.bin", "gpt2_debug_state.bin"}, {Small, "Llama", "llama", "llama_debug_state.bin"}});

}  // namespace
}  // namespace llmc::test
