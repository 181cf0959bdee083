// Decodes given text through the cache and writes each step's logits, for test_gpu_decode.py to hold against PyTorch.
// usage: decode_logits MODEL TOKENS LOGITS STEPS PROMPT_LENGTH...
// TOKENS holds int32 ids, an equal number for each prompt length. LOGITS gets float32 (STEPS, sequences, V).
// Prints whether the fused or the plain path ran.
#include <cstdio>

#include "llmc/base/error.h"
#include "llmc/formats/native_model.h"
#include "llmc/io/command_line.h"
#include "llmc/model/config.h"
#include "llmc/ops/decode.h"

namespace llmc {
namespace {

bool takes_fused_path(const Model& model, int rows) {
    if (!beyond_fused_decoder(model.config).empty()) return false;
    const auto fused = make_fused_decoder(model.network(), std::vector<KvCache>(model.config.num_layers));
    return fused && rows <= fused->fastest_rows();
}

int run(const std::vector<std::string>& arguments) {
    if (arguments.size() < 5) fail("usage: decode_logits MODEL TOKENS LOGITS STEPS PROMPT_LENGTH...");
    device::open({0, 0, /*tf32=*/false});
    const Weights weights = open_native_model(arguments[0]);
    Model model(weights.config);
    load_weights(model, weights);

    const InputFile file(arguments[1]);
    std::vector<int> tokens(file.size() / sizeof(int));
    file.read_at(0, tokens.data(), tokens.size() * sizeof(int));
    const int rows = static_cast<int>(arguments.size()) - 4, T = static_cast<int>(tokens.size()) / rows;
    const int64_t steps = parse_integer("STEPS", arguments[3], 1, T);

    Decoder decoder(model, {rows, T});
    std::vector<Sequence> sequences;
    for (int row = 0; row < rows; row++) {
        const int64_t length = parse_integer("PROMPT_LENGTH", arguments[4 + row], 1, T - steps + 1);
        const auto text = tokens.begin() + int64_t{row} * T;
        sequences.push_back(decoder.prefill(row, {text, text + length}, {}));
    }
    OutputFile out(arguments[2]);
    for (int step = 0; step < steps; step++) {
        for (Sequence& sequence : sequences) sequence.token = tokens[sequence.slot * T + sequence.position];
        decoder.extend(sequences, 1);
        for (int row = 0; row < rows; row++) {
            const std::vector<float> logits = decoder.logits(row);
            out.write(logits.data(), logits.size() * sizeof(float));
        }
    }
    out.commit();
    std::puts(takes_fused_path(model, rows) ? "fused" : "plain");
    return 0;
}

}  // namespace
}  // namespace llmc

int main(int argc, char** argv) {
    return llmc::report_errors([&] { return llmc::run({argv + 1, argv + argc}); });
}
