// `llmx train`: the trainer, and with --text the steps that lead up to it.
#include <unistd.h>

#include "llmc/io/notice.h"
#include "llmc/store/checkpoint.h"
#include "llmc/train/run.h"
#include "llmc/train/text_run.h"
#include "tools/engine/commands.h"

namespace llmc {

int train_command(const std::vector<std::string>& arguments) {
    std::optional<TrainOptions> options = parse_train_options(arguments, TrainProgram::kLlmxTrain);
    if (!options) return 0;
    options->step_lines = !(::isatty(STDOUT_FILENO) && ::isatty(STDERR_FILENO));
    if (options->text.empty()) return train(*options);
    const int exit_code = train(plan_text_run(*options));
    if (exit_code == 0 && !checkpoint_steps(options->out).empty()) {
        notice("next: llmx generate --model %s --prompt 'The'", options->out.c_str());
    }
    return exit_code;
}

}  // namespace llmc
