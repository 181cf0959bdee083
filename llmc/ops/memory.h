// The two ways in which the model holds device memory: flat vectors of parameters, and arenas of activations.
#pragma once

#include <algorithm>
#include <vector>

#include "llmc/device.h"

namespace llmc {

// A flat array of numbers on the device that the host reads and writes as fp32, whatever type it is held in.
class DeviceVector {
  public:
    DeviceVector() = default;
    DeviceVector(DType dtype, int64_t size)
        : dtype_(dtype), size_(size), bytes_(device::make_array<char>(size * size_of(dtype))) {}

    DType dtype() const { return dtype_; }
    int64_t size() const { return size_; }
    bool empty() const { return size_ == 0; }

    template <class T>
    T* as() const {
        return reinterpret_cast<T*>(bytes_.get());
    }

    // Rounds to nearest when the vector is narrower than fp32.
    void write(int64_t offset, const float* values, int64_t count) {
        if (dtype_ == DType::FP32) return device::upload(at(offset), values, count * sizeof(float));
        std::vector<uint16_t> staged(std::min(count, kPiece));
        for (int64_t done = 0; done < count; done += kPiece) {
            const int64_t piece = std::min(kPiece, count - done);
            convert(staged.data(), dtype_, values + done, DType::FP32, piece);
            device::upload(at(offset + done), staged.data(), piece * size_of(dtype_));
        }
    }

    void read(int64_t offset, float* values, int64_t count) const {
        if (dtype_ == DType::FP32) return device::download(values, at(offset), count * sizeof(float));
        std::vector<uint16_t> staged(std::min(count, kPiece));
        for (int64_t done = 0; done < count; done += kPiece) {
            const int64_t piece = std::min(kPiece, count - done);
            device::download(staged.data(), at(offset + done), piece * size_of(dtype_));
            convert(values + done, DType::FP32, staged.data(), dtype_, piece);
        }
    }

    std::vector<float> read() const {
        std::vector<float> values(size_);
        read(0, values.data(), size_);
        return values;
    }

  private:
    static constexpr int64_t kPiece = 1 << 22;
    char* at(int64_t offset) const { return bytes_.get() + offset * size_of(dtype_); }

    DType dtype_ = DType::FP32;
    int64_t size_ = 0;
    device::Array<char> bytes_;
};

// Many arrays in one allocation. A layout is a function that calls `take` for each array.
// It runs once to measure and once more to hand out memory.
class Arena {
  public:
    template <class Layout>
    static size_t measure(Layout layout) {
        Arena dry_run;
        layout(dry_run);
        return dry_run.used_;
    }

    template <class Layout>
    void allocate(Layout layout, void* (*source)(size_t) = device::allocate) {
        const size_t bytes = measure(layout);
        memory_.reset(bytes == 0 ? nullptr : static_cast<char*>(source(bytes)));
        used_ = 0;
        layout(*this);
    }

    template <class T>
    T* take(int64_t count) {
        const size_t start = used_;
        used_ += round_up(count * sizeof(T), 256);
        return memory_ ? reinterpret_cast<T*>(memory_.get() + start) : nullptr;
    }

    // Layouts that are never in use at the same time, and so start at the same address.
    template <class... Layouts>
    void overlay(Layouts... layouts) {
        const size_t start = used_;
        size_t end = start;
        ((used_ = start, layouts(), end = std::max(end, used_)), ...);
        used_ = end;
    }

  private:
    device::Array<char> memory_;
    size_t used_ = 0;
};

}  // namespace llmc
