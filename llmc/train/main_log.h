// main.log, in llm.c's three kinds of line.
#pragma once

#include <cstdio>
#include <string>

namespace llmc {

class MainLog {
  public:
    // Keeps only the lines of steps before `first_step`. The run writes the later ones again, so that a resumed run's
    // log is that of an unbroken one.
    MainLog(const std::string& folder, int first_step);
    ~MainLog();
    MainLog(const MainLog&) = delete;
    MainLog& operator=(const MainLog&) = delete;

    void train(int step, float loss, float rate, float grad_norm);
    void validation(int step, float loss);
    void hellaswag(int step, double accuracy);
    void sync();  // to disk

  private:
    void append(const std::string& line);
    void check(bool succeeded);

    std::string path_;
    std::FILE* file_;
    bool failed_ = false;
};

}  // namespace llmc
