// `llmx plot`: the logs of some runs, as one page.
#include "llmc/base/notice.h"
#include "llmc/io/command_line.h"
#include "llmc/io/file.h"
#include "llmc/io/output_check.h"
#include "llmc/io/standard_streams.h"
#include "llmc/watch/page.h"
#include "tools/front/commands.h"

namespace llmc {

int plot_command(const std::vector<std::string>& arguments) {
    std::vector<std::string> paths;
    std::string out = "plot.html";
    int64_t step_tokens = 0;
    CommandLine flags(
        "usage: llmx plot RUN... [--out FILE]\n\n"
        "Writes one HTML page, which needs no network, that compares runs.\n"
        "A RUN is a run's folder, its metrics.jsonl, or a main.log from llmx or llm.c.");
    flags.positionals(paths);
    flags.text("-o --out", "FILE", "the page; - is stdout", out);
    flags.integer("-d --step-tokens", "tokens in a step of a main.log, which does not say; 0: unknown", step_tokens, 0);
    if (!flags.parse(arguments)) return 0;
    if (paths.empty()) fail("name one run or more, as in `llmx plot run`");
    OutputCheck check;
    for (const std::string& path : paths) check.add_input(path);
    const std::string target = out == "-" ? out : check.file("--out", out, is_plot_page);

    std::vector<History> runs;
    for (const std::string& path : paths) runs.push_back(read_history(path, step_tokens));
    const std::string page = plot_page(runs);
    if (out == "-") {
        print(page);
    } else {
        write_file(target, page);
        notice("wrote %s; open it in a browser", out.c_str());
    }
    return 0;
}

}  // namespace llmc
