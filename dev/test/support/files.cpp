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

std::string test_data(const std::string& relative) {
    const char* folder = std::getenv("LLMX_TEST_DATA");
    if (folder == nullptr || *folder == '\0') fail("LLMX_TEST_DATA is not set");
    return (fs::absolute(folder) / relative).string();
}

std::string why_no_fixtures() {
    try {
        return fs::exists(test_data("compat/fixtures")) ? "" : "LLMX_TEST_DATA has no compat/fixtures";
    } catch (const Error& error) {
        return error.what();
    }
}

}  // namespace llmc::test
