// The driver's NVML for a machine of three GPUs, each with readings of its own. A handle points at its GPU.
#include <cstring>

namespace {

struct Card {
    const char* bus_id;
    unsigned load, degrees, milliwatts;
    unsigned long long throttle_causes;
};

constexpr Card kCards[] = {{"0000:1a:00.0", 10, 40, 100'000, 0x1},
                           {"0000:2b:00.0", 55, 60, 350'000, 0x1 | 0x20},
                           {"0000:3c:00.0", 99, 80, 699'000, 0x4}};
constexpr int kNotSupported = 3, kNotFound = 6;

template <class Value>
int answer(Value* to, Value value) {
    *to = value;
    return 0;
}

}  // namespace

extern "C" {

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, const Card** handle) {
    for (const Card& card : kCards) {
        if (std::strcmp(card.bus_id, bus_id) == 0) return answer(handle, &card);
    }
    return kNotFound;
}

int nvmlDeviceGetUtilizationRates(const Card* card, unsigned* compute_and_memory) {
    return answer(compute_and_memory, card->load) + answer(compute_and_memory + 1, card->load / 2);
}

int nvmlDeviceGetCurrentClocksThrottleReasons(const Card* card, unsigned long long* causes) {
    return answer(causes, card->throttle_causes);
}

int nvmlDeviceGetFanSpeed(const Card*, unsigned*) { return kNotSupported; }  // as on a server's GPUs
int nvmlDeviceGetClockInfo(const Card*, int clock, unsigned* mhz) { return answer(mhz, clock == 1 ? 1500u : 1u); }
int nvmlDeviceGetMaxClockInfo(const Card*, int clock, unsigned* mhz) { return answer(mhz, clock == 1 ? 1980u : 1u); }
int nvmlDeviceGetPowerUsage(const Card* card, unsigned* milliwatts) { return answer(milliwatts, card->milliwatts); }
int nvmlDeviceGetPowerManagementLimit(const Card*, unsigned* milliwatts) { return answer(milliwatts, 700'000u); }
int nvmlDeviceGetTemperature(const Card* card, int, unsigned* degrees) { return answer(degrees, card->degrees); }

}  // extern "C"
