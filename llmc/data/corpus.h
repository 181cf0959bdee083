// The inputs of `prepare` and `eval`, read as a stream of documents in batches that can be encoded apart.
#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "llmc/data/input.h"
#include "llmc/data/reading.h"
#include "llmc/text/encoder.h"

namespace llmc {

// A row of `prompt` and `completion` is one document in two parts. Plain text may come in several.
enum class Part { kDocument, kContinuation, kPrompt, kCompletion };
inline Follows what_precedes(Part part) {
    return part == Part::kDocument || part == Part::kPrompt ? Follows::kNothing : Follows::kText;
}

// Plain text, or rows that are yet to be parsed.
struct TextBatch {
    struct Piece {
        size_t bytes;
        bool starts_document;  // or else it continues the one before
    };
    std::string text;
    std::vector<Piece> pieces;
    RowBatch rows;
    // The files that begin in this batch.
    struct File {
        size_t first_document;  // counted in this batch
        bool starts_input;      // it is the first of something that the user named
    };
    std::vector<File> files;

    size_t bytes() const { return text.size() + rows.text.size(); }
    // For rows of another kind. `read` returns whether the row is one, and throws if it is a bad one. Then `use`
    // follows.
    struct OtherRows {
        std::function<bool(const Json& row)> read;
        std::function<void()> use;
    };
    void for_each_piece(const std::string& field, const std::function<void(std::string_view text, Part part)>& visit,
                        const OtherRows& others = {}) const;
};

class Corpus {
  public:
    // Lists the files of `inputs`, leaving out `excluded`. `auto_split`, if given, is what --split auto means.
    Corpus(ReadingOptions options, const std::vector<std::string>& inputs, const std::vector<std::string>& excluded,
           DocumentSplit auto_split = DocumentSplit::kAuto);

    bool is_one_file() const { return is_one_file_; }
    DocumentSplit split() const { return options_.split; }  // never kAuto

    // Empty if there is none: the name of an input, such as a pipe, that cannot be read twice.
    std::string one_time_input() const;
    // Long documents are cut where `cutter` allows. Shows progress under `label`.
    void read(const std::string& label, const Encoder& cutter, const std::function<void(TextBatch)>& take);
    // Once the last `read`'s batches have all been visited: says what became of the rows. Returns how many were bad.
    int64_t report() const;
    const std::set<InputFormat>& formats() const { return formats_; }  // of the files read so far

  private:
    ReadingOptions options_;
    std::vector<Input> inputs_;
    std::vector<std::shared_ptr<RowTally>> counts_;  // of each input
    std::set<InputFormat> formats_;
    bool is_one_file_ = false, first_pass_ = true;
};

}  // namespace llmc
