// The inputs of `prepare`, read as a stream of documents in batches that can be encoded apart.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "llmc/data/prepare.h"
#include "llmc/io/text_input.h"
#include "llmc/text/encoder.h"

namespace llmc {

// A row of `prompt` and `completion` is one document in two parts. Plain text may come in several.
enum class Part { kDocument, kContinuation, kPrompt, kCompletion };

// Plain text, or JSON Lines that are yet to be parsed.
struct TextBatch {
    struct Piece {
        size_t bytes;
        bool starts_document;  // or else it continues the one before
    };
    std::string text;
    std::vector<Piece> pieces;
    JsonLines rows;

    size_t bytes() const { return text.size() + rows.text.size(); }
    void for_each_piece(const std::string& field,
                        const std::function<void(std::string_view text, Part part)>& visit) const;
};

class Corpus {
  public:
    // Lists the files. Folders give theirs in the order of their paths, leaving out hidden ones and `options.out`.
    explicit Corpus(const PrepareOptions& options);

    // Empty if there is none: the name of an input, such as a pipe, that cannot be read twice.
    std::string one_time_input() const;
    // Long documents are cut where `cutter` allows. Shows progress under `label`.
    void read(const std::string& label, const Encoder& cutter, const std::function<void(TextBatch)>& take);

  private:
    struct File {
        std::string path;
        bool from_folder;
        bool skipped = false;
    };
    void add_folder(const std::string& folder);

    const PrepareOptions& options_;
    std::vector<File> files_;
    bool first_pass_ = true;
};

bool is_json_lines(const std::string& path, InputFormat format);

}  // namespace llmc
