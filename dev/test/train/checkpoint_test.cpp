// A run is not lost: exact resume, signals, damaged files, NaN, and what is kept.
#include "llmc/store/checkpoint.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "dev/test/train/trainer.h"
#include "llmc/formats/eval_file.h"
#include "llmc/formats/model_file.h"
#include "llmc/store/run_folder.h"

namespace llmc::test {
namespace {

namespace fs = std::filesystem;
using Steps = std::vector<int>;

struct Checkpoints : Trainer {
    Steps steps_in(const std::string& folder) const { return checkpoint_steps(dir / folder); }

    void copy_step(const std::string& from, int step, const std::string& to) const {
        fs::remove_all(dir / to);
        fs::create_directory(dir / to);
        std::vector<std::string> names = checkpoint_files(dir / from, step);
        names.push_back("main.log");
        for (const std::string& name : names) fs::copy(dir / (from + "/" + name), dir / (to + "/" + name));
    }

    void expect_same_end(const std::string& a, const std::string& b, int step) const {
        std::vector<std::string> names = checkpoint_files(dir / a, step);
        ASSERT_EQ(names.size(), 4u);
        names.push_back("main.log");
        for (const std::string& name : names) {
            if (contains(name, "manifest")) continue;  // it holds the flags
            EXPECT_TRUE(same(a + "/" + name, b + "/" + name)) << name;
        }
    }

    // Sends the signal once `marker` has appeared in the output, which is stdout and stderr together.
    Outcome interrupt(const std::string& flags, const std::string& marker, int signal) const {
        std::vector<std::string> words = command("train_gpt2", data + " " + shape + " " + flags);
        std::vector<char*> argv;
        for (std::string& word : words) argv.push_back(word.data());
        argv.push_back(nullptr);
        int ends[2];
        EXPECT_EQ(::pipe(ends), 0);
        const pid_t child = ::fork();
        if (child == 0) {
            ::dup2(ends[1], STDOUT_FILENO);
            ::dup2(ends[1], STDERR_FILENO);
            ::signal(signal, SIG_DFL);
            ::alarm(120);
            if (::chdir(dir.path().c_str()) == 0) ::execv(argv[0], argv.data());
            ::_exit(127);
        }
        ::close(ends[1]);
        std::string out;
        char piece[4096];
        bool sent = false;
        for (ssize_t got; (got = ::read(ends[0], piece, sizeof piece)) > 0;) {
            out.append(piece, got);
            if (!sent && contains(out, marker)) sent = ::kill(child, signal) == 0;
        }
        ::close(ends[0]);
        int status = 0;
        ::waitpid(child, &status, 0);
        return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, out, ""};
    }
};

// 150 steps cross both shards' ends, an epoch and the filling of the outlier windows. At this rate the loss barely
// falls, so some steps are above the mean and are skipped.
TEST_F(Checkpoints, ResumeIsExactFromEveryStep) {
    const std::string flags = "-x 150 -l 0.00003 -u 5 -q 0.1 -c 0.1 -v 7 -sl 0.3 -sg 0.8 ";
    const std::string unbroken = train(flags + "-n 1 -o whole").out;
    EXPECT_HAS(unbroken, "skipping update due to loss z-score of ");
    EXPECT_HAS(unbroken, "skipping update due to grad z-score of ");
    for (int step = 1; step <= 150 && !HasFailure(); step++) {
        SCOPED_TRACE(step);
        copy_step("whole", step, "cut");
        EXPECT_EQ(train_losses(train(flags + "-n 150 -o cut -y 1").out).size(), 150u - step);
        expect_same_end("whole", "cut", 150);
    }
}

TEST_F(Checkpoints, OtherShapesAndModesResumeExactlyWithNoFlags) {
    for (const std::string flags : {"--arch llama --channels 24 --heads 6 --kv-heads 2 --tied-head 0 --qkv-bias 1 -r 3",
                                    "--positions alibi --hidden 24 -d 30", "-a 1 -w 0 --beta2 0.99 --seed 7",
                                    "--optimizer muon --muon-ramp-steps 40 -b auto -d 30", "--data-order global -d 30",
                                    "--data-order mixed -d 30"}) {
        SCOPED_TRACE(flags);
        fs::remove_all(dir / "whole");
        const std::vector<double> losses = train_losses(train(flags + " -x 80 -n 10 -k wsd -q 0 -o whole").out);
        EXPECT_LT(losses.back(), losses.front() - 1);
        copy_step("whole", 20, "cut");
        const Outcome resumed = run(command("train_gpt2", "--resume " + dir / "cut"), "", "/");
        EXPECT_EQ(resumed.exit_code, 0) << resumed.err;
        EXPECT_FALSE(contains(resumed.err, "is now")) << resumed.err;
        expect_same_end("whole", "cut", 80);
    }
}

TEST_F(Checkpoints, MasterWeightsMayBeDroppedOrAddedAtResume) {
    const std::vector<double> losses = train_losses(train("-x 6 -n 3 -w 1 -o with").out);
    train("-x 6 -n 3 -w 0 -o without");
    for (const auto& [from, flag] : {std::pair{"with", "-w 0"}, {"without", "-w 1"}}) {
        copy_step(from, 3, "cut");
        EXPECT_EQ(train_losses(train(format("-x 6 -n 3 -y 1 -o cut %s", flag)).out),
                  std::vector<double>(losses.begin() + 3, losses.end()));
    }
}

TEST_F(Checkpoints, ABf16CheckpointResumesFromItsMasterWeights) {
    train("-x 6 -n 3 -o whole");
    copy_step("whole", 3, "cut");
    fs::remove(dir / "cut/manifest_00000003.json");
    write_model_file(dir / "cut/model_00000003.bin", open_model_file(dir / "whole/model_00000003.bin"), DType::BF16);
    train("-x 6 -n 3 -y 1 -o cut");
    expect_same_end("whole", "cut", 6);
}

TEST_F(Checkpoints, TheBf16BuildResumesExactlyAndTradesCheckpointsWithFp32) {
    program = fs::read_symlink("/proc/self/exe").parent_path() / "train_gpt2-emulator-BF16";
    const std::string flags = "-x 6 -n 3 -v 0 ";
    std::vector<double> losses;
    for (const std::string master : {"-w 0 ", "-w 1 "}) {
        SCOPED_TRACE(master);
        losses = train_losses(train(flags + master + "-o whole").out);
        EXPECT_EQ(open_model_file(dir / "whole/model_00000003.bin").dtype, DType::BF16);
        copy_step("whole", 3, "cut");
        train(flags + master + "-o cut -y 1");
        expect_same_end("whole", "cut", 6);
        copy_step("whole", 3, "cut");
        const char* other = master == "-w 0 " ? "-w 1 " : "-w 0 ";
        expect_near(train_losses(train(flags + other + "-o cut -y 1").out), {losses.begin() + 3, losses.end()}, 0.01);
    }
    const std::string bf16_program = std::exchange(program, "train_gpt2");
    copy_step("whole", 3, "cut");
    EXPECT_NEAR(train_losses(train(flags + "-x 4 -o cut -y 1").out).at(0), losses[3], 0.01);
    program = bf16_program;
    expect_near(train_losses(train(flags + "-o cut -y 1").out), {losses.begin() + 4, losses.end()}, 0.01);
}

TEST_F(Checkpoints, Fp8ResumesExactlyAndYieldsToADeviceWithoutIt) {
    program = fs::read_symlink("/proc/self/exe").parent_path() / "train_gpt2-emulator-BF16";
    const std::string flags = "-x 4 -n 2 -t 8 -d 32 -v 4 -m 1 -s 4 -g 4 ";
    const std::string with = train(flags + "--fp8 -o whole").out, without = train(flags).out;
    EXPECT_NE(train_losses(with), train_losses(without));
    EXPECT_EQ(val_losses(with).at(0), val_losses(without).at(0));  // validation is never in FP8
    copy_step("whole", 2, "cut");
    EXPECT_EQ(bare("--resume cut").exit_code, 0);
    expect_same_end("whole", "cut", 4);
    copy_step("whole", 2, "cut");
    EXPECT_HAS(bare("--resume cut --fp8=0").err, "--fp8 was 1 and is now 0");

    program = "train_gpt2";
    copy_step("whole", 2, "cut");
    EXPECT_HAS(bare("--resume cut --fp8").err, "error: --fp8: a CPU has no FP8");
    const Outcome on_cpu = bare("--resume cut");
    EXPECT_HAS(on_cpu.err, "going on without --fp8: a CPU has no FP8");
    EXPECT_NEAR(train_losses(on_cpu.out).at(0), train_losses(with).at(2), 0.01);
}

TEST_F(Checkpoints, Fp8KeepsTheScalesThatTrainedWeightsBeganWith) {
    train("-x 1 -n 1 -o base");
    program = fs::read_symlink("/proc/self/exe").parent_path() / "train_gpt2-emulator-BF16";
    shape = "-e base";
    const auto scales_in = [&](const char* run, int step) {
        return read_manifest(manifest_path(dir / run, step)).record.fp8_scales;
    };
    const std::vector<double> losses = train_losses(train("--lora 2 --fp8 -x 3 -n 1 -t 8 -v 0 -o whole").out);
    ASSERT_EQ(scales_in("whole", 3).size(), 1u);
    EXPECT_GT(scales_in("whole", 3)[0].mlp, 1);
    copy_step("whole", 1, "cut");
    EXPECT_EQ(bare("--resume cut").exit_code, 0);
    for (const std::string name : {"model_00000003.safetensors", "state_00000003_00000.bin"})
        EXPECT_TRUE(same("whole/" + name, "cut/" + name)) << name;

    // A run in FP8 whose manifest has no scales goes on without.
    copy_step("whole", 1, "cut");
    Manifest manifest = read_manifest(manifest_path(dir / "cut", 1));
    manifest.record.fp8_scales.clear();
    write_manifest(manifest_path(dir / "cut", 1), manifest);
    EXPECT_NE(train_losses(bare("--resume cut").out).at(0), losses.at(1));
    EXPECT_TRUE(scales_in("cut", 3).empty());
    EXPECT_HAS(refusal("--dpo --fp8"), "leave out --fp8");
}

TEST_F(Checkpoints, SignalsSaveAndExit) {
    struct Case {
        int signal;
        const char *flags, *marker;
    };
    for (const Case& c : {Case{SIGTERM, "", "step    3/"}, Case{SIGINT, "", "step    3/"},
                          Case{SIGUSR1, "-m 2000000000", "| output"},  // in the first validation
                          Case{SIGTERM, "-n 1 -nk 1", "Writing checkpoint at step 2"}}) {
        SCOPED_TRACE(c.marker);
        fs::remove_all(dir / "cut");
        const Outcome stopped = interrupt(format("-x 2000000000 -o cut %s", c.flags), c.marker, c.signal);
        EXPECT_EQ(stopped.exit_code, 128 + c.signal) << stopped.out;
        ASSERT_FALSE(steps_in("cut").empty());
        const int step = steps_in("cut").back();
        EXPECT_EQ(train_losses(stopped.out).size(), static_cast<size_t>(step));
        EXPECT_HAS(stopped.out, format("at step %d; --resume cut", step));
        train(format("-x %d -n 1000000 -o whole", step + 3));
        train(format("-x %d -n 1000000 -o cut -y 1", step + 3));
        expect_same_end("whole", "cut", step + 3);
    }
}

TEST_F(Checkpoints, ATimeLimitSavesAndExits) {
    EXPECT_HAS(train("-x 2000000000 --max-time 0.05s -o run").err, "stopped by --max-time");
    EXPECT_EQ(steps_in("run").size(), 1u);
}

TEST_F(Checkpoints, AResumedRunSavesAtItsEndWithoutAPeriod) {
    train("-x 3 -o log");
    EXPECT_EQ(steps_in("log"), Steps{});
    train("-x 3 --max-time 1e-9 -o run");
    ASSERT_EQ(steps_in("run"), Steps{0});
    EXPECT_EQ(bare("--resume run").exit_code, 0);
    train("-x 4 -o run -y 1");
    train("-x 5 -o run -y 1 -n 0");
    EXPECT_EQ(steps_in("run"), (Steps{0, 3, 4}));
}

TEST_F(Checkpoints, FlagsTypedBesideResumeAreFollowedOrAnswered) {
    write_eval_file(dir / "choices.bin", {{{1, 2}, {{3}, {9}, {20}, {30}}, 0}});
    train("-x 2 -n 2 -o run");
    EXPECT_HAS(bare("--resume run --out ./run/ --hellaswag-file choices.bin").out, "HellaSwag: ");
    EXPECT_HAS(bare("--resume run --out other").err, "name different folders");
    EXPECT_HAS(bare("--resume run -e other.bin").err, "-e other.bin is not read");
}

TEST_F(Checkpoints, AManifestEditedToABadBatchSizeIsRefused) {
    train("-x 2 -n 2 -o run");
    const std::string path = manifest_path(dir / "run", 2);
    Manifest manifest = read_manifest(path);
    for (const char* size : {"auto", "0"}) {
        manifest.record.settings["--batch-size"] = size;
        write_manifest(path, manifest);
        EXPECT_EQ(bare("--resume run").exit_code, 1) << size;
    }
}

TEST_F(Checkpoints, APathThatIsNotUtf8Resumes) {
    fs::copy(dir / "train_0.bin", dir / "caf\xe9.bin");
    train("-x 4 -n 2 -o whole -i caf\xe9.bin");
    copy_step("whole", 2, "cut");
    EXPECT_EQ(bare("--resume cut").exit_code, 0);
    expect_same_end("whole", "cut", 4);
}

TEST_F(Checkpoints, ResumePassesOverADamagedOne) {
    train("-x 6 -n 2 -o whole");
    for (const std::string name : {"model_00000004.bin", "state_00000004_00000.bin", "manifest_00000004.json"}) {
        for (const std::string damage : {"cut", "flip", "delete"}) {
            if (name[1] == 'a' && damage == "delete") continue;  // without a manifest, it is a checkpoint of llm.c's
            SCOPED_TRACE(damage + " " + name);
            fs::remove_all(dir / "cut");
            fs::copy(dir / "whole", dir / "cut");
            remove_checkpoint(dir / "cut", 6);
            std::string bytes = read_bytes(dir / ("cut/" + name));
            if (damage == "flip") bytes[name[1] == 'a' ? bytes.find("0.01") + 3 : 2000] ^= 2;
            write_bytes(dir / ("cut/" + name), damage == "cut" ? bytes.substr(0, bytes.size() - 9) : bytes);
            if (damage == "delete") fs::remove(dir / ("cut/" + name));
            const std::string err = train("-x 6 -n 2 -o cut -y 1").err;
            EXPECT_HAS(err, "passing over the checkpoint at step 4: ");
            EXPECT_HAS(err, name);
            EXPECT_HAS(err, "from step 2");
            expect_same_end("whole", "cut", 4);
            expect_same_end("whole", "cut", 6);
        }
    }
}

TEST_F(Checkpoints, ResumeRefusesWhatWouldLoseOrChangeTheRun) {
    train("-x 4 -n 2 -o run");
    const std::string log = read_bytes(dir / "run/main.log"), again = "-x 6 -o run -y 1 ";
    EXPECT_HAS(refusal(again + "-t 4"), "--seq-len was 5 and is now 4");
    EXPECT_HAS(refusal(again + "-i train_0.bin"), "not those it was trained on");
    EXPECT_HAS(refusal(again + "--optimizer muon"), "--optimizer was adamw and is now muon");
    EXPECT_HAS(refusal(again + "--data-order global"), "--data-order was llmc and is now global");
    EXPECT_HAS(refusal(again + "--layers 2"), "does not have this --layers");
    EXPECT_HAS(refusal(again + "-e llama:d12"), "does not have this --arch");
    write_shard(dir / "train_1.bin", walk(301, 7), 66);
    EXPECT_HAS(refusal(again), "train_1.bin has changed");
    write_shard(dir / "train_1.bin", walk(301, 2), 66);
    EXPECT_HAS(refusal(again + "-x 3"), "at step 4, past -x 3");
    {
        const RunFolder held(dir / "run");
        EXPECT_HAS(refusal(again), "another run is writing to run");
    }
    std::string manifest = read_bytes(dir / "run/manifest_00000004.json");
    manifest.replace(manifest.find("\"version\": 1"), 12, "\"version\": 99");
    write_bytes(dir / "run/manifest_00000004.json", manifest);
    EXPECT_HAS(refusal(again), "use a newer llmx");

    remove_checkpoint(dir / "run", 4);
    fs::resize_file(dir / "run/state_00000002_00000.bin", 5000);
    EXPECT_HAS(refusal(again), "no checkpoint in run can be resumed");
    EXPECT_EQ(read_bytes(dir / "run/main.log"), log);
}

TEST_F(Checkpoints, AChangedRateIsAnnounced) {
    train("-x 2 -n 2 -o run");
    EXPECT_HAS(train("-x 4 -o run -y 1 -l 0.5").err, "--learning-rate was 0.01 and is now 0.5");
}

TEST_F(Checkpoints, TheGlobalOrderGoesOnWithAnotherMicroBatch) {
    const std::vector<double> losses = train_losses(train("--data-order global -d 30 -x 60 -n 20 -o whole").out);
    copy_step("whole", 20, "cut");
    const Outcome resumed = train("-b 3 -d 30 -x 60 -o cut -y 1");
    EXPECT_HAS(resumed.err, "--batch-size was 2 and is now 3");
    expect_near(train_losses(resumed.out), {losses.begin() + 20, losses.end()}, 1e-5);
    EXPECT_HAS(refusal("-d 30 -x 60 -o cut -y 1 --seed 1"), "--seed was 42 and is now 1");
}

TEST_F(Checkpoints, AFreshRunSetsTheEarlierOneAside) {
    train("-x 6 -n 3 -o run");
    fs::copy(dir / "run", dir / "copy");
    refusal("-x 2 -o run -t 17");
    expect_same_end("copy", "run", 6);

    shape = "-e run";
    EXPECT_HAS(train("-x 2 -n 2 -o run").err, "run/previous_1");
    EXPECT_EQ(steps_in("run"), Steps{2});
    expect_same_end("copy", "run/previous_1", 6);
    EXPECT_EQ(lines_starting(read_bytes(dir / "run/main.log"), "s:").size(), 4u);
    EXPECT_HAS(train("-x 3 -o run -y 1").err, "from step 2");
}

TEST_F(Checkpoints, KeepsTheNewestAndTheMajorOnes) {
    train("-x 20 -n 2 -nk 2 -nm 6 -o a");
    EXPECT_EQ(steps_in("a"), (Steps{6, 12, 18, 20}));
    EXPECT_TRUE(checkpoint_files(dir / "a", 16).empty());
    train("-x 10 -n 4 -nk 1 -o b");
    EXPECT_EQ(steps_in("b"), (Steps{8, 10}));
    train("-x 3 -o c -y 1");
    EXPECT_EQ(steps_in("c"), Steps{});
}

TEST_F(Checkpoints, OneNanStepIsNeitherAppliedNorSaved) {
    write_nan_trap();
    shape = "-e trap.safetensors -i trap.bin";

    const std::string out = train("-x 20 -n 1 -o run").out;
    const std::vector<double> losses = train_losses(out);
    const auto is_nan = [](double loss) { return std::isnan(loss); };
    ASSERT_EQ(std::count_if(losses.begin(), losses.end(), is_nan), 1);
    const int bad = static_cast<int>(std::find_if(losses.begin(), losses.end(), is_nan) - losses.begin());
    ASSERT_TRUE(bad > 0 && bad < 18) << bad;
    EXPECT_HAS(out, "skipping update due to a loss or gradient that is not finite");
    EXPECT_FALSE(exists(format("run/DONE_%08d", bad + 1)));
    EXPECT_EQ(steps_in("run").size(), 19u);

    train(format("-x %d -n 1 -nk 1 -o short", bad + 1));
    EXPECT_TRUE(same(format("run/model_%08d.safetensors", bad), format("short/model_%08d.safetensors", bad + 1)));
    EXPECT_TRUE(exists(format("short/DONE_%08d", bad)));
}

TEST_F(Checkpoints, DivergenceIsAnErrorThatKeepsTheLastGoodOne) {
    train("-x 2 -n 1 -nk 1 -o run");
    for (const char* flags : {"-n 1", "-n 50"}) {
        const Outcome outcome = attempt(format("-x 100 -nk 1 -o run -y 1 -l 1e30 -c 1e30 %s", flags));
        EXPECT_EQ(outcome.exit_code, 1);
        EXPECT_HAS(outcome.err, "not finite");
        EXPECT_LT(train_losses(outcome.out).size(), 15u);
        EXPECT_EQ(steps_in("run"), Steps{2});
    }
}

// Never remake this folder: it stands for the checkpoints that users hold. A new format version adds another.
TEST_F(Checkpoints, FormatVersion1StillResumes) {
    fs::copy(project_path("dev/test/train/checkpoint_v1"), dir / "old");
    const Outcome resumed = bare("--resume old");
    EXPECT_EQ(resumed.exit_code, 0) << resumed.err;
    EXPECT_HAS(resumed.err, "from step 130");
    const std::string then = read_bytes(dir / "old/rest_of_stdout.txt");
    expect_near(train_losses(resumed.out), train_losses(then), 1e-4);
    expect_near(numbers(resumed.out, "step ", "("), numbers(then, "step ", "("), 0.011);  // z-scores, to two decimals
}

}  // namespace
}  // namespace llmc::test
