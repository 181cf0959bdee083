// How ranks find one another, whom they turn away, and how all end when one fails.
#include "llmc/comm/rendezvous.h"

#include <map>

#include "dev/test/train/child.h"
#include "llmc/base/notice.h"
#include "llmc/comm/channel.h"
#include "llmc/formats/model_file.h"
#include "llmc/model/config.h"
#include "llmc/model/initial_weights.h"
#include "llmc/store/checkpoint.h"
#include "llmc/train/flags.h"

namespace llmc::test {
namespace {

namespace fs = std::filesystem;

// "rank/count local_rank/local_count rendezvous address:port", or the error.
std::string launch_of(const std::string& flags, const std::string& variables) {
    std::map<std::string, std::string> environment;
    std::istringstream words(variables);
    for (std::string word; words >> word;)
        environment[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
    std::string result;
    const std::string error = error_of([&] {
        const std::vector<std::string> arguments = command("/", flags);
        const auto options = parse_train_flags({arguments.begin() + 1, arguments.end()}, TrainProgram::TrainGpt2);
        const comm::Launch launch = comm::plan_launch(options->rendezvous, [&](const char* name) {
            return environment.count(name) ? environment[name].c_str() : nullptr;
        });
        const comm::Place& p = launch.place;
        result = p.count == 1 ? "alone"
                              : format("%d/%d %d/%d %s %s:%d", p.rank, p.count, p.local_rank, p.local_count,
                                       name_of(launch.rendezvous), launch.address.c_str(), launch.port);
    });
    notices_muted = false;
    return result + error;
}

TEST(Launch, FollowsTheFlagsAndThenTheLauncher) {
    const std::string slurm =
        " SLURM_PROCID=9 SLURM_NTASKS=20 SLURM_STEP_NUM_TASKS=20 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=8(x2),4 "
        "SLURM_STEP_NODELIST=";
    const std::string mpi =
        " OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4";
    const std::string torch = " RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=29500";
    for (const auto& [flags, variables, expected] : std::vector<std::array<std::string, 3>>{
             {"", "", "alone"},
             {"-pi tcp -pg 4", "", "alone"},
             {"", "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0", "alone"},  // a batch script, without srun
             {"-pn 1", torch, "alone"},
             {"-pn 16 -pr 11 -pi tcp -ps head", "", "11/16 3/8 tcp head:12345"},
             {"-pn 16 -pr 11 -pg 2 -pf shared", "", "11/16 1/2 fs :12345"},
             {"", mpi, "5/8 1/4 mpi :12345"},
             {"", mpi + slurm + "a", "5/8 1/4 mpi :12345"},
             {"-pi tcp -ps head --rendezvous-port 7", mpi, "5/8 1/4 tcp head:7"},
             {"", "PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2", "2/4 0/2 mpi :12345"},
             {"", torch + slurm + "a", "3/4 1/2 tcp head:29501"},
             {"", slurm + "gpu[07-09],spare", "9/20 1/8 tcp gpu07:12345"},
             {"", slurm + "r[1,3]n[4-5]-ib", "9/20 1/8 tcp r1n4-ib:12345"},
             {"-pi mpi", slurm + "one,two", "9/20 1/8 mpi one:12345"},
             {"-pn 2", "", "-pn 2 needs a way to meet"},
             {"-pn 2 -pi tcp", "", "-pi tcp needs -ps"},
             {"-pn 2 -pi fs", "", "-pi fs needs -pf"},
             {"-pn 2 -pr 2 -ps head", "", "rank 2 needs a -pn above it"},
             {"-pr 1", "", "rank 1 needs a -pn above it"},
             {"", "RANK=one WORLD_SIZE=2 LOCAL_RANK=0", "RANK is 'one'"},
             {"--rank-timeout 0", "", "--rank-timeout must be above 0"},
         }) {
        EXPECT_EQ(launch_of(flags, variables).substr(0, expected.size()), expected) << flags << variables;
    }
}

struct Meeting : Ranked {
    const int port = free_port();
    const std::string forever = "-x 2000000000 ";

    Meeting() { use("tcp"); }
    void use(const std::string& rendezvous) {
        meeting = rendezvous == "fs" ? "-pi fs -pf meet" : format("-pi tcp -ps 127.0.0.1 --rendezvous-port %d", port);
    }
    bool listens(const char* address) const {
        return error_of([&] { comm::Socket::connect(address, port, 0); }).empty();
    }
};

TEST_F(Meeting, EveryWayGivesTheSameRun) {
    const std::vector<double> losses = train_losses(train_on(2, "-x 3").out);
    use("fs");
    EXPECT_EQ(train_losses(train_on(2, "-x 3").out), losses);
    EXPECT_TRUE(fs::is_empty(dir / "meet"));
    for (const char* variables :
         {"RANK=%d LOCAL_RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=%d",
          "SLURM_PROCID=%d SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=127.0.0.[1-2] MASTER_PORT=%d"}) {
        Job job;
        for (const int rank : {1, 0}) start(job, "-x 3", format(variables, rank, port - 1));
        EXPECT_EQ(job[0].wait().exit_code, 0);
        EXPECT_EQ(train_losses(job[1].wait().out), losses) << variables;
    }
}

TEST_F(Meeting, TheListenerIsOnOneAddressForThisJobUntilAllHaveJoined) {
    Job job, strangers;
    start_rank(job, 0, 2, forever, "LLMX_JOB_TOKEN=ours");
    const auto silent = comm::Socket::connect("127.0.0.1", port, 120),
               noisy = comm::Socket::connect("127.0.0.1", port, 0);
    const std::string noise(100000, 'x');
    noisy->send_bytes(noise.data(), noise.size());
    EXPECT_FALSE(listens("127.0.0.2"));

    start_rank(strangers, 1, 2, forever + "-l 0.5", "LLMX_JOB_TOKEN=theirs");
    start_rank(strangers, 1, 2, forever);
    start_rank(strangers, 1, 2, forever + "-l 0.5", "LLMX_JOB_TOKEN=ours");
    start_rank(strangers, 1, 3, forever, "LLMX_JOB_TOKEN=ours");
    const char* reasons[] = {"LLMX_JOB_TOKEN", "LLMX_JOB_TOKEN", "--learning-rate", "-pn"};
    for (int i = 0; i < 4; i++) expect_failure(strangers[i], format("turned this process away: its %s is", reasons[i]));

    start_rank(job, 1, 2, forever, "LLMX_JOB_TOKEN=ours");
    ASSERT_TRUE(job[0].prints("step    2/"));
    EXPECT_FALSE(listens("127.0.0.1"));
    EXPECT_EQ(silent->receive()->kind, comm::kChallenge);
    EXPECT_FALSE(silent->receive());
    EXPECT_TRUE(silent->closed());
}

TEST_F(Meeting, WhatAKilledJobLeftInTheFolderIsNotUsed) {
    use("fs");
    {
        Job killed = start_ranks(2, forever);
        ASSERT_TRUE(killed[0].prints("step    2/"));
        for (const int signal : {SIGSTOP, SIGKILL}) {
            for (Child& rank : killed) rank.signal(signal);
        }
    }
    // One pair as it was left, and one with the same handshake that no rank 0 seems to have seen yet.
    for (const fs::path& path : std::vector<fs::path>(fs::directory_iterator(dir / "meet"), {})) {
        write_bytes(dir / "meet/llmx-rank1-copy" + path.extension().string(),
                    path.extension() == ".up" ? read_bytes(path) : "");
    }
    ASSERT_EQ(std::distance(fs::directory_iterator(dir / "meet"), {}), 4);
    write_bytes(dir / "meet/ncclUniqueId.sync", std::string(128, 'x'));
    for (const int rank : {1, 0}) {
        Job alone;
        start_rank(alone, rank, 2, forever + "--rank-timeout 0.2");
        expect_failure(alone[0], rank == 0 ? "rank 1 did not join within 0.2 s" : "rank 0 did not answer within 0.2 s");
    }
    EXPECT_EQ(train_losses(train_on(2, "-x 3").out).size(), 3u);
}

TEST_F(Meeting, ThoseThatDoNotComeAreNamed) {
    Job job;
    start_rank(job, 1, 2, "--rank-timeout 0.1");
    expect_failure(job[0], "cannot reach rank 0 at 127.0.0.1");
    start_rank(job, 2, 4, "");
    start_rank(job, 0, 4, "--rank-timeout 2");
    for (const int index : {1, 2}) expect_failure(job[index], "ranks 1 and 3 did not join within 2 s");
    const comm::SocketListener taken("127.0.0.1", port);
    EXPECT_HAS(refusal("-pn 2 " + meeting), format("cannot listen at 127.0.0.1, port %d", port));
}

TEST_F(Meeting, ARankWithOtherFilesEndsAllAndIsNamed) {
    device::open();
    for (const int seed : {0, 1}) {
        Model model(gpt2_config(16, 66, 1, 2, 16));
        initialize_weights(model, seed);
        write_model_file(dir / format("model%d.bin", seed), weights_of(model), DType::FP32);
    }
    write_shard(dir / "other.bin", walk(200, 9), 66);
    shape = "-e model0.bin -x 2 -o run";
    for (const char* rendezvous : {"tcp", "fs"}) {
        use(rendezvous);
        for (const auto& [flags, cause] : std::vector<std::pair<std::string, std::string>>{
                 {"-i absent_*.bin", "rank 1: -i: no file matches absent_*.bin"},
                 {"-i train_0.bin", "differ in their training shards: rank 0 has 2 with 1302 tokens"},
                 {"-j other.bin", "differ in their validation shards"},
                 {"-e model1.bin", "rank 1's weights are not rank 0's"},
                 {"-o elsewhere", "rank 1 does not see rank 0's folder"}}) {
            Job job;
            for (const int rank : {0, 1, 2}) start_rank(job, rank, 3, rank == 1 ? flags : "");
            for (Child& rank : job) expect_failure(rank, cause);
            EXPECT_TRUE(train_losses(job[0].wait().out).empty());
        }
    }
}

TEST_F(Meeting, KillingOneEndsTheOthers) {
    for (const auto& [rendezvous, victim] : {std::pair{"tcp", 0}, {"tcp", 2}, {"fs", 0}, {"fs", 1}}) {
        use(rendezvous);
        Job job = start_ranks(3, forever + "-z 1");
        ASSERT_TRUE(job[0].prints("step    2/"));
        job[victim].signal(SIGKILL);
        for (const int other : {1, 2}) expect_failure(job[(victim + other) % 3], format("rank %d was killed", victim));
    }
}

// The timeout holds from the start, so it is long enough for a busy machine, and the two jobs wait it out together.
TEST_F(Meeting, AStalledRankIsNamedAfterTheTimeout) {
    Job peer_stalls = start_ranks(3, forever + "--rank-timeout 3");
    use("fs");
    Job leader_stalls = start_ranks(2, forever + "--rank-timeout 3");
    ASSERT_TRUE(peer_stalls[0].prints("step    2/"));
    peer_stalls[2].signal(SIGSTOP);
    ASSERT_TRUE(leader_stalls[0].prints("step    2/"));
    leader_stalls[0].signal(SIGSTOP);
    for (const int rank : {0, 1}) expect_failure(peer_stalls[rank], "rank 2 stalled: the others waited 3 s");
    expect_failure(leader_stalls[1], "rank 0 stalled");
    peer_stalls[2].signal(SIGCONT);
    expect_failure(peer_stalls[2], "rank 2 stalled");
}

TEST_F(Meeting, ABuildWithoutNcclOrMpiTrainsAloneAndSaysWhatItLacks) {
    program = beside_tests("train_gpt2-alone");
    EXPECT_EQ(train_losses(train("-x 2 -z 1").out).size(), 2u);
    EXPECT_HAS(refusal("-pn 2 " + meeting), "this build has no NCCL");
    EXPECT_HAS(refusal("-pn 2 -pi mpi"), "this build has no MPI");
}

TEST_F(Meeting, TextRunsAreForOneDevice) {
    program = "llmx", data = "train --device cpu", shape = "";
    EXPECT_HAS(refusal("--text a.txt -o run -pn 2 " + meeting), "--text plans a run for one device");
}

}  // namespace
}  // namespace llmc::test
