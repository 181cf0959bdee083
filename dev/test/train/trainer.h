// Runs the trainer as a user would, on data made for the test, and reads what it prints.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <random>
#include <sstream>

#include "dev/test/support/files.h"
#include "dev/test/support/process.h"
#include "llmc/base/error.h"
#include "llmc/formats/native_model.h"
#include "llmc/formats/shard.h"
#include "llmc/model/config.h"
#include "llmc/model/initial_weights.h"

namespace llmc::test {

#define EXPECT_HAS(text, part) EXPECT_PRED2(llmc::test::contains, text, part)

// One of our programs, with arguments separated by spaces.
inline std::vector<std::string> command(const std::string& program, const std::string& arguments) {
    std::vector<std::string> words = {program[0] == '/' ? program : project_path(program)};
    std::istringstream stream(arguments);
    for (std::string word; stream >> word;) words.push_back(word);
    return words;
}

inline std::vector<std::string> lines_starting(const std::string& text, const std::string& prefix) {
    std::vector<std::string> lines;
    std::istringstream stream(text);
    for (std::string line; std::getline(stream, line);) {
        if (line.rfind(prefix, 0) == 0) lines.push_back(line);
    }
    return lines;
}

// The number after `label` on each line that starts with `prefix`.
inline std::vector<double> numbers(const std::string& text, const std::string& prefix, const std::string& label) {
    std::vector<double> values;
    for (const std::string& line : lines_starting(text, prefix)) {
        values.push_back(std::stod(line.substr(line.find(label) + label.size())));
    }
    return values;
}
inline std::vector<double> train_losses(const std::string& out) { return numbers(out, "step ", "loss "); }
inline std::vector<double> val_losses(const std::string& out) { return numbers(out, "val loss", "loss "); }

inline void expect_near(const std::vector<double>& actual, const std::vector<double>& expected, double tolerance) {
    ASSERT_EQ(actual.size(), expected.size());
    ASSERT_FALSE(actual.empty());
    for (size_t i = 0; i < actual.size(); i++) EXPECT_NEAR(actual[i], expected[i], tolerance) << "at " << i;
}

inline void write_shard(const std::string& path, const std::vector<int>& ids, int vocab_size) {
    ShardWriter shard(path, vocab_size);
    shard.write(ids.data(), static_cast<int64_t>(ids.size()));
    shard.commit();
}

// Ids below 50 in which each is one or two above the last, so that there is something to learn.
inline std::vector<int> walk(int count, int seed) {
    std::mt19937 rng(seed);
    std::vector<int> ids(count);
    for (int i = 1; i < count; i++) ids[i] = static_cast<int>((ids[i - 1] + 1 + rng() % 2) % 50);
    return ids;
}

// A folder with two training shards of unequal length and one for validation, and a tiny model to train in it.
struct Trainer : testing::Test {
    const TempDir dir;
    std::string program = "train_gpt2";
    std::string data = "-i train_*.bin -j val.bin -b 2 -t 5 -m 2 -s 0 -l 0.01 --threads 1";
    std::string shape = "--layers 1 --channels 16 --heads 2 --context 16 --vocab-size 66";

    Trainer() {
        write_shard(dir / "train_0.bin", walk(1001, 1), 66);
        write_shard(dir / "train_1.bin", walk(301, 2), 66);
        write_shard(dir / "val.bin", walk(200, 3), 66);
    }

    Outcome bare(const std::string& flags) const { return run(command(program, flags), "", dir.path()); }
    Outcome attempt(const std::string& flags) const { return bare(data + " " + shape + " " + flags); }
    Outcome train(const std::string& flags) const {
        Outcome outcome = attempt(flags);
        EXPECT_EQ(outcome.exit_code, 0) << flags << "\n" << outcome.err;
        return outcome;
    }
    // The message of a run that must fail before its first step.
    std::string refusal(const std::string& flags) const {
        const Outcome outcome = attempt(flags);
        EXPECT_EQ(outcome.exit_code, 1) << flags;
        EXPECT_TRUE(train_losses(outcome.out).empty()) << flags;
        EXPECT_EQ(lines_starting(outcome.err, "error: ").size(), 1u) << flags << "\n" << outcome.err;
        return outcome.err;
    }

    // trap.safetensors and trap.bin: token 60 has an embedding that overflows the first norm, and occurs once.
    void write_nan_trap() const {
        device::open();
        ModelConfig config = gpt2_config(16, 66, 1, 2, 16);
        config.tied_head = false;
        Model model(config);
        initialize_weights(model);
        const std::vector<float> huge(16, 3e38f);
        model.params.write(60 * 16, huge.data(), 16);
        OutputFile file(dir / "trap.safetensors");
        write_native_model(file, weights_of(model));
        file.commit();
        std::vector<int> ids = walk(201, 1);
        ids[43] = 60;
        write_shard(dir / "trap.bin", ids, 66);
    }

    bool exists(const std::string& name) const { return std::filesystem::exists(dir / name); }
    bool same(const std::string& a, const std::string& b) const { return read_bytes(dir / a) == read_bytes(dir / b); }
};

}  // namespace llmc::test
