#include "llmc/train/ranks.h"

#include <unistd.h>

#include <cinttypes>
#include <cstdlib>
#include <cstring>
#include <random>

#include "llmc/base/error.h"
#include "llmc/io/file.h"
#include "llmc/io/json.h"

namespace llmc {
namespace {

// Nodes may keep their data under different paths.
comm::Settings common_settings(const TrainFlags& options) {
    comm::Settings settings;
    for (const Setting& setting : settings_of(options)) {
        if (setting.kind == Setting::Kind::Plain) settings[setting.flag] = setting.value;
    }
    settings["--out"] = options.out.empty() ? "none" : "given";
    settings["--continue"] = options.resume ? "1" : "0";
    return settings;
}

// Each rank of a node takes a GPU of its own, or its share of the processors.
void open_own_device(const TrainFlags& flags) {
    const comm::Place& place = comm::place();
    device::Options own = flags.device;
    // A launcher or a container may show each rank a GPU of its own, and no other.
    if (!flags.given(flags.device.ordinal) && device::count() > 1) own.ordinal = place.local_rank;
    device::open(own);
    const device::Info info = device::info();
    if (info.backend != "cpu" || own.threads != 0) return;
    own.threads = std::max(1, info.processors / place.local_count);
    device::open(own);
}

std::string describe_shards(const std::optional<Loader>& loader) {
    if (!loader) return "none";
    uint32_t sample = 0;
    for (const Loader::Shard& shard : loader->shards()) sample = sample * 31 + shard.sample;
    return format("%zu with %" PRId64 " tokens (checksum %08x)", loader->shards().size(), loader->total_tokens(),
                  sample);
}

}  // namespace

int train_with_ranks(const TrainFlags& flags, const std::function<int(const TrainFlags&)>& train_rank) {
    if (comm::expected_place(flags.rendezvous).count == 1)
        device::open(flags.device);  // comm::run opens none for one rank
    return comm::run(
        flags.rendezvous, common_settings(flags), [&] { open_own_device(flags); }, [&] { return train_rank(flags); });
}

void require_shared_folder(const std::string& folder) {
    if (comm::place().count == 1) return;
    const std::string name = format(".ranks.%08x.partial", std::random_device()());
    if (comm::leads()) write_file(join_path(folder, name), "");
    const std::string mark = join_path(folder, comm::gather(name).front());
    const std::vector<int64_t> seen = comm::gather(path_exists(mark));
    if (comm::leads()) ::unlink(mark.c_str());
    for (size_t rank = 0; rank < seen.size(); rank++) {
        if (!seen[rank]) fail("-o: rank %zu does not see rank 0's folder; all nodes must share it", rank);
    }
}

void require_same_run(const Run& run) {
    if (comm::place().count == 1) return;
    Json own = Json::object();
    own.set("training shards", describe_shards(run.data.train)).set("validation shards", describe_shards(run.data.val));
    own.set("HellaSwag examples", std::to_string(run.data.hellaswag.size()))
        .set("model", config_to_json(run.plan.config));
    own.set("precision", name_of(device::info().precision));
    for (const auto& [flag, value] : common_settings(run.plan)) own.set(flag, value);
    const std::vector<std::string> all = comm::gather(own.dump());
    const Json first = Json::parse(all[0], "rank 0's settings");
    for (size_t rank = 1; rank < all.size(); rank++) {
        const Json other = Json::parse(all[rank], "a rank's settings");
        for (const Json& setting : first.members()) {
            const std::string value = other.string_or(setting.key(), "none");
            if (value == setting.string()) continue;
            fail("the ranks differ in their %s: rank 0 has %s, and rank %zu has %s", setting.key().c_str(),
                 setting.string().c_str(), rank, value.c_str());
        }
    }
}

}  // namespace llmc
