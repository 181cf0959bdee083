// Files as the first release, 0.1.0, wrote them: one of each format's version. Users hold such files, so never write
// these again; a new version of a format gets a new file beside them. Checkpoints are in dev/test/train/checkpoint_v1*.
#include <filesystem>

#include "dev/test/text/samples.h"
#include "llmc/formats/shard.h"
#include "llmc/io/json.h"

namespace llmc::test {
namespace {

std::string released(const std::string& name) { return project_path("dev/test/text/released/" + name); }

std::string llmx(std::vector<std::string> words) {
    words.insert(words.begin(), project_path("llmx-cpu"));
    const Outcome outcome = run(words);
    EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
    return outcome.out;
}

// The tokenizers have no merges, so an id is a byte, in GPT-2's order: from '!', and later the control characters and
// the space. They end with the end-of-text token, shown here as '$'. Prompts are shown in brackets.
std::string text_of(const ShardReader& shard, int first_id) {
    std::vector<int> ids(shard.size());
    shard.read_marked(0, shard.size(), ids.data());
    std::string text;
    bool in_prompt = false;
    for (const int marked : ids) {
        if (is_prompt(marked) != in_prompt) text += in_prompt ? ']' : '[';
        in_prompt = is_prompt(marked);
        const int id = without_mark(marked) - first_id;
        text += static_cast<char>(id == 256 ? '$' : id >= 188 ? id - 188 : id + '!');
    }
    return text;
}

// Versions 101 and 107. The wide one's tokenizer has 65,536 other tokens before the bytes.
TEST(ReleasedFiles, ShardsWithPromptsKeepTheirIdsAndMarks) {
    for (const auto& [name, first_id] : {std::pair{"prompts_101.bin", 0}, {"prompts_107.bin", 65536}}) {
        const ShardReader shard(released(name));
        EXPECT_EQ(shard.bytes_per_token(), first_id == 0 ? 2 : 4);
        EXPECT_EQ(shard.separator(), first_id + 256);
        EXPECT_EQ(text_of(shard, first_id), "$[Ebb?] Low tide.$[And flood?] High.") << name;
    }
}

// llmx.config version 1. Between them the two have each value of every choice but learned positions, which
// checkpoint_v1 has, and the Llama has a value other than the default in every field. The losses are the release's own.
TEST(ReleasedFiles, ModelsComputeWhatTheyDid) {
    const TempDir dir;
    write_bytes(dir / "text", "The boats leave the mud on a low tide. Low tide leaves");
    for (const auto& [name, loss] : {std::pair{"llama.safetensors", 4.889922}, {"alibi.safetensors", 4.711858}}) {
        const auto with_model = [&, model = released(name)](std::vector<std::string> words) {
            words.insert(words.end(), {"--model", model, "--tokenizer", released("prepared")});
            return llmx(words);
        };
        EXPECT_EQ(with_model({"generate", "--prompt", "Low tide", "--max-tokens", "29", "--temperature", "0"}),
                  " leaves the boats on the mud.");
        const Json score = Json::parse(with_model({"eval", "--text", dir / "text", "--json"}), "eval's output");
        EXPECT_NEAR(score.at("loss").number(), loss, 1e-5) << name;
    }
}

// prepared.json version 1, which marks a folder as one whose tokenizer goes with its shards, and as ours to replace.
TEST(ReleasedFiles, APreparedFolderTrainsAndCanBePreparedAgain) {
    const TempDir dir;
    const std::string data = dir / "data";
    std::filesystem::copy(released("prepared"), data);
    std::string text = "$";
    for (int line = 0; line < 40; line++) text += "Low tide leaves the boats on the mud.\n";
    EXPECT_EQ(text_of(ShardReader(data + "/val_000000.bin"), 0) + text_of(ShardReader(data + "/train_000000.bin"), 0),
              text);

    const std::string printed =
        llmx({"train", "--data", data, "--model", released("llama.safetensors"), "--out", dir / "run", "-b", "1", "-t",
              "48", "-x", "1", "-s", "0", "--threads", "1", "--data-order", "global"});
    const auto figure = [&](const std::string& label) {
        return std::stod(printed.substr(printed.find(label) + label.size()));
    };
    EXPECT_NEAR(figure("val loss "), 0.179742, 1e-5);
    EXPECT_NEAR(figure("| loss "), 0.042526, 1e-5);
    EXPECT_EQ(Tokenizer::load(dir / "run").fingerprint(), 0x8ef0c3cf0b679f95U);  // as prepared.json has it

    write_bytes(dir / "text", "High tide lifts them.");
    const Outcome again =
        run({project_path("llmx"), "prepare", dir / "text", "--vocab-size", "257", "--val-tokens", "0", "--out", data});
    ASSERT_EQ(again.exit_code, 0) << again.err;
    EXPECT_EQ(text_of(ShardReader(data + "/train_000000.bin"), 0), "$High tide lifts them.");
}

}  // namespace
}  // namespace llmc::test
