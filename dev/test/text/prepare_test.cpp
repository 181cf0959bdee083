// Reading text as people save it, `prepare`, and the two commands.
#include "llmc/data/prepare.h"

#include <zlib.h>
#include <zstd.h>

#include <filesystem>
#include <map>
#include <random>
#include <set>

#include "dev/test/text/samples.h"
#include "llmc/data/prepared_folder.h"
#include "llmc/formats/eval_file.h"
#include "llmc/formats/shard.h"

namespace llmc::test {
namespace {

using namespace std::string_literals;
using Documents = std::vector<std::string>;

std::string gzip(const std::string& text) {
    const TempDir dir;
    gzFile file = gzopen((dir / "x").c_str(), "wb1");
    gzwrite(file, text.data(), text.size());
    gzclose(file);
    return read_bytes(dir / "x");
}

std::string zstd(const std::string& text) {
    std::string packed(ZSTD_compressBound(text.size()), '\0');
    packed.resize(ZSTD_compress(packed.data(), packed.size(), text.data(), text.size(), 1));
    return packed;
}

std::string read_as_text(const std::string& bytes, const TextOptions& options = {}) {
    const TempDir dir;
    write_bytes(dir / "mon texte é.txt", bytes);
    return read_text(dir / "mon texte é.txt", options);
}

TEST(TextInput, ReadsEveryUsualFormAsTheCleanOne) {
    const std::string clean = "é€\nb\n";
    for (const std::string& saved :
         {clean, "\xEF\xBB\xBFé€\r\nb\r\n"s, "é€\rb\r"s, "\xFF\xFE\xE9\0\xAC\x20\r\0\n\0b\0\n\0"s,
          "\xFE\xFF\0\xE9\x20\xAC\0\n\0b\0\n"s, gzip("é€\r") + gzip("\nb\n"), zstd("é€") + zstd("\nb\n")}) {
        EXPECT_EQ(read_as_text(saved), clean);
    }
    EXPECT_EQ(read_as_text("\xE9\x80\r\nb\r\n", {"windows-1252"}), clean);
    EXPECT_EQ(read_as_text("\xEF\xBB\xBF\xFF\r\n", {"", true}), "\xEF\xBB\xBF\xFF\r\n");
    EXPECT_EQ(read_as_text("a stray \0 is kept"s), "a stray \0 is kept"s);
}

TEST(TextInput, JoinsWhatABlockEdgeSplits) {
    for (const size_t before : {1, 2, 3, 4, 5}) {
        const std::string start((1 << 20) - before, 'x');
        EXPECT_TRUE(read_as_text(start + "\r\n😀\r\n") == start + "\n😀\n");
        EXPECT_TRUE(read_as_text(zstd(start + "😀\r\n")) == start + "😀\n");
    }
    const std::string block(1 << 20, 'x');
    EXPECT_TRUE(read_as_text(gzip(block)) == block);
    EXPECT_TRUE(read_as_text(zstd(block)) == block);
}

TEST(TextInput, NamesTheCause) {
    const std::string text = awkward_text(1, 500), gz = gzip(text), zst = zstd(text);
    const std::pair<std::string, const char*> cases[] = {
        {"one\r\ncaf\xE9 au lait", "line 2 is not UTF-8 (byte 0xE9)"},
        {"caf\xE9", "--encoding windows-1252"},
        {"a\0b\0"s, "--encoding utf-16le"},
        {"\xFF\xFE\x61\0\x62"s, "is not UTF-16LE"},
        {"%PDF-1.7", "is a PDF, not text"},
        {gz.substr(0, gz.size() - 1), "cut short"},
        {zst.substr(0, zst.size() - 1), "cut short"},
        {gz + "junk", "damaged gzip"},
    };
    for (const auto& bad : cases) EXPECT_REFUSED(read_as_text(bad.first), bad.second);
    EXPECT_REFUSED(read_as_text("a", {"klingon"}), "--encoding klingon is not known");
}

TEST(TextInput, WarnsWhenTheNamedEncodingWouldGarbleUtf8) {
    const auto warns = [](const std::string& bytes, const char* encoding) {
        ::testing::internal::CaptureStderr();
        read_as_text(bytes, {encoding});
        return contains(::testing::internal::GetCapturedStderr(), "mon texte é.txt looks like UTF-8");
    };
    EXPECT_TRUE(warns("café", "windows-1252"));
    EXPECT_FALSE(warns("caf\xE9 \xC3\xA9", "windows-1252"));
    EXPECT_FALSE(warns("cafe", "windows-1252"));
    EXPECT_FALSE(
        warns("\xEF\xBB\xBF"
              "café",
              "windows-1252"));
    EXPECT_FALSE(warns("café", "utf-8"));
}

class Prepare : public ::testing::Test {
  protected:
    Prepare() {
        tokenizer.save_bin(options.tokenizer = dir / "t.bin");
        options.out = dir / "out";
    }

    void give(const std::string& name, const std::string& bytes) {
        write_bytes(dir / name, bytes);
        options.inputs = {dir / name};
    }

    static std::vector<int> ids_of(const Prepared& result) {
        std::vector<int> ids;
        for (const auto& paths : {result.val_shards, result.train_shards}) {
            for (const std::string& path : paths) {
                const ShardReader shard(path);
                ids.resize(ids.size() + shard.size());
                shard.read(0, shard.size(), &*(ids.end() - shard.size()));
            }
        }
        return ids;
    }

    Documents documents() {
        Documents found;
        for (const int id : ids_of(prepare(options))) {
            if (id == tokenizer.end_of_text()) {
                found.emplace_back();
            } else {
                found.at(found.size() - 1) += tokenizer.token_bytes(id);
            }
        }
        return found;
    }

    std::map<std::string, std::string> output() const {
        std::map<std::string, std::string> files;
        for (const auto& entry : std::filesystem::directory_iterator(options.out)) {
            files[entry.path().filename()] = entry.is_directory() ? "" : read_bytes(entry.path());
        }
        return files;
    }

    const TempDir dir;
    const Tokenizer tokenizer = small_tokenizer();
    PrepareOptions options;
};

TEST_F(Prepare, SplitsDocumentsAsAsked) {
    give("a.txt", "a\nb\n\n\nc <|endoftext|>\n\n");
    EXPECT_EQ(documents(), (Documents{"a\nb\n\n", "\nc <|endoftext|>\n\n"}));
    options.split = DocumentSplit::kLine;
    EXPECT_EQ(documents(), (Documents{"a\n", "b\n", "c <|endoftext|>\n"}));
    options.split = DocumentSplit::kFile;
    EXPECT_EQ(documents(), (Documents{"a\nb\n\n\nc <|endoftext|>\n\n"}));

    const std::string to_the_edge = std::string((1 << 20) - 1, 'x') + "\n\n";
    give("a.txt", to_the_edge + "y");
    options.split = DocumentSplit::kBlankLine;
    EXPECT_TRUE(documents() == (Documents{to_the_edge, "y"}));
}

TEST_F(Prepare, ReadsAFolderInOrderWithoutItsOwnOutput) {
    make_directories(dir / "in/b");
    make_directories(dir / "in/.git");
    write_bytes(dir / "in/c.txt", "four");
    write_bytes(dir / "in/b/rows.jsonl.zst", zstd("\n{\"text\": \"two\"}\r\n  \r\n{\"text\": \"three\"}"));
    write_bytes(dir / "in/a.txt.gz", gzip("one\n\nmore"));
    write_bytes(dir / "in/image.png", "\x89PNG\r\n\x1a\n\0\0\0\r"s);
    write_bytes(dir / "in/.git/config", "hidden");
    options.inputs = {dir / "in"};
    options.out = dir / "in/out";
    options.val_tokens = 0;
    for (int run = 0; run < 2; run++) EXPECT_EQ(documents(), (Documents{"one\n\nmore", "two", "three", "four"}));
}

TEST_F(Prepare, JsonLinesErrorsGiveTheFirstBadLine) {
    std::string rows;
    while (rows.size() < 2'500'000) rows += "{\"content\": \"" + std::string(986, 'x') + "\"}\n";
    give("rows.jsonl", rows + "\n{\"content\": 3}\n" + rows + "{\n");
    options.threads = 4;
    EXPECT_REFUSED(prepare(options), "rows.jsonl line 1 has no \"text\" (it has: content). --field");
    options.field = "content";
    EXPECT_REFUSED(prepare(options), "rows.jsonl line 2498: content is 3; expected a string");
    EXPECT_FALSE(path_exists(options.out));
}

TEST_F(Prepare, GivesTheSameFilesOnAnyNumberOfThreads) {
    const std::string text = awkward_text(2, 1'200'000);
    give("a.txt", text);
    options.split = DocumentSplit::kFile;
    options.tokenizer.clear();
    options.vocab_size = 500;
    options.threads = 1;
    const Prepared result = prepare(options);
    const auto on_one = output();
    options.threads = 5;
    prepare(options);
    EXPECT_TRUE(output() == on_one);

    std::vector<int> expected = Tokenizer::load(options.out).encode(text);
    expected.insert(expected.begin(), 499);
    EXPECT_TRUE(ids_of(result) == expected);
    EXPECT_EQ(result.val_tokens, static_cast<int64_t>(expected.size()) / 20);
}

TEST_F(Prepare, SizesTheShardsAndLeavesNoStaleOnes) {
    give("a.txt", std::string(999, 'x'));
    options.shard_tokens = 300;
    Prepared result = prepare(options);
    EXPECT_EQ(result.val_tokens, 100);
    ASSERT_EQ(result.train_shards.size(), 3u);
    for (const std::string& path : result.train_shards) EXPECT_EQ(ShardReader(path).size(), 300);

    write_bytes(dir / "out/notes.txt", "mine");
    options.shard_tokens = 1000;
    options.val_tokens = 0;
    result = prepare(options);
    Documents names;
    for (const auto& file : output()) names.push_back(file.first);
    EXPECT_EQ(names, (Documents{"gpt2_tokenizer.bin", "notes.txt", "prepared.json", "tokenizer.json",
                                "tokenizer_config.json", "train_000000.bin"}));
}

// Each file has a letter of its own, so a token tells where it came from.
TEST_F(Prepare, ValidationTakesEachFilesShareAndLosesNoToken) {
    std::mt19937 rng(1);
    for (int trial = 0; trial < 12; trial++) {
        SCOPED_TRACE(trial);
        const TempDir in;
        const bool pairs = trial % 3 == 2;
        const int files = 2 + static_cast<int>(rng() % 5);
        for (int file = 0; file < files; file++) {
            std::string text;
            for (int rows = 40 + static_cast<int>(rng() % 400); rows > 0; rows--) {
                const std::string body(1 + rng() % 9, static_cast<char>('U' + file));
                text += pairs ? R"({"prompt": "??", "completion": ")" + body + "!\"}\n" : body + "\n";
            }
            write_bytes(in / format("%d.%s", file, pairs ? "jsonl" : "txt"), text);
        }
        options.inputs = {in.path()};
        options.split = trial % 3 == 1 ? DocumentSplit::kLine : DocumentSplit::kAuto;
        options.shard_tokens = trial % 2 == 0 ? 100'000 : 700;  // some of the small shards are all validation
        options.val_tokens = 0;
        const std::vector<int> all = ids_of(prepare(options));
        options.val_tokens = static_cast<int64_t>(all.size()) / (2 + trial / 2);
        const Prepared result = prepare(options);
        const std::vector<int> dealt = ids_of(result);

        EXPECT_TRUE(std::multiset<int>(all.begin(), all.end()) == std::multiset<int>(dealt.begin(), dealt.end()));
        EXPECT_EQ(matching_files(dir / "out/train_*.bin"), result.train_shards);
        EXPECT_GE(result.val_tokens, options.val_tokens);
        EXPECT_LE(result.val_tokens, options.val_tokens + result.longest_pair);
        for (int file = 0; file < files; file++) {
            const int id = tokenizer.encode(std::string(1, static_cast<char>('U' + file))).at(0);
            const auto held = static_cast<double>(std::count(dealt.begin(), dealt.begin() + result.val_tokens, id));
            const auto whole = static_cast<double>(std::count(all.begin(), all.end(), id));
            EXPECT_NEAR(held * (2 + std::floor(trial / 2.0)) / whole, 1, 0.4) << "file " << file;
        }
        for (size_t at = 1; pairs && at < dealt.size(); at++) {
            const bool ends_example = tokenizer.token_bytes(dealt[at - 1]) == "!";
            ASSERT_EQ(dealt[at] == tokenizer.end_of_text(), ends_example) << at;
        }
        for (const std::string& path : pairs ? matching_files(dir / "out/*_0*.bin") : Documents{}) {
            int opening[2];
            ShardReader(path).read_marked(0, 2, opening);
            EXPECT_TRUE(opening[0] == tokenizer.end_of_text() && is_prompt(opening[1])) << path;
        }
    }
}

TEST_F(Prepare, ValidationTakesWholeSmallFilesFromAllOverAFolder) {
    make_directories(dir / "in");
    for (int file = 0; file < 2000; file++)
        write_bytes(dir / format("in/%04d.txt", file), std::string(4, 'U' + file / 400));
    options.inputs = {dir / "in"};
    const Prepared result = prepare(options);
    ASSERT_EQ(result.val_tokens, 1000);
    const std::vector<int> ids = ids_of(result);
    const std::string held = tokenizer.decode({ids.begin(), ids.begin() + 1000});
    for (const char letter : "UVWXY"s) EXPECT_NEAR(std::count(held.begin(), held.end(), letter), 160, 30) << letter;
    for (size_t at = 0; at < ids.size(); at += 5) ASSERT_EQ(ids[at], tokenizer.end_of_text()) << at;
}

TEST_F(Prepare, AFailureLosesNothing) {
    give("a.txt", "some good text, long enough to hold some out");
    prepare(options);
    const auto before = output();
    options.shard_tokens = 100'000;
    options.val_tokens = 10;
    give("b.txt", std::string(3 << 20, 'x') + " caf\xE9");
    EXPECT_REFUSED(prepare(options), "not UTF-8");
    give("b.txt", "short");
    EXPECT_REFUSED(prepare(options), "--val-tokens 10 leaves nothing");
    give("b.txt", "");
    EXPECT_REFUSED(prepare(options), "there is no text in");
    {
        const PreparedFolder another(options.out, false);
        EXPECT_REFUSED(prepare(options), "another prepare is writing");
    }
    EXPECT_TRUE(output() == before);
}

// A commit is four moves here. Stop after each, as a kill would, then fail another prepare.
TEST_F(Prepare, AnInterruptedCommitIsUndoneOrWhole) {
    give("empty.txt", "");
    const Documents names = {"train_000000.bin", "prepared.json"};
    const auto text_of = [](const char* age) {
        return format(R"({"format_version": 1, "tokenizer_fingerprint": "%s", "train_shards": 1})", age);
    };
    for (int moves = 0; moves <= 4; moves++) {
        const std::string out = options.out = dir / std::to_string(moves);
        make_directories(out + "/.preparing");
        make_directories(out + "/.replaced");
        for (const std::string& name : names) {
            write_bytes(out + "/" + name, text_of("old"));
            write_bytes(out + "/.preparing/" + name, text_of("new"));
        }
        for (int move = 0; move < moves; move++) {
            const std::string& name = names[move % 2];
            std::filesystem::rename(out + (move < 2 ? "/" : "/.preparing/") + name,
                                    out + (move < 2 ? "/.replaced/" : "/") + name);
        }
        EXPECT_REFUSED(prepare(options), "there is no text");
        const std::string age = text_of(moves < 4 ? "old" : "new");
        EXPECT_EQ(output(), (std::map<std::string, std::string>{{names[0], age}, {names[1], age}})) << moves;
    }
}

TEST_F(Prepare, LeavesOtherPeoplesFilesAlone) {
    give("a.txt", "some text");
    make_directories(options.out);
    for (const char* name : {"train_mine.bin", "train_000000.bin", "tokenizer.json"}) {
        write_bytes(join_path(options.out, name), "mine");
        EXPECT_REFUSED(prepare(options), name + " was not written by"s);
        EXPECT_EQ(output(), (std::map<std::string, std::string>{{name, "mine"}}));
        std::filesystem::remove(join_path(options.out, name));
    }
}

TEST_F(Prepare, TokenizeCommandIsByteExact) {
    const auto tokenize = [&](const std::string& input, Documents flags) {
        flags.insert(flags.begin(), {project_path("llmx"), "tokenize", "--tokenizer", options.tokenizer});
        return run(flags, input);
    };
    EXPECT_EQ(tokenize("#$", {}).out, "2 3\n");
    EXPECT_EQ(tokenize("", {}).out, "\n");
    EXPECT_EQ(tokenize("<|endoftext|>", {"--special"}).out, "399\n");
    const std::string bytes = "\xEF\xBB\xBF a\r\n\0\xFF"s + awkward_text(3, 1000);
    EXPECT_EQ(tokenize(tokenize(bytes, {}).out, {"--decode"}).out, bytes);
    EXPECT_EQ(tokenize("[2, 3]\r\n", {"--decode"}).out, "#$");
    for (const char* bad : {"400", "-1", "2x", "99999999999"}) {
        const Outcome outcome = tokenize(bad, {"--decode"});
        EXPECT_EQ(outcome.exit_code, 1);
        EXPECT_PRED2(contains, outcome.err, "stdin: \""s + bad + "\" is not a token id from 0 to 399");
    }
}

TEST_F(Prepare, CommandWritesHellaSwagWithOrWithoutItsFlag) {
    write_bytes(dir / "h.jsonl", R"({"ctx": "A man", "endings": ["a", "b", "c", "the end"], "label": "3"})");
    for (Documents command : {Documents{"--hellaswag", dir / "h.jsonl"}, Documents{dir / "h.jsonl"}}) {
        const TempDir out;
        command.insert(command.begin(),
                       {project_path("llmx"), "prepare", "--tokenizer", options.tokenizer, "--out", out.path()});
        ASSERT_EQ(run(command).err, "");
        const EvalExample example = read_eval_file(out / "hellaswag_val.bin").at(0);
        EXPECT_EQ(tokenizer.decode(example.context), "A man");
        EXPECT_EQ(tokenizer.decode(example.endings[example.label]), " the end");
    }
}

}  // namespace
}  // namespace llmc::test
