#include "llmc/io/standard_streams.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>

#include "llmc/base/error.h"

namespace llmc {
namespace {

int stdout_failure = 0;  // the errno of the last write that failed

[[noreturn]] void fail_stdout() {
    fail("cannot write to stdout%s", stdout_failure == 0 ? "" : format(": %s", std::strerror(stdout_failure)).c_str());
}

// Or the next file to be opened would get a closed stream's number, and with it what is printed. Each is opened the
// wrong way round, so that using it still fails.
void occupy_closed_streams() {
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
        if (::fcntl(stream, F_GETFD) < 0) ::open("/dev/null", stream == STDIN_FILENO ? O_WRONLY : O_RDONLY);
    }
}

}  // namespace

void print(std::string_view bytes) {
    if (std::fwrite(bytes.data(), 1, bytes.size(), stdout) == bytes.size() && std::fflush(stdout) == 0) return;
    stdout_failure = errno;
    fail_stdout();
}

int run_command(const std::function<int()>& body) {
    occupy_closed_streams();
    std::signal(SIGXFSZ, SIG_IGN);  // a limit on file size is then an error that names the file, as a full disk is
    return report_errors([&] {
        const int exit_code = body();
        if (exit_code != 0) return exit_code;
        print("");
        if (std::ferror(stdout)) fail_stdout();
        return 0;
    });
}

}  // namespace llmc
