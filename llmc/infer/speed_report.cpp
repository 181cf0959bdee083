#include "llmc/infer/speed_report.h"

#include "llmc/base/error.h"
#include "llmc/io/progress.h"

namespace llmc {
namespace {

std::string describe_rate(const char* phase, int64_t tokens, double seconds) {
    return format("%s %s tokens in %.3f s (%.1f tok/s)", phase, format_count(tokens).c_str(), seconds,
                  seconds > 0 ? static_cast<double>(tokens) / seconds : 0.0);
}

}  // namespace

double decode_bytes(const GenerationCounts& counts, const ModelConfig& config, WeightFormat format, DType precision) {
    const TensorTable table = tensor_table(config);
    double weights = 0;
    for (const TensorId id : {QKVW, ATTPROJW, FCW, FCPROJW}) weights += static_cast<double>(table[id].size());
    const auto native = static_cast<double>(size_of(precision));
    const double weight_bytes = weights * bytes_per_weight(format, native) +
                                static_cast<double>(table[WTE].size()) * bytes_per_weight(head_format(format), native);
    const double position_bytes = 2 * native * config.num_layers * config.num_kv_heads * config.head_size;
    return static_cast<double>(counts.steps) * weight_bytes +
           static_cast<double>(counts.positions_read) * position_bytes;
}

std::string speed_report(const GenerationCounts& counts, const ModelConfig& config, WeightFormat weights,
                         const device::Info& device) {
    std::string line;
    if (counts.prefill_tokens > 0)
        line = describe_rate("prefill", counts.prefill_tokens, counts.prefill_seconds) + ", ";
    line += describe_rate("decode", counts.new_tokens, counts.decode_seconds);
    if (counts.steps == 0) return line;
    const double rate = decode_bytes(counts, config, weights, device.precision) / counts.decode_seconds;
    line += format(", reading %.1f GB/s", rate / 1e9);
    if (device.peak_bandwidth > 0) line += format(", %.0f%% of the memory's limit", 100 * rate / device.peak_bandwidth);
    return line;
}

}  // namespace llmc
