#include "llmc/data/hellaswag.h"

#include "llmc/base/error.h"
#include "llmc/data/input.h"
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
                                        const InputOptions& options) {
    Encoder encoder(tokenizer);
    const auto encode = [&](const Json& text, Follows follows) {
        std::vector<int> ids;
        encoder.encode((follows == Follows::kText ? " " : "") + text.string(), ids, follows);
        if (ids.empty()) text.refuse("expected some text");
        return ids;
    };
    std::vector<EvalExample> examples;
    const auto add_row = [&](const Json& row, InputFormat) {
        EvalExample example;
        example.context = opened_with(tokenizer.begin_of_text(), encode(row.at("ctx"), Follows::kNothing));
        const Json& given = row.at("endings");
        const Json endings = unquoted(given);
        if (endings.elements().size() != kEndings) given.refuse("expected 4 endings");
        for (const Json& ending : endings.elements()) example.endings.push_back(encode(ending, Follows::kText));
        example.label = label_of(row);
        examples.push_back(std::move(example));
    };
    read_rows(path, options, {{"ctx", "endings", "label"}, false, ""}, add_row);
    if (examples.empty()) fail("%s has no rows", path.c_str());
    return examples;
}

bool is_hellaswag(const std::string& path, const InputOptions& options, const std::string& other_field) {
    const InputFormat format = format_of(path, options.format);
    if (format == InputFormat::kText || regular_file_size(path) == 0) return false;
    bool found = false;
    try {
        ByteInput bytes(path, ByteInput::Unpack::kYes);
        RowBatch batch;
        RowInput(bytes, format, options, {{"ctx", "endings", other_field}, false, ""}, std::make_shared<RowTally>())
            .read(batch);
        batch.rows.resize(std::min<size_t>(batch.rows.size(), 1));
        batch.for_each_row([&](const Json& row) {
            found = row.is_object() && row.find("ctx") && row.find("endings") && !row.find(other_field);
        });
    } catch (const Error&) {
        return false;  // reading it as text will say what is wrong
    }
    return found;
}

}  // namespace llmc
