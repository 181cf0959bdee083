#include "dev/test/launches/limits.h"

#include <dlfcn.h>

#include <filesystem>
#include <map>
#include <sstream>

#include "dev/test/support/process.h"
#include "llmc/base/dtype.h"

namespace llmc::test {
namespace {

struct Symbols {
    std::map<uintptr_t, std::string> functions;  // by their offsets in the program
    std::map<std::string, size_t> variables;     // their sizes
};

Symbols read_symbols() {
    const Outcome listed = run({"/usr/bin/env", "nm", "--demangle", "--print-size", "--defined-only", "--format=sysv",
                                std::filesystem::read_symlink("/proc/self/exe").string()});
    if (listed.exit_code != 0) fail("nm failed: %s", listed.err.c_str());
    Symbols symbols;
    std::istringstream lines(listed.out);
    for (std::string line; std::getline(lines, line);) {
        std::vector<std::string> fields;  // name, value, class, type, size
        std::istringstream parts(line);
        for (std::string field; std::getline(parts, field, '|');) fields.push_back(field);
        if (fields.size() < 5) continue;
        const std::string name = fields[0].substr(0, fields[0].find_last_not_of(' ') + 1);
        if (contains(fields[3], "FUNC")) symbols.functions[std::strtoull(fields[1].c_str(), nullptr, 16)] = name;
        if (contains(fields[3], "TLS")) symbols.variables[name] = std::strtoull(fields[4].c_str(), nullptr, 16);
    }
    return symbols;
}

// A kernel's name says which instructions it takes. wgmma exists on 9.0 alone.
bool runs_on(const std::string& name, int arch) {
    if (contains(name, "sm90")) return arch == 90;
    if (contains(name, "sm80_attention") && contains(name, "fp16")) return arch >= 75;
    return arch >= 80 || !(contains(name, "sm80") || contains(name, "fused_decode"));
}

}  // namespace

const Kernel& kernel_at(const void* address) {
    static const Symbols symbols = read_symbols();
    static std::map<const void*, Kernel> kernels;
    if (const auto known = kernels.find(address); known != kernels.end()) return known->second;
    auto function = symbols.functions.find(reinterpret_cast<uintptr_t>(address));
    if (Dl_info program; function == symbols.functions.end() && dladdr(address, &program))  // position-independent
        function = symbols.functions.find(static_cast<const char*>(address) - static_cast<char*>(program.dli_fbase));
    if (function == symbols.functions.end()) fail("a kernel is not in the symbol table");
    // A template's name begins with its return type, and those of its variables do not.
    Kernel kernel{function->second.substr(function->second.rfind("void ", 0) == 0 ? 5 : 0), 0};
    for (const auto& [name, bytes] : symbols.variables) {
        if (name.rfind(kernel.name + "::", 0) == 0) kernel.shared_bytes += bytes;
    }
    return kernels[address] = kernel;
}

std::string objection(const Kernel& kernel, const cuda::Launch& how, const cuda::DeviceLimits& card) {
    const dim3 grid = how.grid, block = how.block;
    const int64_t blocks = int64_t{grid.x} * grid.y * grid.z, threads = int64_t{block.x} * block.y * block.z;
    const size_t shared = kernel.shared_bytes + how.shared_bytes;
    if (!runs_on(kernel.name, card.arch)) return format("its instructions are not those of sm_%d", card.arch);
    // That is what a persistent kernel gets if no block of it fits on an SM, and `launch` would do nothing.
    if (grid.x == 0) return "its grid is empty along x";
    if (grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
        return format("its grid is %u x %u x %u", grid.x, grid.y, grid.z);
    if (threads == 0 || threads > 1024 || block.z > 64)
        return format("its block is %u x %u x %u", block.x, block.y, block.z);
    if (kernel.shared_bytes > 48 << 10) return format("it has %zu bytes of static shared memory", kernel.shared_bytes);
    if (shared > static_cast<size_t>(card.shared_per_block))
        return format("it takes %zu bytes of shared memory", shared);
    // Larger clusters are not portable: a GPC of a MIG slice or of a smaller card may not hold one.
    if (how.cluster > (card.arch >= 90 ? 8 : 1) || grid.x % how.cluster != 0)
        return format("it has clusters of %d in a grid of %u", how.cluster, grid.x);
    const auto taken = static_cast<int64_t>(std::max<size_t>(shared + emulator::reserved_shared(card.arch), 1));
    constexpr int64_t kBlocksPerSm = 16;  // the least of any card
    const int64_t resident = card.sm_count * std::min({emulator::threads_per_sm(card.arch) / round_up(threads, 32),
                                                       card.shared_per_sm / taken, kBlocksPerSm});
    if (how.cooperative && blocks > resident)
        return format("it is cooperative, and only %d of its blocks are resident", static_cast<int>(resident));
    return "";
}

}  // namespace llmc::test
