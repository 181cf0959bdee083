#include "tools/front/captured.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <sstream>

#include "llmc/base/error.h"

namespace llmc {

std::vector<std::string> Captured::lines() const {
    std::vector<std::string> found;
    std::istringstream stream(output);
    for (std::string line; std::getline(stream, line);) found.push_back(line);
    return found;
}

Captured capture(const std::vector<std::string>& words) {
    int ends[2];
    if (::pipe2(ends, O_CLOEXEC) != 0) fail("cannot make a pipe: %s", std::strerror(errno));
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) posix_spawn_file_actions_adddup2(&actions, ends[1], stream);
    std::vector<char*> argv(words.size() + 1);
    for (size_t i = 0; i < words.size(); i++) argv[i] = const_cast<char*>(words[i].c_str());
    pid_t child = 0;
    const int problem = ::posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    ::close(ends[1]);

    std::string output;
    char piece[4096];
    for (ssize_t size; (size = ::read(ends[0], piece, sizeof piece)) > 0;) output.append(piece, size);
    ::close(ends[0]);
    if (problem != 0) return {false, format("cannot run %s: %s\n", argv[0], std::strerror(problem))};
    int status = 0;
    ::waitpid(child, &status, 0);
    if (WIFSIGNALED(status)) output += format("%s was ended by a signal: %s\n", argv[0], ::strsignal(WTERMSIG(status)));
    return {status == 0, output};
}

}  // namespace llmc
