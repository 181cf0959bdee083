// Decoding attention with the GQA group size as a template argument, a plain divisor and a FastDiv. All three are the
// shipped kernel; they differ in its Divisor alone. The program ends with the size of the code that each needs.
#include <elf.h>

#include <cstdio>

#include "dev/cuda/harness/lab.h"
#include "llmc/cuda/decode/attention.cuh"
#include "llmc/io/file.h"

namespace llmc::lab {

template <uint32_t kDivisor>
struct FixedDiv {
    static constexpr uint32_t divisor = kDivisor;
    explicit FixedDiv(uint32_t) {}
    LLMC_HOST_DEVICE uint32_t quotient(uint32_t n) const { return n / kDivisor; }
};

struct PlainDiv {
    uint32_t divisor;
    explicit PlainDiv(uint32_t d) : divisor(d) {}
    LLMC_HOST_DEVICE uint32_t quotient(uint32_t n) const { return n / divisor; }
};

namespace {

using Launcher = decltype(&cuda::launch_attention_decode<FastDiv>);

template <uint32_t... kGroups>
Launcher templated_among(uint32_t group) {
    Launcher found = nullptr;
    ((found = group == kGroups ? cuda::launch_attention_decode<FixedDiv<kGroups>> : found), ...);
    return found;
}

constexpr int kWays = 3;  // variants 1 to 3 have no ALiBi, and 4 to 6 are the same with it

// N rows that each attend to T positions.
class DecodeProblem : public Problem {
  public:
    DecodeProblem(const Shape& shape, Arrays& arrays)
        : N_(static_cast<int>(shape[0])),
          T_(static_cast<int>(shape[1])),
          heads_{static_cast<int>(shape[2] * shape[3]), static_cast<int>(shape[2]), static_cast<int>(shape[4])},
          qkv_(arrays.input("qkv", dtype_of<floatX>, int64_t{N_} * heads_.qkv_width(), {-2, 2})),
          keys_(arrays.input("keys", dtype_of<floatX>, cached(N_, 0), {-2, 2})),
          values_(arrays.input("values", dtype_of<floatX>, cached(N_, 0))),
          slopes_(arrays.parameter("slopes", DType::FP32, heads_.NH, {0.004f, 0.5f})),
          out_(arrays.output("out", dtype_of<floatX>, int64_t{N_} * heads_.out_width())),
          workspace_(arrays.workspace(cuda::attention_decode_workspace(N_, heads_, T_))),
          places_(2 * N_) {
        std::vector<int> places(2 * N_, T_ - 1);
        for (int n = 0; n < N_; n++) places[N_ + n] = n;
        cuda::check(cudaMemcpy(places_.get(), places.data(), places.size() * sizeof(int), cudaMemcpyDefault),
                    "copy them");
    }

    bool supports(int variant, int) const override { return launcher(variant) != nullptr; }

    void run(int variant, int, int set, cudaStream_t stream) override {
        ran_alibi_ = variant > kWays;
        Heads heads = heads_;
        if (ran_alibi_) heads.alibi = slopes_.at<float>(set);
        launcher(variant)(
            out_.at<floatX>(set), qkv_.at<floatX>(set), {keys_.at<floatX>(set), values_.at<floatX>(set), T_},
            {N_, nullptr, places_.get(), places_.get() + N_, nullptr, nullptr, T_}, heads, workspace_.at(set), stream);
    }

    void compute_reference() override {
        const auto on_host = [](Array& array) { return static_cast<const floatX*>(array.on_host()); };
        const floatX *qkv = on_host(qkv_), *keys = on_host(keys_), *values = on_host(values_);
        const auto* slopes = static_cast<const float*>(slopes_.on_host());
        for (std::vector<double>& want : want_) want.clear();
        for (int n = 0; n < N_; n++) {
            for (int h = 0; h < heads_.NH; h++) {
                const int kv = h / heads_.group();
                const floatX* token = qkv + int64_t{n} * heads_.qkv_width();
                const floatX* key = token + (heads_.NH + kv) * heads_.HS;
                const HeadInputs inputs{token + h * heads_.HS, keys + cached(n, kv), values + cached(n, kv), key,
                                        key + heads_.NKV * heads_.HS};
                attend(inputs, 0, want_[0]);
                attend(inputs, slopes[h], want_[1]);
            }
        }
    }

    std::string mismatch() override {
        const std::vector<double>& want = want_[ran_alibi_];
        const auto* got = static_cast<const floatX*>(out_.on_host());
        for (size_t i = 0; i < want.size(); i++) {
            const double slack = 1e-5 + (sizeof(floatX) == 2 ? 0x1p-8 * std::abs(want[i]) : 0);
            if (!(std::abs(widen(got[i]) - want[i]) <= slack)) {
                return format("out[%zu] is %g, not %g", i, widen(got[i]), want[i]);
            }
        }
        return "";
    }

  private:
    struct HeadInputs {
        const floatX *query, *keys, *values, *newest_key, *newest_value;
    };

    int64_t cached(int64_t n, int kv_head) const { return (n * heads_.NKV + kv_head) * T_ * heads_.HS; }

    Launcher launcher(int variant) const {
        if (variant < 1 || variant > 2 * kWays) no_kernel(variant);
        const Launcher ways[kWays] = {templated_among<1, 2, 3, 4, 5, 6, 7, 8, 12>(heads_.group()),
                                      cuda::launch_attention_decode<PlainDiv>, cuda::launch_attention_decode<FastDiv>};
        return ways[(variant - 1) % kWays];
    }

    // Appends one head's output. The inputs' ranges keep the scores far from overflow.
    void attend(const HeadInputs& head, double slope, std::vector<double>& out) const {
        const int HS = heads_.HS;
        std::vector<double> blend(HS);
        double mass = 0;
        for (int64_t t = 0; t < T_; t++) {
            const floatX* key = t + 1 < T_ ? head.keys + t * HS : head.newest_key;
            const floatX* value = t + 1 < T_ ? head.values + t * HS : head.newest_value;
            double score = 0;
            for (int i = 0; i < HS; i++) score += double{widen(head.query[i])} * widen(key[i]);
            const double weight = std::exp(score / std::sqrt(HS) + slope * static_cast<double>(t + 1 - T_));
            for (int i = 0; i < HS; i++) blend[i] += weight * widen(value[i]);
            mass += weight;
        }
        for (const double sum : blend) out.push_back(sum / mass);
    }

    int N_, T_;
    Heads heads_;
    Array &qkv_, &keys_, &values_, &slopes_, &out_, &workspace_;
    Kept<int> places_;             // the positions, then the slots
    std::vector<double> want_[2];  // without ALiBi, and with
    bool ran_alibi_ = false;
};

// Adds up the machine code of the kernels with `word` in their names, over the GPU objects within this program's file.
void print_code_size(const std::string& program, const char* label, const char* word) {
    size_t kernels = 0, bytes = 0;
    for (size_t at = program.find(ELFMAG); at != std::string::npos; at = program.find(ELFMAG, at + 1)) {
        const auto read = [&](auto record, size_t offset) {
            if (at + offset + sizeof record <= program.size())
                std::memcpy(&record, &program[at + offset], sizeof record);
            return record;
        };
        const Elf64_Ehdr header = read(Elf64_Ehdr{}, 0);
        if (header.e_machine != EM_CUDA || header.e_shentsize != sizeof(Elf64_Shdr)) continue;
        const auto section = [&](int i) { return read(Elf64_Shdr{}, header.e_shoff + i * sizeof(Elf64_Shdr)); };
        for (int i = 0; i < header.e_shnum; i++) {
            const size_t name = at + section(header.e_shstrndx).sh_offset + section(i).sh_name;
            if (!(section(i).sh_flags & SHF_EXECINSTR) || name >= program.size()) continue;
            if (std::strstr(&program[name], word) != nullptr) kernels++, bytes += section(i).sh_size;
        }
    }
    if (kernels == 0) fail("this program's kernels are compressed; build it with NVCCFLAGS=--no-compress");
    std::printf("%-44s %3zu kernels %8zu bytes\n", label, kernels, bytes);
}

Entry entry() {
    return {
        "attention_decode",
        "NxTxNKVxGROUPxHS",
        {{64, 288, 12, 1, 64}, {1, 1024, 3, 3, 64}, {32, 1024, 8, 4, 128}, {16, 2048, 2, 7, 64}, {8, 1024, 8, 12, 128}},
        {{1, "the group size is a template argument", {0}},
         {2, "a run-time group size, with plain division", {0}},
         {3, "a run-time group size, with multiply and shift: the shipped kernel", {0}},
         {4, "1 with ALiBi", {0}},
         {5, "2 with ALiBi", {0}},
         {6, "3 with ALiBi", {0}}},
        [](const Shape& s, DType type) { return 2.0 * s[0] * s[2] * s[4] * (s[1] + s[3]) * size_of(type); },
        [](const Shape& shape, DType type, Arrays& arrays) -> std::unique_ptr<Problem> {
            require_build_type(type, dtype_of<floatX>);
            return std::make_unique<DecodeProblem>(shape, arrays);
        }};
}

}  // namespace
}  // namespace llmc::lab

int main(int argc, char** argv) {
    using namespace llmc;
    if (const int status = lab::run_lab(lab::entry(), argc, argv)) return status;
    return report_errors([] {
        const std::string program = read_file("/proc/self/exe", 1 << 30);
        std::puts("\nmachine code, over every architecture built:");
        lab::print_code_size(program, "templated on groups of 1 to 8 and 12", "FixedDiv");
        lab::print_code_size(program, "plain division, any group", "PlainDiv");
        lab::print_code_size(program, "multiply and shift, any group", "FastDiv");
        return 0;
    });
}
