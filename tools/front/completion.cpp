// `llmx completion`: Tab in bash, zsh and fish. Each asks llmx for the choices, which come from its own help, so they
// cannot go out of date.
#include <algorithm>
#include <sstream>

#include "llmc/base/error.h"
#include "llmc/io/command_line.h"
#include "llmc/io/utf8.h"
#include "tools/front/back_ends.h"
#include "tools/front/captured.h"
#include "tools/front/commands.h"

namespace llmc {
namespace {

// With no choice on offer, each falls back on the names of files.
constexpr const char* kBash = R"sh(_llmx() {
    mapfile -t COMPREPLY < <("${1/#\~/$HOME}" completion --choices -- "${COMP_WORDS[@]:1:COMP_CWORD}" 2> /dev/null)
}
complete -o default -F _llmx llmx
)sh";
constexpr const char* kZsh = R"sh(#compdef llmx
_llmx() {
    local -a choices=(${(f)"$(${~words[1]} completion --choices -- "${(@)words[2,CURRENT]}" 2> /dev/null)"})
    if (($#choices)); then compadd -a choices; else _files; fi
}
if [[ $funcstack[1] == _llmx ]]; then _llmx; else compdef _llmx llmx; fi
)sh";
constexpr const char* kFish = R"sh(function __llmx_choices
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    $words[1] completion --choices -- $words[2..] "$current" 2> /dev/null
    or __fish_complete_path "$current"
end
complete -c llmx -f -a '(__llmx_choices)'
)sh";

using Words = std::vector<std::string>;

Words split(const std::string& text, char separator) {
    Words parts;
    std::istringstream stream(text);
    for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
    return parts;
}

// A line of help: "  -k, --schedule cosine|linear    how the rate falls".
struct HelpLine {
    Words names;
    std::string placeholder;
};

std::vector<HelpLine> read_help(const std::string& command) {
    Words words = {own_path(), "help"};
    if (!command.empty()) words.push_back(command);
    const Captured help = capture(words);
    std::vector<HelpLine> entries;
    for (const std::string& line : help.succeeded ? help.lines() : Words()) {
        if (line.find_first_not_of(' ') != 2) continue;
        HelpLine& entry = entries.emplace_back();
        for (const std::string& word : split(line.substr(2, line.find("  ", 2) - 2), ' ')) {
            if (!entry.names.empty() && word[0] != '-') {
                entry.placeholder = word;
                break;
            }
            entry.names.push_back(word.substr(0, word.find(',')));
        }
    }
    if (help.output.find("--device") != std::string::npos) entries.push_back({{"--device"}, "cpu|cuda"});
    return entries;
}

// For the last of the words after `llmx`, before looking at how it starts.
Words choices_after(const Words& words) {
    const bool wants_command = words.size() == 1 || (words.size() == 2 && words[0] == "help");
    const bool wants_flag = starts_with(words.back(), "-");
    if (wants_command && wants_flag) return {"--help", "--version"};
    if (!wants_command && words[0] == "completion") return {"bash", "zsh", "fish"};
    Words choices;
    for (const HelpLine& entry : read_help(wants_command ? "" : words[0])) {
        if (wants_command) {
            if (entry.names[0][0] != '-') choices.push_back(entry.names[0]);
        } else if (wants_flag) {
            choices.insert(choices.end(), entry.names.begin(), entry.names.end());
        } else if (entry.placeholder.find('|') != std::string::npos &&
                   std::count(entry.names.begin(), entry.names.end(), words[words.size() - 2]) > 0) {
            return split(entry.placeholder, '|');
        }
    }
    if (wants_flag) choices.emplace_back("--help");
    return choices;
}

}  // namespace

int completion_command(const std::vector<std::string>& arguments) {
    Words words;
    bool choosing = false;
    CommandLine flags(
        "usage: llmx completion bash|zsh|fish\n\n"
        "Prints the script that completes llmx's commands and flags, as in `source <(llmx completion bash)`.");
    flags.positionals(words);
    flags.toggle("--choices", "for those scripts: list what the last of the words after -- may be", choosing);
    if (!flags.parse(arguments)) return 0;
    if (!choosing) {
        if (words.size() != 1) fail("name one shell: bash, zsh or fish");
        const char* const scripts[] = {kBash, kZsh, kFish};
        std::fputs(scripts[parse_choice("llmx completion", words[0], {"bash", "zsh", "fish"})], stdout);
        return 0;
    }
    if (words.empty()) words.emplace_back();
    int found = 0;
    for (const std::string& choice : choices_after(words)) {
        if (starts_with(choice, words.back())) std::puts(choice.c_str()), found++;
    }
    return found > 0 ? 0 : 1;
}

}  // namespace llmc
