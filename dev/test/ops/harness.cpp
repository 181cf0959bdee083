// The op harness, and the suite's one tie to GoogleTest.
#include "dev/test/ops/harness.h"

#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "llmc/ops/fp8.h"

namespace llmc::test {
namespace {

constexpr int kShiftNone = -1, kShiftAll = -2;
constexpr size_t kGuardBytes = 256;
constexpr char kPoison[2] = {'\xc1', '\xff'};  // NaN as bf16 and as fp16, and twice over as fp32

// The state of the running case.
int blocks_made = 0, shifted_block = kShiftNone;
uint64_t seeds = 1;
std::atomic<int> checks_made{0};

struct CaseSpec {
    const char* suite;
    std::string name;
    Kind kind;
    Need need;
    std::function<void()> body;
};

// Tables fill this before main, which alone can ask the back end what it is.
std::vector<CaseSpec>& all_cases() {
    static std::vector<CaseSpec> cases;
    return cases;
}

enum class BackEnd { Cpu, Emulator, Gpu };

BackEnd open_back_end() {
    device::Options options;
    options.tf32 = false;
    device::open(options);
    const device::Info info = device::info();
    return info.backend == "cpu" ? BackEnd::Cpu : info.name == "emulator" ? BackEnd::Emulator : BackEnd::Gpu;
}

bool can_ever_run(const CaseSpec& spec, BackEnd back_end) {
    if (spec.kind == Large && back_end != BackEnd::Gpu) return false;
    if (spec.need == Quantised) return back_end == BackEnd::Cpu || kHalf;
    return spec.need == AnyBackEnd ||
           (back_end != BackEnd::Cpu && (spec.need != Fp8 || dtype_of<floatX> == DType::BF16));
}

class Case : public testing::Test {
  public:
    explicit Case(const CaseSpec& spec) : spec_(spec) {}

    void TestBody() override {
        [[maybe_unused]] static const BackEnd opened = open_back_end();
        if (spec_.need == Fp8 && !why_no_fp8().empty()) GTEST_SKIP() << "FP8 needs sm_89 or later";
        if (spec_.need == Ampere && device::info().arch < 80) GTEST_SKIP() << "needs sm_80 or later";
        if (spec_.kind != Misaligned) return run(kShiftNone);
        run(kShiftAll);
        for (int block = 0, count = blocks_made; block < count && !HasFailure(); block++) {
            SCOPED_TRACE(format("with tensor %d of the case moved by one element", block));
            run(block);
        }
    }

  private:
    void run(int shift) {
        blocks_made = 0;
        shifted_block = shift;
        seeds = 0x9E3779B97F4A7C15ULL;
        checks_made = 0;
        spec_.body();
        shifted_block = kShiftNone;
        EXPECT_GT(checks_made, 0) << "this case checked nothing";
    }

    const CaseSpec& spec_;
};

void register_cases() {
    BackEnd back_end = BackEnd::Gpu;
    try {
        back_end = open_back_end();
    } catch (const Error&) {
        // A GPU's program without its GPU can still list its cases. If they are run, each fails with this error.
    }
    for (const CaseSpec& spec : all_cases()) {
        if (!can_ever_run(spec, back_end)) continue;
        const char* prefix = spec.kind == Large ? "Large_" : spec.kind == Misaligned ? "Misaligned_" : "";
        testing::RegisterTest(spec.suite, (prefix + spec.name).c_str(), nullptr, nullptr, __FILE__, __LINE__,
                              [&spec]() -> Case* { return new Case(spec); });
    }
}

std::string poison(size_t bytes) {
    std::string pattern(bytes, '\0');
    for (size_t i = 0; i < bytes; i++) pattern[i] = kPoison[i % 2];
    return pattern;
}

std::string download(const char* from, size_t bytes) {
    std::string host(bytes, '\0');
    if (bytes > 0) device::download(host.data(), from, bytes);
    return host;
}

void repeat(char* to, size_t bytes, const void* pattern, size_t pattern_bytes) {
    size_t done = std::min(bytes, pattern_bytes);
    if (done == 0) return;
    device::upload(to, pattern, done);
    for (; done < bytes; done *= 2) device::copy(to + done, to, std::min(done, bytes - done));
}

struct Findings {
    std::mutex mutex;
    std::atomic<int64_t> count{0};
    std::string text;
};

// `bytes` holds `count` elements, the first of which is element `offset` of its tensor.
void compare(const char* bytes, DType dtype, int64_t offset, int64_t count, const Reference& reference,
             Findings& findings) {
    parallel_for(count, 1 << 10, [&](int64_t first, int64_t end) {
        for (int64_t i = first; i < end; i++) {
            const double got =
                with_dtype(dtype, [&](auto tag) { return widen(reinterpret_cast<const decltype(tag)*>(bytes)[i]); });
            const Expected want = reference(i);
            if (std::abs(got - want.value) <= want.slack || findings.count++ >= 4) continue;
            const std::lock_guard<std::mutex> lock(findings.mutex);
            const int64_t index = offset + i;
            findings.text += format("  [%lld] is %.9g, not %.9g within %.3g\n", static_cast<long long>(index), got,
                                    want.value, want.slack);
        }
    });
}

}  // namespace

void add_case(const char* suite, const std::string& name, Kind kind, std::function<void()> body, Need need) {
    all_cases().push_back({suite, name, kind, need, std::move(body)});
}

void expect(bool holds, const std::string& claim) {
    checks_made++;
    if (!holds) ADD_FAILURE() << "Expected: " << claim;
}

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
    static const int64_t cores = std::clamp(std::thread::hardware_concurrency(), 1u, 16u);
    const int64_t pieces = std::min(cores, ceil_div(count, grain));
    std::vector<std::thread> threads;
    for (int64_t p = 1; p < pieces; p++) threads.emplace_back(body, count * p / pieces, count * (p + 1) / pieces);
    if (pieces > 0) body(0, count / pieces);
    for (std::thread& thread : threads) thread.join();
}

uint32_t next_seed() { return random_u32(seeds); }

std::vector<int> random_ids(int64_t count, int limit) {
    std::vector<int> ids(count);
    for (int& id : ids) id = static_cast<int>(next_seed() % limit);
    return ids;
}

Block::Block(size_t element_bytes, int64_t count) : element_bytes_(element_bytes), count_(count) {
    static const bool rear_guard = std::getenv("LLMX_TEST_NO_GUARDS") == nullptr;
    const bool shifted = count > 0 && (blocks_made++ == shifted_block || shifted_block == kShiftAll);
    front_ = kGuardBytes + (shifted ? element_bytes : 0);
    rear_ = rear_guard ? kGuardBytes : 0;
    if (count == 0) return;
    static const std::string pattern = poison(1 << 16);
    memory_ = device::make_array<char>(front_ + bytes() + rear_);
    repeat(memory_.get(), front_ + bytes() + rear_, pattern.data(), pattern.size());
}

Block::~Block() {
    if (count_ == 0 || std::uncaught_exceptions() > 0) return;
    // Not through `expect`, since whole guards alone do not make a case one that checks something.
    EXPECT_TRUE(test::download(memory_.get(), front_) == poison(front_)) << "something was written before a tensor";
    EXPECT_TRUE(test::download(address() + bytes(), rear_) == poison(rear_)) << "something was written behind a tensor";
}

std::string Block::download() const { return test::download(address(), bytes()); }

void Block::fill(const void* pattern, size_t pattern_bytes) { repeat(address(), bytes(), pattern, pattern_bytes); }

void run_twice(std::initializer_list<const Block*> outputs, const std::function<void()>& op) {
    // Of the end of each output: downloads are most of the time on a GPU.
    static constexpr size_t kComparedBytes = 16 << 20;
    const auto tail = [](const Block* block) {
        const size_t bytes = std::min(block->bytes(), kComparedBytes);
        return download(block->address() + block->bytes() - bytes, bytes);
    };
    std::vector<device::Array<char>> before;
    for (const Block* block : outputs) {
        before.push_back(device::make_array<char>(block->bytes()));
        if (block->size() > 0) device::copy(before.back().get(), block->address(), block->bytes());
    }
    op();
    std::vector<std::string> first;
    for (const Block* block : outputs) {
        first.push_back(tail(block));
        if (block->size() > 0) device::copy(block->address(), before[first.size() - 1].get(), block->bytes());
    }
    op();
    for (size_t i = 0; i < first.size(); i++) {
        expect(tail(outputs.begin()[i]) == first[i], format("a second run gives the same bits in output %zu", i));
    }
}

std::string mismatches(const Block& got, DType dtype, int64_t period, const Reference& reference) {
    if (got.size() == 0) return "";
    // Past this many elements, evenly spaced repeats are checked, the first and the last among them.
    constexpr int64_t kMaxChecked = 1 << 25;
    const size_t width = size_of(dtype);
    const int64_t repeats = ceil_div(got.size(), period);
    const int64_t checked = std::min(repeats, std::max<int64_t>(2, kMaxChecked / period));
    const std::string all = checked == repeats ? got.download() : "";
    Findings findings;
    std::string first;
    for (int64_t k = 0; k < checked && findings.count == 0; k++) {
        const int64_t offset = k == 0 ? 0 : k * (repeats - 1) / (checked - 1) * period;
        const int64_t count = std::min(period, got.size() - offset);
        const std::string piece = all.empty() ? download(got.address() + offset * width, count * width) : "";
        const char* bytes = all.empty() ? piece.data() : all.data() + offset * width;
        if (k > 0 && std::memcmp(bytes, first.data(), count * width) == 0) continue;
        compare(bytes, dtype, offset, count, reference, findings);
        if (k == 0 && checked > 1) first.assign(bytes, count * width);
    }
    if (findings.count == 0) return "";
    return findings.text + format("  %lld wrong among %lld", static_cast<long long>(findings.count.load()),
                                  static_cast<long long>(period));
}

void expect_column_sums(const char* what, const Tensor<float>& sums, const std::vector<floatX>& rows, int64_t N) {
    const int64_t C = sums.size();
    expect_close(what, sums, [&](int64_t c) {
        const int64_t period = static_cast<int64_t>(rows.size()) / C;
        Sum sum;
        sum.add(sums.at(c));
        double squares = 0;
        for (int64_t n = 0; n < period; n++) {
            const double value = widen(rows[n * C + c]), times = occurrences(n, period, N);
            sum.add(value, times);
            squares += std::pow((kRound * std::abs(value) + kUnderflow) * times, 2);
        }
        return Expected{sum.total, sum.in_fp32().slack + 3 * std::sqrt(squares)};
    });
}

// ---- The harness must fail a broken op.

namespace {

void check_harness_finds_faults() {
    const std::vector<floatX> right = uniform(35);
    const auto finds_fault = [&](const Tensor<floatX>& got) {
        const auto reference = [&](int64_t i) { return rounded({widen(right[i]), 0}); };
        return !mismatches(got, dtype_of<floatX>, 35, reference).empty();
    };
    expect(!finds_fault(Tensor<floatX>(right, 100)), "right values pass");
    expect(finds_fault(Tensor<floatX>(100)), "an output that was not written fails");
    for (const float wrong : {NAN, INFINITY, widen(right[99 % 35]) * static_cast<float>(1 + 4 * kRound)}) {
        const Tensor<floatX> got(right, 100);
        const floatX last = narrow<floatX>(wrong);
        device::upload(got.ptr() + 99, &last, sizeof last);
        expect(finds_fault(got), format("a last element of %g fails", wrong));
    }
}

const bool registered = (add_case("Harness", "FindsFaults", Small, check_harness_finds_faults), true);

}  // namespace
}  // namespace llmc::test

int main(int argc, char** argv) {
    testing::InitGoogleTest(&argc, argv);
    llmc::test::register_cases();
    return RUN_ALL_TESTS();
}
