// Learns a byte-level BPE vocabulary.
#pragma once

#include "llmc/text/vocabulary.h"
#include "llmc/text/word_counts.h"

namespace llmc {

// Laid out as GPT-2's is: 256 bytes, a token for each merge, then end-of-text. Each merge is of the commonest pair,
// and of those the one with the lowest ids. Stops short of `vocab_size` only if every word has become one token.
Vocabulary train_bpe(const WordCounts& words, int vocab_size);

}  // namespace llmc
