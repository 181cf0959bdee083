// `llmx plot`: the logs of some runs, as one page.
#include "llmc/io/command_line.h"
#include "llmc/io/file.h"
#include "llmc/io/notice.h"
#include "llmc/io/utf8.h"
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
    // A slip such as `llmx plot -o run/metrics.jsonl other` must not cost a log.
    if (out != "-" && path_exists(out) && !ends_with(out, ".html") && !ends_with(out, ".htm")) {
        fail("--out %s exists and is not a page; choose a name that ends in .html", out.c_str());
    }

    std::vector<History> runs;
    for (const std::string& path : paths) runs.push_back(read_history(path, step_tokens));
    const std::string page = plot_page(runs);
    if (out != "-") {
        write_file(out, page);
        notice("wrote %s; open it in a browser", out.c_str());
    } else if (std::fwrite(page.data(), 1, page.size(), stdout) != page.size() || std::fflush(stdout) != 0) {
        fail("cannot write to stdout");
    }
    return 0;
}

}  // namespace llmc
