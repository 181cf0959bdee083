#include "llmc/formats/eval_file.h"

#include <algorithm>

#include "llmc/base/error.h"
#include "llmc/formats/llmc_header.h"

namespace llmc {
namespace {

// An example is a run of uint16: the marker, its size in bytes, its index, its label, the number of endings, then
// the context and each ending as a length and that many ids.
constexpr int kVersion = 1;
constexpr int kMarker = 65535;
constexpr size_t kEndings = 4;
constexpr size_t kFixedFields = 5;

class ExampleReader {
  public:
    ExampleReader(const InputFile& file, int vocab_size) : file_(file), vocab_size_(vocab_size) {}

    uint64_t offset() const { return offset_; }

    EvalExample read(int index, int largest_bytes) {
        index_ = index;
        uint16_t start[2];
        file_.read_at(offset_, start, sizeof start);
        const int bytes = start[1];
        if (start[0] != kMarker) refuse("does not open with the marker 65535");
        if (bytes % 2 != 0 || bytes > largest_bytes) refuse(format("gives its size as %d bytes", bytes));
        fields_.resize(bytes / 2);
        file_.read_at(offset_, fields_.data(), bytes);
        offset_ += bytes;
        next_ = 2;

        EvalExample example;
        if (take() != index) refuse("is out of order");
        example.label = take();
        const size_t endings = take();
        if (endings != kEndings) refuse(format("has %zu endings, not %zu", endings, kEndings));
        if (example.label >= static_cast<int>(kEndings)) refuse(format("has the label %d", example.label));
        example.context = take_ids();
        while (example.endings.size() < endings) example.endings.push_back(take_ids());
        if (next_ != fields_.size()) refuse("is shorter than the size that it gives");
        return example;
    }

  private:
    [[noreturn]] void refuse(const std::string& what) const {
        fail("%s: example %d %s", file_.path().c_str(), index_, what.c_str());
    }

    int take() {
        if (next_ >= fields_.size()) refuse("is longer than the size that it gives");
        return fields_[next_++];
    }

    std::vector<int> take_ids() {
        std::vector<int> ids(take());
        if (ids.empty()) refuse("has an empty context or ending");
        for (int& id : ids) {
            id = take();
            if (id < vocab_size_) continue;
            refuse(format("has token id %d, outside the vocabulary of %d; was it made with another tokenizer?", id,
                          vocab_size_));
        }
        return ids;
    }

    const InputFile& file_;
    int vocab_size_, index_ = 0;
    uint64_t offset_ = kHeaderBytes;
    std::vector<uint16_t> fields_;
    size_t next_ = 0;
};

std::vector<uint16_t> fields_of(const EvalExample& example, size_t index, const std::string& path) {
    const auto refuse = [&](const std::string& what) {
        fail("cannot write %s: example %zu %s", path.c_str(), index, what.c_str());
    };
    if (index >= kMarker) refuse("is beyond the format's 65,535 examples");
    if (example.endings.size() != kEndings) refuse(format("has %zu endings, not 4", example.endings.size()));
    if (example.label < 0 || example.label >= static_cast<int>(kEndings)) refuse("has no label from 0 to 3");

    std::vector<uint16_t> fields(kFixedFields);
    const auto put_ids = [&](const std::vector<int>& ids) {
        if (ids.empty()) refuse("has an empty context or ending");
        fields.push_back(ids.size());
        for (const int id : ids) {
            if (id < 0 || id >= kMarker) refuse(format("has token id %d, and the format has 16-bit ids", id));
            fields.push_back(id);
        }
    };
    put_ids(example.context);
    for (const auto& ending : example.endings) put_ids(ending);
    if (fields.size() * 2 >= kMarker) refuse("is longer than the format's 65,534 bytes");
    const size_t fixed[kFixedFields] = {kMarker, fields.size() * 2, index, static_cast<size_t>(example.label),
                                        kEndings};
    std::copy_n(fixed, kFixedFields, fields.begin());
    return fields;
}

}  // namespace

std::vector<EvalExample> read_eval_file(const std::string& path, int vocab_size) {
    const InputFile file(path);
    const Header header = read_header(file, FileKind::kEval, {kVersion});
    if (header[2] < 1) fail("%s holds no examples: its header gives %d", path.c_str(), header[2]);
    ExampleReader reader(file, vocab_size);
    std::vector<EvalExample> examples;
    for (int index = 0; index < header[2]; index++) examples.push_back(reader.read(index, header[3]));
    expect_size(file, reader.offset());
    return examples;
}

void write_eval_file(const std::string& path, const std::vector<EvalExample>& examples) {
    if (examples.empty()) fail("cannot write %s: there are no examples", path.c_str());
    OutputFile file(path);
    write_header(file, Header{});
    int32_t largest_bytes = 0;
    for (size_t index = 0; index < examples.size(); index++) {
        const std::vector<uint16_t> fields = fields_of(examples[index], index, path);
        file.write(fields.data(), fields.size() * 2);
        largest_bytes = std::max<int32_t>(largest_bytes, fields[1]);
    }
    write_header(file, make_header(FileKind::kEval, kVersion, {static_cast<int32_t>(examples.size()), largest_bytes}));
    file.commit();
}

}  // namespace llmc
