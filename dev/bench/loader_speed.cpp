// What the loader costs in each data order: its start, its memory, and a batch of 64 x 1,024 from the page cache.
//
//     build/bench/loader_speed 'data/train_*.bin'
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "llmc/base/error.h"
#include "llmc/data/loader.h"
#include "llmc/io/progress.h"

namespace llmc {
namespace {

void measure(const std::string& pattern, DataOrder order) {
    constexpr int kBatches = 500;
    const Stopwatch opening;
    Loader loader({{pattern}, 64, 1024, INT32_MAX, true, 42, 0, 1, order});
    const double start_seconds = opening.seconds();

    // The first pass brings these batches into the page cache, and the second is timed.
    const LoaderState start = loader.state();
    for (int batch = 0; batch < kBatches; batch++) loader.next();
    loader.restore(start, "the start");
    std::vector<double> seconds(kBatches);
    for (double& taken : seconds) {
        const Stopwatch watch;
        loader.next();
        taken = watch.seconds();
    }
    std::sort(seconds.begin(), seconds.end());
    rusage usage{};
    ::getrusage(RUSAGE_SELF, &usage);
    std::printf("%-6s %s tokens in %zu shards: start %.2f s, peak %ld MiB, median batch %.3f ms\n", name_of(order),
                format_count(loader.total_tokens()).c_str(), loader.shards().size(), start_seconds,
                usage.ru_maxrss >> 10, 1000 * seconds[kBatches / 2]);
}

}  // namespace
}  // namespace llmc

int main(int argc, char** argv) {
    using llmc::DataOrder;
    return llmc::report_errors([&] {
        if (argc != 2) llmc::fail("usage: loader_speed GLOB");
        // A process for each, so that each has its own peak of memory.
        for (const DataOrder order : {DataOrder::Llmc, DataOrder::Global, DataOrder::Mixed}) {
            if (::fork() == 0) return llmc::measure(argv[1], order), 0;
            int status = 0;
            if (::wait(&status) < 0 || status != 0) return 1;
        }
        return 0;
    });
}
