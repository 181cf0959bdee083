#include <algorithm>

#include "dev/cuda/harness/arrays.h"
#include "llmc/cuda_utils.cuh"

namespace llmc::lab {
namespace {

using cuda::check;
constexpr int kPoison = 0xff;

// Fills `count` elements in each of `sets` that lie `pitch` elements apart.
template <class T>
__global__ void fill_kernel(T* array, int64_t count, int64_t pitch, int sets, uint32_t seed, Range range) {
    for (int64_t i = cuda::global_thread(); i < count * sets; i += int64_t{gridDim.x} * blockDim.x) {
        uint64_t z = (static_cast<uint64_t>(i) + (uint64_t{seed} << 48)) * 0x9e3779b97f4a7c15u;
        z = (z ^ (z >> 29)) * 0xbf58476d1ce4e5b9u;
        const float unit = static_cast<float>(z >> 40) * 0x1p-24f;
        array[i / count * pitch + i % count] = cuda::from_float<T>(range.low + unit * (range.high - range.low));
    }
}

}  // namespace

Array::Array(std::string name, DType type, int64_t count, int sets)
    : name_(std::move(name)),
      type_(type),
      count_(count),
      sets_(sets),
      pitch_(round_up(count * size_of(type), kGuardBytes) + kGuardBytes) {
    const size_t bytes = kGuardBytes + sets_ * pitch_;
    if (cudaMalloc(&memory_, bytes) != cudaSuccess) fail("the GPU has no room for %s: %zu bytes", name_.c_str(), bytes);
    poison();
}

Array::~Array() { cudaFree(memory_); }

const void* Array::on_host() {
    host_.resize(count_ * size_of(type_));
    check(cudaMemcpy(host_.data(), at(0), host_.size(), cudaMemcpyDeviceToHost), "download an array");
    return host_.data();
}

void Array::fill(uint32_t seed, Range range) {
    const int64_t threads = std::min<int64_t>(count_ * sets_, 2048 * cuda::device_limits().sm_count);
    with_dtype(type_, [&](auto tag) {
        using T = decltype(tag);
        cuda::launch(fill_kernel<T>, cuda::thread_per_item(threads, nullptr), at<T>(0), count_, pitch_ / sizeof(T),
                     sets_, seed, range);
    });
}

void Array::poison() { check(cudaMemset(memory_, kPoison, kGuardBytes + sets_ * pitch_), "poison an array"); }

bool Array::guards_hold() {
    const size_t bytes = count_ * size_of(type_), behind = pitch_ - bytes;
    std::vector<unsigned char> guards(kGuardBytes + behind);
    check(cudaMemcpy(guards.data(), memory_, kGuardBytes, cudaMemcpyDeviceToHost), "download a guard");
    check(cudaMemcpy(guards.data() + kGuardBytes, at<char>(0) + bytes, behind, cudaMemcpyDeviceToHost),
          "download a guard");
    return std::all_of(guards.begin(), guards.end(), [](unsigned char byte) { return byte == kPoison; });
}

Array& Arrays::add(const std::string& name, DType type, int64_t count, int sets, bool filled, Range range) {
    entries_.emplace_back(name, type, count, sets, filled, range);
    if (filled) reset(entries_.size() - 1);
    return entries_.back().array;
}

Array& Arrays::input(const std::string& name, DType type, int64_t count, Range range) {
    return add(name, type, count, sets_, true, range);
}

Array& Arrays::parameter(const std::string& name, DType type, int64_t count, Range range) {
    return add(name, type, count, 1, true, range);
}

Array& Arrays::output(const std::string& name, DType type, int64_t count) {
    return add(name, type, count, sets_, false, {});
}

Array& Arrays::workspace(size_t bytes) {
    return add("the workspace", DType::FP32, ceil_div(static_cast<int64_t>(bytes), sizeof(float)), 1, false, {});
}

void Arrays::reset(size_t index) {
    Entry& entry = entries_[index];
    entry.array.poison();
    if (entry.is_filled) entry.array.fill(static_cast<uint32_t>(index), entry.range);
}

void Arrays::reset() {
    for (size_t index = 0; index < entries_.size(); index++) reset(index);
}

std::string Arrays::broken_guard() {
    for (Entry& entry : entries_) {
        if (!entry.array.guards_hold()) return entry.array.name() + " was overrun";
    }
    return {};
}

}  // namespace llmc::lab
