#include "llmc/watch/event_file.h"

#include <dirent.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "llmc/base/error.h"
#include "llmc/io/file.h"
#include "llmc/io/utf8.h"

namespace llmc {
namespace {

constexpr std::string_view kPrefix = "events.out.tfevents.", kSuffix = ".llmx";

// The field numbers of TensorFlow's event.proto, summary.proto and tensor.proto.
enum EventField { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7 };
enum ValueField { kTag = 1, kSimpleValue = 2, kTensor = 8, kMetadata = 9 };
enum TensorField { kDtype = 1, kShape = 2, kStringValue = 8 };
constexpr int kSummaryValue = 1, kPluginData = 1, kPluginName = 1, kStatus = 1;
constexpr int kStatusStart = 1, kDtypeString = 7;

template <class T>
std::string little_endian(T value) {
    return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string varint(uint64_t value) {
    std::string bytes;
    for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
    return bytes + static_cast<char>(value);
}

std::string whole_field(int number, uint64_t value) { return varint(number << 3) + varint(value); }
std::string double_field(int number, double value) { return varint(number << 3 | 1) + little_endian(value); }
std::string float_field(int number, float value) { return varint(number << 3 | 5) + little_endian(value); }
std::string bytes_field(int number, const std::string& bytes) {
    return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}

// The bytes, then their CRC-32C as TFRecord masks it.
std::string with_checksum(const std::string& bytes) {
    uint32_t crc = ~0u;
    for (const unsigned char byte : bytes) {
        crc ^= byte;
        for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (-(crc & 1) & 0x82F63B78u);
    }
    crc = ~crc;
    return bytes + little_endian<uint32_t>((crc >> 15 | crc << 17) + 0xA282EAD8u);
}

double unix_seconds() {
    return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// TensorBoard reads a folder's files in the order of their names, so the new one must come last whatever the clock
// says.
std::string next_path(const std::string& folder, bool keep_earlier) {
    auto stamp = static_cast<long long>(unix_seconds());
    for (const std::string& name : event_file_names(folder)) {
        stamp = std::max(stamp, std::min(std::strtoll(&name[kPrefix.size()], nullptr, 10), 9'999'999'998LL) + 1);
        if (!keep_earlier) ::unlink(join_path(folder, name).c_str());
    }
    return join_path(folder, std::string(kPrefix) + format("%010lld", stamp) + std::string(kSuffix));
}

}  // namespace

std::vector<std::string> event_file_names(const std::string& folder) {
    std::vector<std::string> names;
    DIR* listing = ::opendir(folder.c_str());
    if (!listing) return names;
    while (const dirent* entry = ::readdir(listing)) {
        if (starts_with(entry->d_name, kPrefix) && ends_with(entry->d_name, kSuffix)) names.emplace_back(entry->d_name);
    }
    ::closedir(listing);
    std::sort(names.begin(), names.end());
    return names;
}

EventFile::EventFile(const std::string& folder, int first_step) : file_(next_path(folder, first_step > 0), 0) {
    write_event(0, bytes_field(kFileVersion, "brain.Event:2"));
    write_event(first_step, bytes_field(kSessionLog, whole_field(kStatus, kStatusStart)));
}

void EventFile::scalars(int step, const std::vector<std::pair<const char*, double>>& values) {
    std::string summary;
    for (const auto& [tag, value] : values) {
        summary +=
            bytes_field(kSummaryValue, bytes_field(kTag, tag) + float_field(kSimpleValue, static_cast<float>(value)));
    }
    write_event(step, bytes_field(kSummary, summary));
}

// TensorBoard renders Markdown, in which only an indented block stays text.
void EventFile::text(int step, const char* tag, const std::string& text) {
    std::string block = "    ";
    for (const char letter : text) block += letter == '\n' || letter == '\r' ? "\n    " : std::string(1, letter);
    const std::string tensor =
        whole_field(kDtype, kDtypeString) + bytes_field(kShape, "") + bytes_field(kStringValue, block);
    const std::string metadata = bytes_field(kPluginData, bytes_field(kPluginName, "text"));
    const std::string value = bytes_field(kTag, tag) + bytes_field(kTensor, tensor) + bytes_field(kMetadata, metadata);
    write_event(step, bytes_field(kSummary, bytes_field(kSummaryValue, value)));
}

void EventFile::write_event(int step, const std::string& content) {
    const std::string event = double_field(kWallTime, unix_seconds()) + whole_field(kStep, step) + content;
    file_.append(with_checksum(little_endian<uint64_t>(event.size())) + with_checksum(event));
}

}  // namespace llmc
