// `llmx train`: the trainer, and with --text the steps that lead up to it.
#include "llmc/base/notice.h"
#include "llmc/model/config.h"
#include "llmc/store/checkpoint.h"
#include "llmc/train/before_and_after.h"
#include "llmc/train/run.h"
#include "llmc/train/text_run.h"
#include "tools/engine/commands.h"

namespace llmc {
namespace {

// Whether this is a new model of which no flag names the architecture.
bool is_gpt2_by_default(const TrainFlags& o) {
    if (o.resume || o.shape.preset) return false;
    if (o.given(o.model)) return is_descriptor(o.model) && o.model.find(':') == std::string::npos;
    return !o.text.empty() || !o.shape.first_given.empty();
}

}  // namespace

int train_command(const std::vector<std::string>& arguments) {
    const std::optional<TrainFlags> flags = parse_train_flags(arguments, TrainProgram::LlmxTrain);
    if (!flags) return 0;
    if (is_gpt2_by_default(*flags)) notice("this is a GPT-2; --arch modern learns more in the same time");
    if (flags->text.empty()) return train(flags->val_text.empty() ? *flags : flags_for_val_text(*flags));
    const TrainFlags chosen = flags_for_text(*flags);
    const int exit_code = train(chosen);
    if (exit_code != 0 || checkpoint_steps(flags->out).empty()) return exit_code;
    const bool chats = print_before_and_after(chosen);
    const std::string weights = chosen.lora.quantised() ? " --weights " + saved_settings(chosen).at("--weights") : "";
    notice(chats ? "next: llmx chat --model %s" : "next: llmx generate --model %s --prompt 'The'",
           (shell_word(flags->out) + weights).c_str());
    return 0;
}

}  // namespace llmc
