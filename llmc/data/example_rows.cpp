#include "llmc/data/example_rows.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <utility>

#include "llmc/base/error.h"

namespace llmc {

// It has no name, so it goes when the process does, however that ends.
class ExampleRows::SpillFile {
  public:
    SpillFile() : folder_(std::filesystem::temp_directory_path().string()) {
        std::string path = join_path(folder_, "llmx-rows-XXXXXX");
        descriptor_ = ::mkostemp(path.data(), O_CLOEXEC);
        check(descriptor_ >= 0);
        ::unlink(path.c_str());
    }
    ~SpillFile() { ::close(descriptor_); }
    SpillFile(const SpillFile&) = delete;
    SpillFile& operator=(const SpillFile&) = delete;

    // Returns where they start.
    uint64_t append(const std::vector<Row>& rows) {
        const size_t bytes = rows.size() * sizeof(Row);
        for (size_t done = 0; done < bytes;) {
            const ssize_t put = ::write(descriptor_, reinterpret_cast<const char*>(rows.data()) + done, bytes - done);
            check(put > 0);
            done += put;
        }
        return std::exchange(size_, size_ + bytes);
    }

    Row read(uint64_t offset) const {
        Row row{};
        check(::pread(descriptor_, &row, sizeof row, static_cast<off_t>(offset)) == sizeof row);
        return row;
    }

  private:
    void check(bool succeeded) const {
        if (succeeded) return;
        fail("cannot keep the index of the examples in %s: %s; TMPDIR names another folder", folder_.c_str(),
             std::strerror(errno));
    }

    std::string folder_;
    int descriptor_;
    uint64_t size_ = 0;
};

ExampleRows::ExampleRows(const ShardReader& shard, int T) : T_(T) {
    constexpr int64_t kBlockTokens = 1 << 18;
    std::vector<int> block(kBlockTokens);
    Row example{0, 1, 0};
    bool opened_by_separator = false;
    for (int64_t at = 0; at <= shard.size(); at++) {
        if (at % kBlockTokens == 0) shard.read_marked(at, std::min(kBlockTokens, shard.size() - at), block.data());
        const int id = at < shard.size() ? block[at % kBlockTokens] : shard.separator();
        if (is_prompt(id) && at <= example.first_target) {
            // A row opens as generation does: with the prompt itself, which has any begin-of-text of its own.
            if (opened_by_separator && !shard.separator_begins_text()) example.first_input = at;
            example.first_target = at + 1;
        }
        opened_by_separator = id == shard.separator();
        if (at == 0) continue;
        targets_ += !is_prompt(id);
        if (id != shard.separator()) continue;
        example.last_target = at;
        add(example);
        example = {at, at + 1, 0};
    }
    size_ = static_cast<int64_t>(rows_.size());
}

void ExampleRows::add(const Row& example) {
    const int64_t length = example.last_target - example.first_input;
    longest_example_ = std::max(longest_example_, length);
    if (!rows_.empty() && example.last_target - rows_.back().first_input <= T_) {
        rows_.back().last_target = example.last_target;
        return;
    }
    spread_examples_ += length > T_;
    for (int64_t next = example.first_target; next <= example.last_target; next = rows_.back().last_target + 1) {
        const int64_t last = std::min(example.last_target, std::max(example.first_input + T_, next + (T_ - 1) / 2));
        rows_.push_back({std::max(example.first_input, last - T_), next, last});
    }
}

void ExampleRows::spill_to(std::shared_ptr<SpillFile>& file) {
    if (!file) file = std::make_shared<SpillFile>();
    spill_offset_ = file->append(std::exchange(rows_, {}));
    spill_ = file;
}

ExampleRows::Row ExampleRows::at(int64_t row) const {
    return spill_ ? spill_->read(spill_offset_ + row * sizeof(Row)) : rows_[row];
}

void ExampleRows::read(const ShardReader& shard, int64_t row, int vocab_size, int* inputs, int* targets) const {
    std::fill_n(inputs, T_, 0);
    std::fill_n(targets, T_, -1);
    if (row >= size()) return;
    const auto [first_input, first_target, last_target] = at(row);
    std::vector<int> ids(last_target - first_input + 1, shard.separator());
    shard.read_marked(first_input, std::min(last_target + 1, shard.size()) - first_input, ids.data(), vocab_size);
    for (int64_t t = 0; t < last_target - first_input; t++) {
        inputs[t] = without_mark(ids[t]);
        if (first_input + t + 1 >= first_target && !is_prompt(ids[t + 1])) targets[t] = ids[t + 1];
    }
}

}  // namespace llmc
