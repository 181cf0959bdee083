// The tokenizer and its files. dev/test/python/test_tokenizer.py compares its ids with tiktoken's and tokenizers'.
#include <algorithm>
#include <map>
#include <utility>

#include "dev/test/text/samples.h"
#include "llmc/io/file.h"
#include "llmc/io/json.h"
#include "llmc/io/utf8.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/text/bpe.h"
#include "llmc/text/encoder.h"
#include "llmc/text/nfc.h"

namespace llmc::test {
namespace {

using Ids = std::vector<int>;
using Words = std::vector<std::string>;

Words words_of(std::string_view text, const std::vector<std::string_view>& patterns) {
    Words words;
    Splitter({patterns.begin(), patterns.end()}, "test").for_each_word(text, [&](auto word) {
        words.emplace_back(word);
    });
    return words;
}

TEST(Splitter, FollowsEachFamilysPattern) {
    const char* text = "I'LL pay  1234.\n\n\n(it's)";
    EXPECT_EQ(words_of(text, {kGpt2Pattern}),
              (Words{"I", "'", "LL", " pay", " ", " 1234", ".", "\n\n", "\n", "(", "it", "'s", ")"}));
    EXPECT_EQ(words_of(text, {kLlama3Pattern}),
              (Words{"I", "'LL", " pay", " ", " ", "123", "4", ".\n\n\n", "(it", "'s", ")"}));
    EXPECT_EQ(words_of("a  12", {kQwen2Pattern}), (Words{"a", " ", " ", "1", "2"}));
    EXPECT_EQ(words_of("a  12", {kDigitPattern, kGpt2Pattern}), (Words{"a", "  ", "1", "2"}));
}

TEST(Splitter, GivesOtherPatternsToPcre2) {
    if (!can_match_regex()) GTEST_SKIP() << "built without PCRE2";
    EXPECT_EQ(words_of("camelCase HTTPServer 12", {kTekkenPattern}),
              (Words{"camel", "Case", " HTTPServer", " ", "1", "2"}));
    EXPECT_EQ(words_of("ab12\xFF\xE4\xBDé3", {"[0-9]+"}), (Words{"ab", "12", "\xFF", "\xE4", "\xBD", "é", "3"}));
    // Written in a group, our own patterns have no scanner.
    const std::string text = awkward_text(3, 5000) + "a\u180e\u180eb \u180e";
    for (const std::string_view pattern : {kGpt2Pattern, kLlama3Pattern, kQwen2Pattern}) {
        EXPECT_EQ(words_of(text, {"(?:" + std::string(pattern) + ")"}), words_of(text, {pattern}));
    }
    for (const char* pattern : {"\\w+", "a\\b", "\\h", "\\xE9", "[a[b]]", "[[:alpha:]]", "[a-z&&b]", "(?i)a", "(?m:.)",
                                "(*UCP)a", "a{,2}", "a{1,2}+", "a{2}?", "(a)\\1"}) {
        EXPECT_REFUSED(words_of("", {pattern}), "PCRE2 may read otherwise");
    }
    for (const char* pattern : {"(a", "[a", "a\\", "\\p{", "\\u12", "\\p{Alpha}", "\xFF"}) {
        EXPECT_REFUSED(words_of("", {pattern}), "Split pattern");
    }
    EXPECT_REFUSED(words_of("", {"a|(?=b)"}), "can match no text");
    EXPECT_REFUSED(words_of(std::string(40, 'a') + "!b", {"(?:a+)+b"}), "fails at \"aaa");
}

// Merges in a shuffled order, so that one can make a pair that is earlier than itself.
TEST(Bpe, AgreesWithTheDefinitionOnShortAndLongWords) {
    std::mt19937 random(1);
    for (int round = 0; round < 20; round++) {
        Words tokens = {"a", "b"};
        for (size_t i = 0; tokens[i].size() < 4; i++) tokens.insert(tokens.end(), {tokens[i] + "a", tokens[i] + "b"});
        const auto id_of = [&](const std::string& token) {
            return static_cast<int>(std::find(tokens.begin(), tokens.end(), token) - tokens.begin());
        };
        std::vector<Merge> merges;
        for (const std::string& token : tokens) {
            for (size_t cut = 1; cut < token.size(); cut++)
                merges.push_back({id_of(token.substr(0, cut)), id_of(token.substr(cut))});
        }
        std::shuffle(merges.begin(), merges.end(), random);
        Bpe bpe(tokens, merges.size());
        for (const Merge& merge : merges) bpe.add(merge, id_of(tokens[merge.left] + tokens[merge.right]));

        for (const int length : {9, 128, 129, 300}) {
            std::string word;
            Ids expected, ids;
            while (static_cast<int>(word.size()) < length) word += tokens[expected.emplace_back(random() % 2)];
            for (size_t rank = 0; rank < merges.size();) {
                const Ids pair = {merges[rank].left, merges[rank].right};
                const auto at = std::search(expected.begin(), expected.end(), pair.begin(), pair.end());
                rank = at == expected.end() ? rank + 1 : 0;
                if (rank == 0) *expected.erase(at) = id_of(tokens[pair[0]] + tokens[pair[1]]);
            }
            bpe.encode(word, ids);
            EXPECT_EQ(ids, expected) << word;
        }
    }
}

TEST(Tokenizer, AnyBytesRoundTrip) {
    const Tokenizer tokenizer = small_tokenizer();
    std::mt19937 random(2);
    std::string noise(1 << 20, '\0');
    for (char& byte : noise) byte = static_cast<char>(random());
    for (const std::string& text : {std::string(), noise, std::string(1 << 20, 'a'), std::string(1 << 20, '\n'),
                                    std::string(6 << 20, '\x80'), awkward_text(3, 5000) + "\xF0\x9F"}) {
        EXPECT_TRUE(tokenizer.decode(tokenizer.encode(text)) == text) << quote(text);
    }
}

TEST(Tokenizer, SpecialTokensAreTextUnlessAskedFor) {
    const Tokenizer tokenizer = small_tokenizer();
    EXPECT_EQ(tokenizer.encode("!<|endoftext|>!", SpecialTokens::kRecognise), (Ids{0, 399, 0}));
    const Ids plain = tokenizer.encode("<|endoftext|>");
    EXPECT_EQ(std::count(plain.begin(), plain.end(), tokenizer.end_of_text()), 0);
    EXPECT_REFUSED(tokenizer.decode({400}), "id 400 is not among the 400 tokens");
}

TEST(Tokenizer, RefusesAByteThatItHasNoTokenFor) {
    Vocabulary letters;
    letters.tokens = {"a", "b"};
    EXPECT_REFUSED(Tokenizer(letters, "letters.bin").encode("abc"), "letters.bin has no token for the byte 0x63");
}

TEST(Encoder, CutsNeverChangeTheIds) {
    const std::vector<std::vector<std::string_view>> families = {
        {kGpt2Pattern}, {kLlama3Pattern}, {kQwen2Pattern}, {kDigitPattern, kGpt2Pattern}};
    for (size_t family = 0; family < families.size(); family++) {
        // Every word of the text is a token, so a word that is cut wrongly shows.
        const std::string text = awkward_text(4, 1200);
        Vocabulary vocabulary = small_vocabulary(257);
        vocabulary.split_patterns = {families[family].begin(), families[family].end()};
        vocabulary.ignore_merges = true;
        vocabulary.nfc = family == 2 && can_normalise();
        vocabulary.added.push_back({257, false, false, family == 0, family == 1});
        vocabulary.tokens.emplace_back("<tool>");
        std::string storage;
        for (const std::string& word : words_of(vocabulary.nfc ? to_nfc(text, storage) : text, families[family]))
            vocabulary.tokens.push_back(word);

        Encoder encoder(Tokenizer(vocabulary, "test"), SpecialTokens::kRecognise, text.size());
        Ids whole, parts;
        encoder.encode(text, whole);
        std::string_view rest = text;
        int cuts = 0;
        while (const auto cut = encoder.find_cut(rest, 1)) {
            encoder.encode(rest.substr(0, *cut), parts);
            rest.remove_prefix(*cut);
            cuts++;
        }
        encoder.encode(rest, parts);
        EXPECT_GT(cuts, 100);
        EXPECT_EQ(parts, whole) << family;
    }
}

// With a token for each character and for each pair of them in the text, less a third of the pairs.
Vocabulary sentencepiece_vocabulary(std::string_view text, SentencePiece rules) {
    Vocabulary vocabulary;
    std::vector<std::string>& tokens = vocabulary.tokens;
    for (int byte = 0; byte < 256; byte++) {
        rules.byte_ids[byte] = byte;
        tokens.emplace_back(1, static_cast<char>(byte));
    }
    vocabulary.sentencepiece = rules;
    std::map<std::string, int> ids;
    const auto id_of = [&](const std::string& token) {
        const auto [entry, is_new] = ids.emplace(token, static_cast<int>(tokens.size()));
        if (is_new) tokens.push_back(token);
        return entry->second;
    };
    for (std::string last = " "; !text.empty();) {
        const std::string next(text.substr(0, decode_utf8(text.data(), text.data() + text.size()).bytes));
        text.remove_prefix(next.size());
        if (next == "😀") continue;  // left to byte fallback
        const Merge merge{id_of(last), id_of(next)};
        if (ids.count(last + next) == 0 && id_of(last + next) % 3 != 0) vocabulary.merges.push_back(merge);
        last = next;
    }
    return vocabulary;
}

TEST(Encoder, SentencePieceCutsNeverChangeTheIdsAndAnyBytesComeBack) {
    using Prefix = SentencePiece::Prefix;
    const std::string text = awkward_text(4, 600) + "<tool>  \xFF\xE4\xBD a\u2581b <tool>" + awkward_text(5, 600);
    for (const SentencePiece& rules : {SentencePiece{Prefix::kFirst}, SentencePiece{Prefix::kAlways, false, true},
                                       SentencePiece{Prefix::kAlways, true}, SentencePiece{Prefix::kNever}}) {
        Vocabulary vocabulary = sentencepiece_vocabulary(awkward_text(4, 600), rules);
        const Tokenizer plain(vocabulary, "test");
        EXPECT_EQ(plain.decode(plain.encode("a" + text)), "a" + replace_all(text, kSpaceMark, " "));
        EXPECT_FALSE(plain.fits_bin());

        vocabulary.added.push_back({plain.vocab_size(), false, true, rules.split, rules.split});
        vocabulary.tokens.emplace_back("<tool>");
        Encoder encoder(Tokenizer(vocabulary, "test"), SpecialTokens::kRecognise, text.size());
        Ids whole, parts;
        encoder.encode(text, whole);
        std::string_view rest = text;
        Follows follows = Follows::kNothing;
        int cuts = 0;
        while (const auto cut = encoder.find_cut(rest, 1)) {
            encoder.encode(rest.substr(0, *cut), parts, std::exchange(follows, Follows::kText));
            rest.remove_prefix(*cut);
            cuts++;
        }
        encoder.encode(rest, parts, follows);
        EXPECT_GT(cuts, 100);
        EXPECT_EQ(parts, whole);
    }
}

TEST(TokenizerFiles, EveryFormGivesTheSameTokenizer) {
    const TempDir dir;
    const Tokenizer made = small_tokenizer();
    const Vocabulary& vocabulary = made.vocabulary();
    made.save(dir / "saved é");
    made.save_bin(dir / "t.bin");
    std::string merges = "\xEF\xBB\xBF#version: 0.2\r\n";
    for (const Merge& merge : vocabulary.merges) {
        merges +=
            to_printable(vocabulary.tokens[merge.left]) + " " + to_printable(vocabulary.tokens[merge.right]) + " \r\n";
    }
    const Json vocab = Json::load(dir / "saved é/tokenizer.json").at("model").at("vocab");
    for (const auto& names : {Words{"openai", "encoder.json", "vocab.bpe"}, Words{"hub", "vocab.json", "merges.txt"}}) {
        make_directories(dir / names[0]);
        vocab.save(dir / (names[0] + "/" + names[1]));
        write_bytes(dir / (names[0] + "/" + names[2]), merges);
    }
    const std::string text = awkward_text(5, 2000);
    for (const char* form : {"saved é", "saved é/tokenizer.json", "t.bin", "openai", "hub"}) {
        const Tokenizer loaded = Tokenizer::load(dir / form);
        EXPECT_EQ(loaded.fingerprint(), made.fingerprint()) << form;
        EXPECT_EQ(loaded.end_of_text(), 399) << form;
        EXPECT_EQ(loaded.encode(text), made.encode(text)) << form;
    }
    EXPECT_NE(small_tokenizer(399).fingerprint(), made.fingerprint());
    EXPECT_REFUSED(Tokenizer::load(dir.path()), "has no tokenizer");
    EXPECT_REFUSED(Tokenizer::load(dir / "hub/vocab.json"), "give their folder");
}

TEST(TokenizerFiles, ConfigNamesEndOfTextAndBinRefusesWhatItWouldLose) {
    const TempDir dir;
    Vocabulary vocabulary = small_vocabulary();
    vocabulary.tokens.emplace_back("<|eot_id|>");
    vocabulary.added.push_back({400});
    vocabulary.end_of_text = 400;
    vocabulary.begin_of_text = 399;
    Tokenizer(vocabulary, "test").save(dir.path());
    const Tokenizer loaded = Tokenizer::load(dir.path());
    EXPECT_EQ(loaded.end_of_text(), 400);
    EXPECT_EQ(loaded.begin_of_text(), 399);
    EXPECT_REFUSED(loaded.save_bin(dir / "t.bin"), "a begin-of-text token");

    vocabulary = small_vocabulary();
    std::swap(vocabulary.merges[0], vocabulary.merges[1]);
    EXPECT_FALSE(Tokenizer(vocabulary, "test").fits_bin());
}

TEST(TokenizerFiles, WhatIsNotImplementedIsRefusedByName) {
    const TempDir dir;
    const std::string path = dir / "t.json";
    small_tokenizer().save_json(path);
    const std::string good = Json::load(path).dump();
    const Words cases[] = {
        {R"("BPE")", R"("Unigram")", "model.type is \"Unigram\""},
        {R"("ignore_merges":false)", R"("byte_fallback":true)", "model.byte_fallback"},
        {R"("ignore_merges":false)", R"("dropout":0.1)", "model.dropout"},
        {R"("normalizer":null)", R"("normalizer":{"type":"NFKC"})", "normalizer.type is \"NFKC\""},
        {R"("ByteLevel")", R"("Metaspace")", "pre_tokenizer.type is \"Metaspace\""},
        {R"("add_prefix_space":false)", R"("add_prefix_space":true)", "pre_tokenizer.add_prefix_space"},
        {R"("single_word":false)", R"("single_word":true)", "added_tokens[0].single_word"},
        {R"("post_processor":{"type":"ByteLevel")", R"("post_processor":{"type":"RobertaProcessing")",
         "RobertaProcessing"},
        {R"("pre_tokenizer":)",
         R"("pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"Split","pattern":{"Regex":"x*"},)"
         R"("behavior":"Isolated"},{"type":"ByteLevel"}]},"unused":)",
         "Split pattern \"x*\""},
        {R"("!":0)", R"("!":1)", "id 1 already belongs to \"!\""},
        {R"("!":0)", R"("!":2000000)", "id 2000000 is far beyond the 401 tokens"},
        {R"("!":0)", R"("!":4000000000)", "expected 0 to"},
        {R"("merges":[)", R"("merges":["! !!!!",)", "model.merges[0]"},
        {R"("merges":[)", R"("merges":[["z","z"],)", "a merge makes \"zz\""},
    };
    for (const Words& bad : cases) {
        write_bytes(path, replaced(good, bad[0], bad[1]));
        EXPECT_REFUSED(Tokenizer::load(path), bad[2]);
    }
}

TEST(Nfc, ComposesAndKeepsBrokenBytes) {
    if (!can_normalise()) GTEST_SKIP() << "built without utf8proc";
    std::string storage;
    EXPECT_EQ(to_nfc("e\u0301 \xFF\u0301 \u1112\u1161\u11ab \u212b\xE4", storage), "é \xFF\u0301 한 Å\xE4");
}

TEST(WordCounts, ForgetsTheRarestWhenFull) {
    WordCounts counts(1000);
    for (int i = 0; i < 5000; i++) {
        counts.add("common");
        counts.add("rare" + std::to_string(i));
    }
    size_t bytes = 0;
    std::map<std::string, int64_t> kept;
    counts.for_each([&](std::string_view word, int64_t count) {
        bytes += word.size();
        kept[std::string(word)] = count;
    });
    EXPECT_LE(bytes, 1000u);
    EXPECT_EQ(kept["common"], 5000);
}

TEST(Utf8Stream, GivesWholeCharactersAndNoControls) {
    Utf8Stream stream(Controls::kEscape);
    EXPECT_EQ(stream.push("a\xF0\x9F"), "a");
    EXPECT_EQ(stream.push("\x98"), "");
    EXPECT_EQ(stream.push("\x80\n\t\x1b[2J\r\xC2\x9B"), "😀\n\t\\x1b[2J\\x0d\\x9b");
    EXPECT_EQ(stream.push("\xE4\xBD!\xED\xA0\x80\xC0\xAF\xE4"), "�!�����");
    EXPECT_EQ(stream.finish(), "�");
}

}  // namespace
}  // namespace llmc::test
