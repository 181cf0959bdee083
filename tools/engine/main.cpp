// `main` of llmx-cpu and llmx-cuda, to which `llmx` hands the commands that run a model.
#include <curl/curl.h>
#include <zlib.h>
#include <zstd.h>

#include <map>

#include "llmc/base/error.h"
#include "llmc/device.h"
#include "llmc/io/standard_streams.h"
#include "tools/engine/commands.h"

namespace llmc {
namespace {

// This back end's line of `llmx --version`.
int version_command(const std::vector<std::string>&) {
    device::open();
    const device::Info info = device::info();
    std::printf("%s: %s in %s, with %s\n", info.backend.c_str(), info.name.c_str(), name_of(info.precision),
                info.libraries.c_str());
    if (info.arch > 0) std::printf("runs as: sm_%d\n", info.arch);
    return 0;
}

int libraries_command(const std::vector<std::string>&) {
    const std::string server = server_library();
    std::printf("libraries: zlib %s, zstd %s, libcurl %s, %s\n", zlibVersion(), ZSTD_versionString(),
                curl_version_info(CURLVERSION_NOW)->version,
                server.empty() ? "no libevent (so no serve)" : server.c_str());
    return 0;
}

int dispatch(const std::vector<std::string>& words) {
    const std::map<std::string, int (*)(const std::vector<std::string>&)> commands = {
        {"train", train_command},       {"generate", generate_command},     {"chat", chat_command},
        {"eval", eval_command},         {"convert", convert_command},       {"serve", serve_command},
        {"--version", version_command}, {"--libraries", libraries_command},
    };
    const auto command = words.empty() ? commands.end() : commands.find(words[0]);
    if (command == commands.end()) fail("this program is a part of llmx; see `llmx --help`");
    return command->second({words.begin() + 1, words.end()});
}

}  // namespace
}  // namespace llmc

int main(int argc, char** argv) {
    return llmc::run_command([&] { return llmc::dispatch({argv + 1, argv + argc}); });
}
