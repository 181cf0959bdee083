// Scratch folders, whole files and outside test data.
#pragma once

#include <string>

namespace llmc::test {

// A new empty folder, removed with all it holds.
class TempDir {
  public:
    TempDir();
    ~TempDir();
    TempDir(const TempDir&) = delete;
    TempDir& operator=(const TempDir&) = delete;

    const std::string& path() const { return path_; }
    std::string operator/(const std::string& name) const { return path_ + "/" + name; }

  private:
    std::string path_;
};

std::string read_bytes(const std::string& path);
void write_bytes(const std::string& path, const std::string& bytes);

// A path in the checkout. Tests run from its root.
std::string project_path(const std::string& relative);

// A path under $LLMX_TEST_DATA, which holds public text (data/) and may hold llm.c's fixtures (compat/fixtures/).
std::string test_data(const std::string& relative);
// Why the tests that need those fixtures cannot run; empty if they can.
std::string why_no_fixtures();

#define SKIP_WITHOUT_TEST_DATA() \
    if (!llmc::test::why_no_fixtures().empty()) GTEST_SKIP() << llmc::test::why_no_fixtures()

}  // namespace llmc::test
