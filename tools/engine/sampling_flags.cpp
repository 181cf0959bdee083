#include "tools/engine/sampling_flags.h"

#include "llmc/base/error.h"

namespace llmc {

void declare_sampling_flags(CommandLine& flags, Request& request, int64_t& seed) {
    flags.section("Sampling");
    flags.real("--temperature", "0 is greedy", request.rule.temperature, 0, 1e6);
    flags.integer("--top-k", "draw from the K likeliest tokens; 0 is all", request.rule.top_k, 0);
    flags.real("--top-p", "draw from the fewest tokens that have this much probability", request.rule.top_p, 1e-9, 1);
    flags.integer("--seed", "the same seed gives the same text", seed, 0);
}

void declare_stop_flag(CommandLine& flags, Request& request) {
    flags.custom("--stop", "TEXT", "end before this text; may be repeated", "",
                 [&request](const auto& flag, const auto& value) {
                     if (value.empty()) fail("%s needs some text", flag.c_str());
                     request.stop_strings.push_back(value);
                 });
    flags.on_repeat(CommandLine::Repeat::kAdds, {"--stop"});
}

}  // namespace llmc
