#include "dev/test/support/files.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "llmc/base/error.h"

namespace llmc::test {

namespace fs = std::filesystem;

TempDir::TempDir() : path_((fs::temp_directory_path() / "llmx-test-XXXXXX").string()) {
    if (mkdtemp(path_.data()) == nullptr) fail("cannot make %s", path_.c_str());
}

TempDir::~TempDir() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
}

std::string read_bytes(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) fail("cannot read %s", path.c_str());
    std::ostringstream bytes;
    bytes << file.rdbuf();
    return bytes.str();
}

void write_bytes(const std::string& path, const std::string& bytes) {
    std::ofstream file(path, std::ios::binary);
    if (!(file << bytes << std::flush)) fail("cannot write %s", path.c_str());
}

std::string project_path(const std::string& relative) {
    static const fs::path root = fs::current_path();
    return (root / relative).string();
}

bool has_test_data() {
    const char* folder = std::getenv("LLMX_TEST_DATA");
    return folder != nullptr && *folder != '\0';
}

std::string test_data(const std::string& relative) {
    if (!has_test_data()) fail("LLMX_TEST_DATA is not set");
    return (fs::absolute(std::getenv("LLMX_TEST_DATA")) / relative).string();
}

}  // namespace llmc::test
