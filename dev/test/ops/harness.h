// What every op test uses: table rows as tests, guarded tensors, and comparison element by element.
#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <string>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/base/floatx.h"
#include "llmc/base/noise.h"
#include "llmc/device.h"

namespace llmc::test {

// ---- Rows

enum Kind {
    Small,
    Misaligned,  // runs once with each tensor in turn moved by one element, and once with all moved
    Large,       // only in the programs for a real GPU; --gtest_filter='-*Large*' leaves these out
};

// What a case needs of its back end. A program that can never have it does not register the case.
enum Need {
    AnyBackEnd,
    CudaKernels,  // on a GPU or on the emulator
    Ampere,       // the same. A GPU before sm_80 skips these.
    Fp8,          // the same, in BF16. A GPU before sm_89 skips these.
    Quantised,    // int8 and int4 weights: the CPU, or CUDA kernels in 16 bits
};

void add_case(const char* suite, const std::string& name, Kind kind, std::function<void()> body,
              Need need = AnyBackEnd);

// Makes a test of each row. A Row has a `kind` and a `name()`.
template <class Row>
bool add_rows(const char* suite, void (*check)(const Row&), Need need, std::initializer_list<Row> rows) {
    for (const Row& row : rows)
        add_case(
            suite, row.name(), row.kind, [check, row] { check(row); }, need);
    return true;
}

template <class Row>
bool add_rows(const char* suite, void (*check)(const Row&), std::initializer_list<Row> rows) {
    return add_rows(suite, check, AnyBackEnd, rows);
}

// Fails the running test unless `holds`. A test that never calls this, itself or through the checks below, fails too.
void expect(bool holds, const std::string& claim);

// Calls body(first, end) on pieces of [0, count), on all cores if there are more than `grain`.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

// ---- Tolerances

inline constexpr bool kHalf = sizeof(floatX) == 2, kFp16 = dtype_of<floatX> == DType::FP16;
inline constexpr double kRoundFp32 = 0x1p-24;                                    // the relative error of one rounding
inline constexpr double kRound = kFp16 ? 0x1p-11 : kHalf ? 0x1p-8 : kRoundFp32;  // the same for floatX
inline constexpr double kUnderflow = kFp16 ? 0x1p-25 : 0;  // the absolute error of rounding a subnormal fp16

struct Expected {
    double value, slack;
};

// What `exact` may be once it is stored as floatX.
inline Expected rounded(Expected exact) {
    return {exact.value, exact.slack + kRound * (std::abs(exact.value) + exact.slack) + kUnderflow + 1e-37};
}

// A sum in double precision that knows how far an fp32 sum of the same terms may stray.
struct Sum {
    double total = 0, magnitude = 0, terms = 0;

    void add(double term, double times = 1) {
        total += times * term;
        magnitude += times * std::abs(term);
        terms += times;
    }
    // Roundings that cancel grow as the root of the count. Those of tensor cores truncate, and grow as the count.
    Expected in_fp32() const {
        return {total, kRoundFp32 * ((16 + std::sqrt(terms)) * magnitude + terms / 4 * std::abs(total))};
    }
};

// ---- Tensors

// Device memory between two guards, which are checked when it goes. It starts as NaN in every float type.
// LLMX_TEST_NO_GUARDS=1 drops the rear guard, so that a memory checker sees reads past the end.
class Block {
  public:
    Block(size_t element_bytes, int64_t count);
    ~Block();
    Block(const Block&) = delete;
    Block& operator=(const Block&) = delete;

    int64_t size() const { return count_; }
    size_t bytes() const { return count_ * element_bytes_; }
    char* address() const { return count_ == 0 ? nullptr : memory_.get() + front_; }
    std::string download() const;

  protected:
    void fill(const void* pattern, size_t pattern_bytes);  // repeated to the end

  private:
    size_t element_bytes_;
    int64_t count_;
    size_t front_, rear_;
    device::Array<char> memory_;
};

// A large tensor repeats a short run of values, so that its reference stays cheap and still covers every element.
// A size of 0 gives a null pointer.
template <class T>
class Tensor : public Block {
  public:
    explicit Tensor(int64_t count) : Block(sizeof(T), count) {}
    explicit Tensor(std::vector<T> values, int64_t count = -1)
        : Block(sizeof(T), count < 0 ? values.size() : count), host(std::move(values)) {
        fill(host.data(), host.size() * sizeof(T));
    }

    T* ptr() const { return reinterpret_cast<T*>(address()); }
    // The value that was uploaded or last fetched; 0 for a null tensor.
    double at(int64_t i) const { return size() == 0 ? 0 : widen(host[i]); }
    const std::vector<T>& fetch(int64_t count = -1) {
        host.resize(count < 0 ? size() : std::min(count, size()));
        if (!host.empty()) device::download(host.data(), address(), host.size() * sizeof(T));
        return host;
    }

    std::vector<T> host;
};

// Seeded anew for each test.
uint32_t next_seed();

template <class T = floatX>
std::vector<T> uniform(int64_t count, float radius = 1, float centre = 0) {
    std::vector<T> values(count);
    const uint32_t seed = next_seed();
    parallel_for(count, 1 << 18, [&](int64_t first, int64_t end) {
        for (int64_t i = first; i < end; i++) {
            values[i] = narrow<T>(centre + radius * (static_cast<float>(hash_noise(seed, i) >> 8) * 0x1p-23f - 1));
        }
    });
    return values;
}

std::vector<int> random_ids(int64_t count, int limit);

// ---- Checks

// Runs `op` twice from the same contents of `outputs`, and expects the same bits in them.
void run_twice(std::initializer_list<const Block*> outputs, const std::function<void()>& op);

using Reference = std::function<Expected(int64_t)>;

// The first few elements of `got` that are NaN or further from reference(index % period) than its slack, or "".
std::string mismatches(const Block& got, DType dtype, int64_t period, const Reference& reference);

template <class T>
void expect_close(const char* what, const Tensor<T>& got, int64_t period, const Reference& reference) {
    const std::string wrong = mismatches(got, dtype_of<T>, std::min(period, got.size()), reference);
    expect(wrong.empty(), format("%s matches its reference\n%s", what, wrong.c_str()));
}

template <class T>
void expect_close(const char* what, const Tensor<T>& got, const Reference& reference) {
    expect_close(what, got, got.size(), reference);
}

// `sums` has gained the column sums of N rows, taken before or after they were rounded. `rows` holds the distinct ones.
void expect_column_sums(const char* what, const Tensor<float>& sums, const std::vector<floatX>& rows, int64_t N);

// How often distinct row `row` occurs among N that repeat every `period`.
inline int64_t occurrences(int64_t row, int64_t period, int64_t N) { return ceil_div(N - row, period); }

}  // namespace llmc::test
