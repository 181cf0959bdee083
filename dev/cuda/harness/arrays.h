// The device arrays of one problem: seeded inputs, poisoned outputs and guard bytes, in enough sets to outgrow the
// cache.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "llmc/base/dtype.h"
#include "llmc/cuda/common/launch_types.h"

namespace llmc::lab {

// Values are uniform in [low, high).
struct Range {
    float low = -1, high = 1;
};

class Array {
  public:
    Array(std::string name, DType type, int64_t count, int sets);
    ~Array();
    Array(const Array&) = delete;
    Array& operator=(const Array&) = delete;

    const std::string& name() const { return name_; }
    DType type() const { return type_; }

    template <class T = void>
    T* at(int set) const {
        return reinterpret_cast<T*>(memory_ + kGuardBytes + set % sets_ * pitch_);
    }

    // A fresh copy of set 0, valid until the next call.
    const void* on_host();

    void fill(uint32_t seed, Range range);
    void poison();       // NaN in every type, guards too
    bool guards_hold();  // around set 0

  private:
    static constexpr size_t kGuardBytes = 256;

    std::string name_;
    DType type_;
    int64_t count_;
    int sets_;
    size_t pitch_;
    unsigned char* memory_ = nullptr;
    std::vector<unsigned char> host_;
};

// Device memory that the harness neither fills nor poisons.
template <class T>
class Kept {
  public:
    explicit Kept(int64_t count) { cuda::check(cudaMalloc(&memory_, count * sizeof(T)), "allocate an array"); }
    ~Kept() { cudaFree(memory_); }
    Kept(const Kept&) = delete;
    Kept& operator=(const Kept&) = delete;
    T* get() const { return memory_; }

  private:
    T* memory_ = nullptr;
};

class Arrays {
  public:
    explicit Arrays(int sets) : sets_(sets) {}
    int sets() const { return sets_; }

    // Inputs and outputs have a copy in each set. A parameter has one, as a layer's weights do.
    Array& input(const std::string& name, DType type, int64_t count, Range range = {});
    Array& parameter(const std::string& name, DType type, int64_t count, Range range = {});
    Array& output(const std::string& name, DType type, int64_t count);
    Array& workspace(size_t bytes);

    // Refills the inputs, which a kernel may have worked on in place, and poisons the rest.
    void reset();
    // Empty, or which array was overrun.
    std::string broken_guard();

  private:
    struct Entry {
        Entry(const std::string& name, DType type, int64_t count, int sets, bool filled, Range values)
            : array(name, type, count, sets), is_filled(filled), range(values) {}
        Array array;
        bool is_filled;
        Range range;
    };
    Array& add(const std::string& name, DType type, int64_t count, int sets, bool filled, Range range);
    void reset(size_t index);

    int sets_;
    std::deque<Entry> entries_;
};

}  // namespace llmc::lab
