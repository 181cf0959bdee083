// Programs that run beside the test: the ranks of a job, or a run that is to be killed.
#pragma once

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <deque>
#include <thread>

#include "dev/test/train/trainer.h"
#include "llmc/comm/channel.h"

namespace llmc::test {

// False if it has not come true after a time that only a hang would take.
template <class Condition>
bool eventually(Condition condition) {
    for (const comm::Deadline deadline(120); !deadline.passed();) {
        if (condition()) return true;
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return false;
}

inline std::string beside_tests(const std::string& name) {
    return std::filesystem::read_symlink("/proc/self/exe").parent_path() / name;
}
inline std::string emulator_trainer() { return beside_tests("train_gpt2-emulator-BF16"); }

// Open MPI, kept to this machine, and gentle on few cores.
constexpr const char* kMpirun =
    "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 mpirun --oversubscribe --bind-to none --mca pml ob1 "
    "--mca btl self,vader --mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1";

#define SKIP_WITHOUT_MPI()                                                \
    if (!contains(read_bytes(beside_tests("../mpi-choice")), "yes") ||    \
        !contains(run({"sh", "-c", "mpirun --version"}).out, "Open MPI")) \
    GTEST_SKIP() << "this build has no Open MPI"

// Below those that the system hands out by itself, so that it stays free.
inline int free_port() {
    for (;;) {
        const int port = 10000 + static_cast<int>(std::random_device()() % 10000);
        if (error_of([&] { return comm::SocketListener("127.0.0.1", port).port(); }).empty()) return port;
    }
}

class Child {
  public:
    Child(std::vector<std::string> words, const std::string& directory) {
        std::vector<char*> argv;
        for (std::string& word : words) argv.push_back(word.data());
        argv.push_back(nullptr);
        const int out = ::open((streams_ / "out").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
        const int err = ::open((streams_ / "err").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
        id_ = ::fork();
        if (id_ == 0) {
            ::dup2(out, STDOUT_FILENO);
            ::dup2(err, STDERR_FILENO);
            ::dup2(::open("/dev/null", O_RDONLY), STDIN_FILENO);
            ::signal(SIGINT, SIG_DFL);  // a shell ignores it for what it starts in the background
            if (::chdir(directory.c_str()) == 0) ::execvp(argv[0], argv.data());
            ::_exit(127);
        }
        ::close(out);
        ::close(err);
        if (id_ < 0) fail("cannot start %s", argv[0]);
    }
    ~Child() {
        signal(SIGKILL);
        wait();
    }
    Child(const Child&) = delete;
    Child& operator=(const Child&) = delete;

    void signal(int number) {
        if (!ended()) ::kill(id_, number);
    }

    // Waits for that on stdout, or for the end.
    bool prints(const std::string& marker) {
        const auto printed = [&] { return contains(read_bytes(streams_ / "out"), marker); };
        return eventually([&] { return printed() || ended(); }) && printed();
    }

    // The exit code is minus the signal if one ended it.
    Outcome wait() {
        if (!eventually([&] { return ended(); })) {
            ADD_FAILURE() << "a program hangs: " << read_bytes(streams_ / "err");
            signal(SIGKILL);
            eventually([&] { return ended(); });
        }
        return {WIFEXITED(status_) ? WEXITSTATUS(status_) : -WTERMSIG(status_), read_bytes(streams_ / "out"),
                read_bytes(streams_ / "err")};
    }

  private:
    bool ended() { return ended_ = ended_ || ::waitpid(id_, &status_, WNOHANG) == id_; }

    const TempDir streams_;
    pid_t id_;
    int status_ = 0;
    bool ended_ = false;
};

using Job = std::deque<Child>;

// A Trainer that starts its ranks itself, on loopback.
struct Ranked : Trainer {
    std::string meeting = format("-ps 127.0.0.1 --rendezvous-port %d", free_port());

    // `environment` is words such as NAME=VALUE.
    void start(Job& job, const std::string& flags, const std::string& environment = "") const {
        std::vector<std::string> words = command("/usr/bin/env", environment);
        for (const std::string& word : command(program, data + " " + shape + " " + flags)) words.push_back(word);
        job.emplace_back(words, dir.path());
    }
    void start_rank(Job& job, int rank, int count, const std::string& flags,
                    const std::string& environment = "") const {
        start(job, format("-pr %d -pn %d %s %s", rank, count, meeting.c_str(), flags.c_str()), environment);
    }
    Job start_ranks(int count, const std::string& flags) const {
        Job job;
        for (int rank = 0; rank < count; rank++) start_rank(job, rank, count, flags);
        return job;
    }

    // Rank 0's outcome, of a job in which all succeed and the others print nothing.
    static Outcome finish(Job& job) {
        for (size_t rank = 0; rank < job.size(); rank++) {
            const Outcome outcome = job[rank].wait();
            EXPECT_EQ(outcome.exit_code, 0) << "rank " << rank << ": " << outcome.err;
            EXPECT_TRUE(rank == 0 || (outcome.out + outcome.err).empty()) << outcome.out << outcome.err;
        }
        return job[0].wait();
    }
    Outcome train_on(int count, const std::string& flags) const {
        Job job = start_ranks(count, flags);
        return finish(job);
    }

    static void expect_failure(Child& rank, const std::string& cause) {
        const Outcome outcome = rank.wait();
        EXPECT_EQ(outcome.exit_code, 1) << outcome.err;
        EXPECT_HAS(outcome.err, cause);
    }
    void expect_all_fail(int count, const std::string& flags, const std::string& cause) const {
        for (Child& rank : start_ranks(count, flags)) expect_failure(rank, cause);
    }
};

}  // namespace llmc::test
