// `llmx`. It links no back end, so it starts anywhere: it does the text commands itself and hands over the rest.
#include <algorithm>

#include "llmc/base/error.h"
#include "llmc/io/standard_streams.h"
#include "tools/front/back_ends.h"
#include "tools/front/commands.h"

namespace llmc {
namespace {

struct Command {
    const char* name;
    const char* summary;
    int (*here)(const std::vector<std::string>&);  // null: a back end's program does it
    bool needs_device;
};

constexpr Command kCommands[] = {
    {"train", "train or fine-tune a model, from text or token shards", nullptr, true},
    {"generate", "continue a prompt", nullptr, true},
    {"chat", "talk with a chat model", nullptr, true},
    {"serve", "answer OpenAI's chat and completions APIs", nullptr, true},
    {"eval", "measure a model on a text or on HellaSwag", nullptr, true},
    {"convert", "write a model for Hugging Face, llm.c or llama.cpp", nullptr, false},
    {"prepare", "turn text into token shards", prepare_command, false},
    {"tokenize", "turn text into token ids, or back", tokenize_command, false},
    {"plot", "compare runs on one HTML page", plot_command, false},
    {"doctor", "check this machine, and say what would make it faster", doctor_command, false},
    {"completion", "print the Tab completion for bash, zsh or fish", completion_command, false},
};

void print_usage(std::FILE* to) {
    std::fputs("usage: llmx COMMAND [FLAGS]\n\nTrains and runs GPT-2 and Llama-style models.\n\n", to);
    for (const Command& command : kCommands) std::fprintf(to, "  %-12s%s\n", command.name, command.summary);
    std::fputs(
        "\nModels run on the GPU if there is one; --device cpu|cuda overrides that.\n"
        "`llmx help COMMAND` lists a command's flags, and `llmx --version` the back ends.\n\n"
        "To start: llmx train --text FILE --out DIR\n",
        to);
}

const Command& find_command(const std::string& name) {
    std::string known;
    for (const Command& command : kCommands) {
        if (name == command.name) return command;
        known += std::string(known.empty() ? "" : ", ") + command.name;
    }
    fail("unknown command '%s'; the commands are %s", name.c_str(), known.c_str());
}

int dispatch(std::vector<std::string> words) {
    const std::string device = take_device_flag(words);
    if (words.empty()) {
        print_usage(stderr);
        return 1;
    }
    if (words[0] == "--version" || words[0] == "version") {
        print_version();
        return 0;
    }
    if (words[0] == "--help" || words[0] == "-h" || words[0] == "help") {
        if (words.size() > 1 && words[1] != "help") return dispatch({find_command(words[1]).name, "--help"});
        print_usage(stdout);
        return 0;
    }
    const Command& command = find_command(words[0]);
    if (command.here) return command.here({words.begin() + 1, words.end()});
    const bool computes = command.needs_device && std::count(words.begin(), words.end(), "--help") == 0;
    hand_over(computes ? choose_back_end(device) : BackEnd::kCpu, words);
}

}  // namespace
}  // namespace llmc

int main(int argc, char** argv) {
    return llmc::run_command([&] { return llmc::dispatch({argv + 1, argv + argc}); });
}
