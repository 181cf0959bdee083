// See debug_state.h.
#include "llmc/formats/debug_state.h"

#include "llmc/base/error.h"
#include "llmc/formats/llmc_header.h"
#include "llmc/io/json.h"
#include "llmc/io/utf8.h"

namespace llmc {
namespace {

void read_steps(const std::string& path, DebugState& state) {
    const Json steps = Json::load(path);
    state.rule.learning_rate = static_cast<float>(steps.at("learning_rate").number());
    state.rule.weight_decay = static_cast<float>(steps.at("weight_decay").number());
    for (const Json& loss : steps.at("losses").elements()) state.losses.push_back(static_cast<float>(loss.number()));
    state.random_weights = steps.at("random_weights").boolean();
}

}  // namespace

DebugState read_debug_state(const std::string& path, const ModelConfig& config) {
    const InputFile file(path);
    const Header header = read_header(file, FileKind::kDebugState, {2});
    DebugState state;
    state.B = header[2];
    state.T = header[3];
    const int64_t N = int64_t{state.B} * state.T, V = config.vocab_size, P = parameter_count(tensor_table(config));
    if (state.B < 1 || state.T < 1 || state.T > config.max_seq_len || N > INT32_MAX) {
        fail("%s: a batch of %d by %d tokens does not fit the model, whose context is %d", path.c_str(), state.B,
             state.T, config.max_seq_len);
    }
    const uint64_t bytes = kHeaderBytes + 4 * static_cast<uint64_t>(N * (2 + V) + 1 + P);
    if (file.size() != bytes) {
        fail("%s has %llu bytes, but a debug state of this model has %llu; it is cut short or is another model's",
             path.c_str(), static_cast<unsigned long long>(file.size()), static_cast<unsigned long long>(bytes));
    }

    uint64_t offset = kHeaderBytes;
    const auto read = [&](auto& values, int64_t count) {
        values.resize(count);
        file.read_at(offset, values.data(), 4 * count);
        offset += 4 * count;
    };
    std::vector<float> loss;
    read(state.inputs, N);
    read(state.targets, N);
    read(state.logits, N * V);
    read(loss, 1);
    read(state.gradients, P);
    state.loss = loss[0];
    for (const std::vector<int>* ids : {&state.inputs, &state.targets}) {
        for (const int id : *ids) {
            if (id < 0 || id >= V)
                fail("%s: id %d is outside the vocabulary of %d", path.c_str(), id, config.vocab_size);
        }
    }

    const std::string steps_path = path.substr(0, path.size() - (ends_with(path, ".bin") ? 4 : 0)) + ".json";
    if (path_exists(steps_path)) read_steps(steps_path, state);
    return state;
}

}  // namespace llmc
