// What `llmx doctor` finds out about the machine, and what it makes of that.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace llmc {

struct Card {
    std::string name, driver;
    int capability;  // 90 for 9.0
    int used_mib, total_mib;
};

struct Machine {
    int processors = 0;  // that this process may use
    double load = 0;
    uint64_t memory = 0, available_memory = 0, free_disk = 0;  // the disk is the working directory's
    std::string huge_pages, governor;                          // the kernel's settings; empty if it has none
    std::vector<Card> cards;                                   // as nvidia-smi lists them
    bool has_nvidia_hardware = false;                          // on the PCI bus, with a driver or without
};

Machine inspect_machine();
// `cuda_built_for` is the compute capabilities that llmx-cuda has code for; empty if there is no llmx-cuda.
std::vector<std::string> speed_advice(const Machine& machine, const std::vector<int>& cuda_built_for,
                                      bool cuda_in_fp16);

}  // namespace llmc
