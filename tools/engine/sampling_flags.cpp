#include "tools/engine/sampling_flags.h"

#include "llmc/base/error.h"

namespace llmc {

void declare_sampling_flags(CommandLine& flags, Request& request, int64_t& seed) {
    flags.section("Sampling");
    flags.real("--temperature", "0 is greedy", request.rule.temperature, 0, 1e6);
    flags.integer("--top-k", "draw from the K likeliest tokens; 0 is all", request.rule.top_k, 0);
    flags.real("--top-p", "draw from the fewest tokens that have this much probability", request.rule.top_p, 1e-9, 1);
    LogitsProcessors& processors = request.processors;
    for (const ProcessorField& field : kProcessorFields) {
        flags.real(field.flag, field.help, processors.*field.member, field.least, field.most);
    }
    flags.custom("--logit-bias", "ID=X", "add X to the logit of this token; may be repeated", "",
                 [&processors](const std::string& flag, const std::string& value) {
                     const size_t sign = value.find('=');
                     if (sign == std::string::npos)
                         fail("%s %s: expected ID=X, such as 42=-100", flag.c_str(), value.c_str());
                     const auto id = static_cast<int>(parse_integer(flag, value.substr(0, sign), 0, INT32_MAX));
                     processors.logit_bias[id] =
                         static_cast<float>(parse_real(flag, value.substr(sign + 1), -kMaxLogitBias, kMaxLogitBias));
                 });
    flags.on_repeat(CommandLine::Repeat::kAdds, {"--logit-bias"});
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
