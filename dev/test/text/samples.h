// Text and tokenizers for this folder's tests, made on the spot.
#pragma once

#include <gtest/gtest.h>

#include <random>
#include <string>

#include "dev/test/support/files.h"
#include "dev/test/support/process.h"
#include "llmc/text/splitter.h"
#include "llmc/text/tokenizer.h"
#include "llmc/text/train_bpe.h"

// The statement must throw an error whose message holds `part`.
#define EXPECT_REFUSED(statement, part) \
    EXPECT_PRED2(llmc::test::contains, llmc::test::error_of([&] { statement; }), part)

namespace llmc::test {

inline std::string awkward_text(unsigned seed, int fragments) {
    static const char* const kFragments[] = {" ",  " ",   "  ",     "\n",     "\n\n",   "\t",     "'",
                                             "'s", "'LL", "a",      "e",      "the",    " the",   "ing",
                                             "7",  "42",  ".",      "!?",     "é",      "你",     "好",
                                             "。", "😀",   "\u0301", "\u0958", "\u00a0", "<tool>", "<|endoftext|>"};
    std::mt19937 random(seed);
    std::string text;
    while (fragments-- > 0) text += kFragments[random() % std::size(kFragments)];
    return text;
}

inline Vocabulary small_vocabulary(int size = 400) {
    WordCounts words;
    Splitter(Vocabulary().split_patterns, "test").for_each_word(awkward_text(1, 5000), [&](auto word) {
        words.add(word);
    });
    return train_bpe(words, size);
}

inline Tokenizer small_tokenizer(int size = 400) { return {small_vocabulary(size), "small"}; }

inline std::string replaced(std::string text, const std::string& old, const std::string& now) {
    return text.replace(text.find(old), old.size(), now);
}

}  // namespace llmc::test
