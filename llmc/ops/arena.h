// Many arrays in one device allocation.
#pragma once

#include "llmc/device.h"

namespace llmc {

// A layout is a function that calls `take` for each array. It runs once to measure and once more to hand out memory.
class Arena {
  public:
    template <class Layout>
    static size_t measure(Layout layout) {
        Arena dry_run;
        layout(dry_run);
        return dry_run.used_;
    }

    template <class Layout>
    void allocate(Layout layout) {
        memory_ = device::make_array<char>(measure(layout));
        used_ = 0;
        layout(*this);
    }

    template <class T>
    T* take(int64_t count) {
        const size_t start = used_;
        used_ += round_up(count * sizeof(T), 256);
        return memory_ ? reinterpret_cast<T*>(memory_.get() + start) : nullptr;
    }

  private:
    device::Array<char> memory_;
    size_t used_ = 0;
};

}  // namespace llmc
