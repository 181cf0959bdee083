// What a back end plugs into the norm checks, and the guarded tensors that the checks hand it.
#pragma once

#include <algorithm>
#include <cstring>
#include <new>
#include <vector>

#include "llmc/norm.h"

namespace llmc::norm_test {

// Memory is the host's unless the four memory functions are overridden.
class Backend {
  public:
    virtual ~Backend() = default;
    virtual void forward(const NormForward& args) = 0;
    virtual void backward(const NormBackward& args) = 0;
    virtual size_t backward_workspace(const NormBackward& args) = 0;

    virtual void* allocate(size_t bytes) { return operator new (bytes, std::align_val_t{256}); }
    virtual void release(void* memory) { operator delete (memory, std::align_val_t{256}); }
    virtual void upload(void* to, const void* host, size_t bytes) { std::memcpy(to, host, bytes); }
    virtual void download(void* host, const void* from, size_t bytes) { std::memcpy(host, from, bytes); }  // waits
};

// An array on the host and its copy on the back end. It starts as poison, which is NaN in every type, and lies between
// guards of poison, `shift` elements past a 256-byte boundary.
class Tensor {
  public:
    Tensor(Backend& backend, DType type, int64_t count, int shift = 0)
        : backend_(backend),
          type_(type),
          begin_(kFrontGuard + shift * size_of(type)),
          end_(begin_ + count * size_of(type)),
          host_(end_ + kBackGuard, kPoison),
          device_(static_cast<unsigned char*>(backend.allocate(host_.size()))) {}
    Tensor(const Tensor&) = delete;
    Tensor& operator=(const Tensor&) = delete;
    ~Tensor() { backend_.release(device_); }

    DType type() const { return type_; }
    void* host() { return host_.data() + begin_; }
    void* device() { return device_ + begin_; }
    std::vector<unsigned char> bytes() const { return {host_.data() + begin_, host_.data() + end_}; }

    void set(int64_t i, float value) {
        with_dtype(type_, [&](auto tag) { static_cast<decltype(tag)*>(host())[i] = narrow<decltype(tag)>(value); });
    }
    void poison() { std::fill(host_.begin(), host_.end(), kPoison); }
    void upload() { backend_.upload(device_, host_.data(), host_.size()); }

    // Fetches the back end's copy. Returns false if a byte has changed in the guards, or anywhere unless `writable`.
    bool download(bool writable) {
        const std::vector<unsigned char> before = host_;
        backend_.download(host_.data(), device_, host_.size());
        if (!writable) return before == host_;
        return std::equal(host_.data(), host_.data() + begin_, before.data()) &&
               std::equal(host_.data() + end_, host_.data() + host_.size(), before.data() + end_);
    }

  private:
    static constexpr unsigned char kPoison = 0xff;
    static constexpr size_t kFrontGuard = 256;
#ifdef __SANITIZE_ADDRESS__
    static constexpr size_t kBackGuard = 0;  // the sanitizer's own guard catches reads too
#else
    static constexpr size_t kBackGuard = 256;
#endif

    Backend& backend_;
    DType type_;
    size_t begin_, end_;
    std::vector<unsigned char> host_;
    unsigned char* device_;
};

}  // namespace llmc::norm_test
