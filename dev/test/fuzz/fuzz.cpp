// libFuzzer's entry points for every file reader. scripts/fuzz.sh runs it.
//
//     fuzz --list
//     fuzz --reader=NAME [--corpus=FOLDER] [--cpu-seconds=N] [libFuzzer's arguments]
//
// An input is one byte that picks among the reader's formats, then that format's files with kNextFile between them.
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <ctime>
#include <set>

#include "dev/test/fuzz/formats.h"
#include "llmc/base/error.h"
#include "llmc/io/utf8.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/store/manifest.h"

namespace llmc::test {
namespace {

constexpr std::string_view kNextFile = "\n--next-file--\n";
constexpr uint64_t kMaxGrantedBytes = 1 << 18;

std::vector<Format> formats;
double cpu_seconds = 0;

const TempDir& scratch() {
    static const TempDir dir;
    return dir;
}

std::string flag(const std::vector<std::string>& arguments, const std::string& name) {
    for (const std::string& argument : arguments) {
        if (starts_with(argument, name + "=")) return argument.substr(name.size() + 1);
    }
    return "";
}

void lay_out(const Format& format, std::string_view input) {
    for (const std::string& name : format.files) {
        const size_t end = name == format.files.back() ? std::string::npos : input.find(kNextFile);
        write_bytes(scratch() / name, std::string(input.substr(0, end)));
        input.remove_prefix(end == std::string::npos ? input.size() : end + kNextFile.size());
    }
}

// An example that is refused would leave the fuzzer nothing to start from, so each is read first. With no folder, this
// only makes the scratch folder's subfolders.
void write_corpus(const std::string& folder) {
    int count = 0;
    for (size_t index = 0; index < formats.size(); index++) {
        const Format& format = formats[index];
        format.write_examples(scratch(), [&] {
            format.read(scratch());
            std::string input(1, static_cast<char>(index));
            for (const std::string& name : format.files) {
                input.append(read_bytes(scratch() / name)).append(name == format.files.back() ? "" : kNextFile);
            }
            if (!folder.empty()) write_bytes(folder + "/example-" + std::to_string(count++), input);
        });
    }
}

// The refusal, or an empty string.
std::string try_reading(const Format& format) {
    try {
        format.read(scratch());
    } catch (const NewerFormat&) {
    } catch (const Error& error) {
        const std::string message = error.what();
        require(message.find(scratch().path()) != std::string::npos, "a refusal names the file: " + message);
        const bool is_plain = to_valid_utf8(message, Controls::kEscape) == message;
        require(is_plain && message.find('\n') == std::string::npos, "a refusal is one line of text: " + message);
        return message;
    }
    return "";
}

// A changed header seldom fits its file's size by chance, so a reader that says what size it wants is given it.
bool grant_size(const Format& format, const std::string& refusal) {
    constexpr std::string_view kLead = " implies ";
    const size_t at = refusal.rfind(kLead);
    const uint64_t bytes = at == std::string::npos ? 0 : std::strtoull(&refusal[at + kLead.size()], nullptr, 10);
    return bytes > 0 && bytes <= kMaxGrantedBytes && ::truncate((scratch() / format.files[0]).c_str(), bytes) == 0;
}

int start(const std::vector<std::string>& arguments) {
    std::set<std::string> readers;
    for (const std::vector<Format>& group : {binary_formats(), text_formats()}) {
        for (const Format& format : group) {
            readers.insert(format.reader);
            if (format.reader == flag(arguments, "--reader")) formats.push_back(format);
        }
    }
    if (arguments == std::vector<std::string>{"--list"}) {
        for (const std::string& reader : readers) std::puts(reader.c_str());
        std::exit(0);
    }
    if (formats.empty()) fail("give --reader=NAME; --list has the names");
    write_corpus(flag(arguments, "--corpus"));
    cpu_seconds = std::atof(flag(arguments, "--cpu-seconds").c_str());
    return 0;
}

}  // namespace

void require(bool holds, const std::string& what) {
    if (holds) return;
    std::printf("it is not so that %s\n", to_valid_utf8(what, Controls::kEscape).c_str());
    std::fflush(stdout);
    std::abort();
}

}  // namespace llmc::test

extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
    if (llmc::report_errors([&] { return llmc::test::start({*arguments + 1, *arguments + *count}); })) std::exit(1);
    return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    using namespace llmc::test;
    // libFuzzer's own limit is of wall time, which says little on a busy machine. This signal asks it to finish.
    if (cpu_seconds > 0 && static_cast<double>(std::clock()) > cpu_seconds * CLOCKS_PER_SEC) std::raise(SIGUSR1);
    if (size == 0) return 0;
    const Format& format = formats[data[0] % formats.size()];
    lay_out(format, {reinterpret_cast<const char*>(data) + 1, size - 1});
    if (grant_size(format, try_reading(format))) try_reading(format);
    return 0;
}
