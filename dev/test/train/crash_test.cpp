// No finished checkpoint is lost to a kill at any moment, or to a failure of any file operation of a save.
// LLMX_CRASH_TESTS=all runs the long forms: 200 kills, and every kind of failure at every operation.
#include <set>

#include "dev/test/train/child.h"
#include "llmc/store/checkpoint.h"

namespace llmc::test {
namespace {

namespace fs = std::filesystem;

bool long_form() { return std::getenv("LLMX_CRASH_TESTS") && std::getenv("LLMX_CRASH_TESTS") == std::string("all"); }

struct Crashes : Ranked {
    const std::string cut = fs::canonical(dir.path()) / "cut";

    // Every checkpoint that claims to be finished must be whole. -1 if there is none.
    int newest_checkpoint() const {
        const std::vector<int> steps = checkpoint_steps(cut);
        for (const int step : steps) EXPECT_EQ(error_of([&] { inspect_checkpoint(cut, step); }), "");
        return steps.empty() ? -1 : steps.back();
    }

    void expect_same_end(int step) const {
        const std::vector<std::string> names = checkpoint_files(dir / "whole", step);
        EXPECT_GE(names.size(), 4u);
        for (const std::string& name : names) EXPECT_TRUE(same("whole/" + name, "cut/" + name)) << name;
        EXPECT_TRUE(same("whole/main.log", "cut/main.log"));
        EXPECT_EQ(matching_files(cut + "/.*partial"), std::vector<std::string>());
    }

    // Each run is killed once or more, at any time from its start to its end, and is then let finish.
    void kill_at_random(int ranks, int kills) {
        const std::string flags = "-x 12 -n 2 -nk 1 -v 5 -z 1 -y 1 -o ";
        const auto began = std::chrono::steady_clock::now();
        train_on(ranks, flags + "whole");
        const auto length = std::chrono::steady_clock::now() - began;
        std::mt19937 rng(ranks);
        int done = 0, runs = 0, in_a_save = 0;
        for (; done < kills && !HasFailure(); runs++) {
            fs::remove_all(cut);
            for (int attempt = 0, newest = -1; attempt < 3 && done < kills && newest < 12; attempt++) {
                Job job = start_ranks(ranks, flags + "cut");
                std::this_thread::sleep_for(length * (rng() % 1000) / 1000);
                const int finished =
                    std::max(newest, checkpoint_steps(cut).empty() ? -1 : checkpoint_steps(cut).back());
                const size_t first = rng();
                for (size_t i = 0; i < job.size(); i++) job[(first + i) % ranks].signal(SIGKILL);
                done += job[first % ranks].wait().exit_code == -SIGKILL;
                job.clear();
                in_a_save += !matching_files(cut + "/.*_0*partial").empty();
                newest = newest_checkpoint();
                EXPECT_GE(newest, finished);
            }
            train_on(ranks, flags + "cut");
            expect_same_end(12);
        }
        std::printf("%d kills in %d runs, %d of them within a file of a save\n", done, runs, in_a_save);
    }

    // From a checkpoint at step 2: one more save beside the training, the last one, and the pruning after each.
    const std::string two_saves = "-x 6 -n 2 -nk 1 -v 0 -y 1 -o ";
    void prepare_two_saves(int ranks) const {
        train_on(ranks, two_saves + "start -nk 0");
        for (const int step : {4, 6}) remove_checkpoint(dir / "start", step);
        train_on(ranks, two_saves + "whole");
    }
    // The last rank gets the fault. Returns its outcome, once the others have ended too.
    Outcome with_fault(int ranks, const std::string& fault) const {
        fs::remove_all(cut);
        fs::copy(dir / "start", cut);
        Job job;
        for (int rank = 0; rank + 1 < ranks; rank++) start_rank(job, rank, ranks, two_saves + cut);
        start_rank(job, ranks - 1, ranks, two_saves + cut,
                   "LD_PRELOAD=" + beside_tests("failing_files.so") + " FAULT_FOLDER=" + cut + " " + fault);
        for (Child& rank : job) EXPECT_EQ(rank.wait().exit_code == 0, job.back().wait().exit_code == 0) << fault;
        return job.back().wait();
    }

    // The short form takes the kinds in turn. Returns the names of the operations that were reached.
    std::set<std::string> fail_each_operation(int ranks) {
        prepare_two_saves(ranks);
        const std::string kinds[] = {"full", "kill", "error"};
        std::set<std::string> reached;
        int faults = 0;
        for (const char* thread : {"other", "main"}) {
            for (int turn = 0; !HasFailure(); turn++, faults++) {
                const std::string& kind = kinds[turn % 3];
                const Outcome outcome = with_fault(ranks, format("FAULT_THREAD=%s FAULT_KIND=%s FAULT_AT=%d", thread,
                                                                 kind.c_str(), long_form() ? turn / 3 : turn));
                const std::vector<std::string> fault = lines_starting(outcome.err, "fault: ");
                if (fault.empty()) break;
                SCOPED_TRACE(kind + " " + outcome.err);
                reached.insert(fault[0].substr(7, fault[0].find(" /") - 7));
                EXPECT_GE(newest_checkpoint(), outcome.exit_code == 0 ? 6 : 2);
                if (kind != "kill" && outcome.exit_code != 0) {
                    EXPECT_EQ(outcome.exit_code, 1);
                    const std::string error = outcome.err.substr(outcome.err.find("error: "));
                    EXPECT_HAS(error, cut);
                    EXPECT_HAS(error, kind == "full" ? "No space left on device" : "Input/output error");
                }
                train_on(ranks, two_saves + cut);
                expect_same_end(6);
            }
        }
        std::printf("%d faults\n", faults);
        return reached;
    }
};

TEST_F(Crashes, KillsOfOneRank) { kill_at_random(1, long_form() ? 200 : 30); }
TEST_F(Crashes, KillsOfTwoRanks) { kill_at_random(2, long_form() ? 200 : 10); }

TEST_F(Crashes, AFailureAtEveryFileOperationOfASave) {
    EXPECT_EQ(fail_each_operation(1),
              (std::set<std::string>{"close", "fsync", "open", "pread", "pwrite", "remove", "rename"}));
}

TEST_F(Crashes, AFailureInTheSaveOfAnotherRank) {
    if (long_form()) {
        EXPECT_EQ(fail_each_operation(2).count("rename"), 1u);
        return;
    }
    prepare_two_saves(2);
    EXPECT_HAS(with_fault(2, "FAULT_THREAD=other FAULT_KIND=full FAULT_AT=2").err, "rank 1: cannot write");
    EXPECT_EQ(checkpoint_steps(cut), std::vector<int>{2});
}

// What a power cut would find. A file's bytes need its own sync, and its name one of the folder.
TEST_F(Crashes, AllIsOnDiskBeforeTheDoneFileAndThatBeforeAnyPruning) {
    prepare_two_saves(1);
    std::string order;
    for (std::string line : lines_starting(with_fault(1, "FAULT_TRACE=1").err, "file: ")) {
        line.erase(line.find(cut), cut.size());
        if (contains(line, "fsync") || contains(line, "rename") || contains(line, "remove")) {
            order += line.substr(6, line.find_first_of("_", 6) - 6) + ", ";
        }
    }
    std::string one_save = "fsync /main.log, fsync /metrics.jsonl, ";
    for (const char* file : {"model", "state", "manifest", "DONE"})
        one_save += format("fsync /.%s, rename /%s, fsync , ", file, file);
    one_save += "remove /DONE, remove /model, remove /manifest, remove /state, ";
    EXPECT_EQ(order, one_save + one_save);
}

}  // namespace
}  // namespace llmc::test
