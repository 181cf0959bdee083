#include "llmc/data/hellaswag.h"

#include "llmc/base/error.h"
#include "llmc/text/encoder.h"

namespace llmc {
namespace {

constexpr int kEndings = 4;

// The original files have a number, and the copies on the Hugging Face hub a string.
int label_of(const Json& row) {
    const Json& label = row.at("label");
    if (!label.is_string()) return static_cast<int>(label.integer(0, kEndings - 1));
    const std::string& text = label.string();
    if (text.size() != 1 || text[0] < '0' || text[0] >= '0' + kEndings) {
        label.refuse("expected 0 to 3 (the test split has no labels; use the validation split)");
    }
    return text[0] - '0';
}

}  // namespace

std::vector<EvalExample> read_hellaswag(const std::string& path, const Tokenizer& tokenizer,
                                        const TextOptions& options) {
    Encoder encoder(tokenizer);
    const auto encode = [&](const char* prefix, const Json& text) {
        std::vector<int> ids;
        encoder.encode(prefix + text.string(), ids);
        if (ids.empty()) text.refuse("expected some text");
        return ids;
    };
    std::vector<EvalExample> examples;
    const auto add_row = [&](const Json& row) {
        EvalExample& example = examples.emplace_back();
        example.context = opened_with(tokenizer.begin_of_text(), encode("", row.at("ctx")));
        const Json& endings = row.at("endings");
        if (endings.elements().size() != kEndings) endings.refuse("expected 4 endings");
        for (const Json& ending : endings.elements()) example.endings.push_back(encode(" ", ending));
        example.label = label_of(row);
    };
    read_json_lines(path, add_row, options);
    if (examples.empty()) fail("%s has no rows", path.c_str());
    return examples;
}

}  // namespace llmc
