#include "llmc/train/step_profile.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/ops/kernel_choice.h"

namespace llmc {
namespace {

constexpr int kOther = 0;  // the slot of whatever finds no other

bool same(const profile::Work& a, const profile::Work& b) {
    return std::strcmp(a.name, b.name) == 0 && a.from == b.from && a.to == b.to && a.flops == b.flops &&
           a.bytes == b.bytes && a.fp8 == b.fp8;
}

std::string label_of(const profile::Work& work) {
    if (work.from == 0) return work.name;
    return format("%s %lld>%lld%s", work.name, static_cast<long long>(work.from), static_cast<long long>(work.to),
                  work.fp8 ? " fp8" : "");
}

std::string rate_and_share(const profile::Work& work, double seconds, const device::Info& device) {
    const bool computes = work.flops > 0;
    const double rate = (computes ? work.flops : work.bytes) / seconds;
    const double limit = computes ? device.peak_flops * (work.fp8 ? 2 : 1) : device.peak_bandwidth;
    if (rate == 0) return "";
    return format(" %9.0f %-7s", rate / 1e9, computes ? "GFLOP/s" : "GB/s") +
           (limit > 0 ? format(" %5.0f%%", 100 * rate / limit) : "");
}

}  // namespace

StepProfile::StepProfile() : clock_(device::make_array<profile::Clock>(1)), rows_{{{"other"}, "other"}} {
    profile::recorder = this;
}

StepProfile::~StepProfile() { profile::recorder = nullptr; }

void StepProfile::mark(const profile::Work& work) {
    size_t slot = 0;
    while (slot < rows_.size() && !same(rows_[slot].work, work)) slot++;
    if (slot == profile::kSlots) slot = kOther;
    if (slot == rows_.size()) rows_.push_back({work, label_of(work)});
    profile::stamp(clock_.get(), static_cast<int>(slot), rows_[slot].label.c_str());
}

void StepProfile::discard() { device::zero(clock_.get(), sizeof(profile::Clock)); }

void StepProfile::end_step() {
    profile::Clock clock{};
    profile::stamp(clock_.get(), kOther, nullptr);
    device::download(&clock, clock_.get(), sizeof clock);
    for (size_t slot = 0; slot < rows_.size(); slot++) {
        rows_[slot].ns += static_cast<double>(clock.ns[slot]);
        rows_[slot].calls += static_cast<double>(clock.calls[slot]);
    }
    steps_++;
    discard();
}

std::string StepProfile::table() const {
    if (steps_ == 0) return "no profile: it needs a step after the first, which warms up, that is not skipped\n";
    std::vector<Row> rows(rows_.begin(), rows_.end());
    std::stable_sort(rows.begin(), rows.end(), [](const Row& a, const Row& b) { return a.ns > b.ns; });
    double total_ns = 0;
    for (const Row& row : rows) total_ns += row.ns;

    const device::Info device = device::info();
    std::string table = format("%-40s %6s %9s %9s %6s %17s %6s\n", format("profile of %d steps", steps_).c_str(),
                               "calls", "ms a call", "ms a step", "share", "rate", "limit");
    for (const Row& row : rows) {
        if (row.ns == 0) continue;
        table += format("%-40s %6.0f %9.3f %9.3f %5.1f%%", row.label.c_str(), row.calls / steps_,
                        row.ns / row.calls / 1e6, row.ns / steps_ / 1e6, 100 * row.ns / total_ns) +
                 rate_and_share(row.work, row.ns / row.calls / 1e9, device) + "\n";
    }
    table += format("%-40s %26.3f\n", "all", total_ns / steps_ / 1e6);
    for (const auto& [op, kernels] : kernels_in_use) {
        std::string names;
        for (const std::string& kernel : kernels) names += (names.empty() ? "" : ", ") + kernel;
        table += format("kernels for %s: %s\n", op.c_str(), names.c_str());
    }
    return table;
}

}  // namespace llmc
