#include "llmc/train/main_log.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "llmc/error.h"
#include "llmc/io/file.h"
#include "llmc/io/notice.h"

namespace llmc {
namespace {

std::string lines_before(const std::string& log, int first_step) {
    std::string kept;
    for (size_t start = 0, end; (end = log.find('\n', start)) != std::string::npos; start = end + 1) {
        const bool has_step = log.compare(start, 2, "s:") == 0;
        if (has_step && std::strtol(&log[start + 2], nullptr, 10) < first_step)
            kept.append(log, start, end + 1 - start);
    }
    return kept;
}

}  // namespace

MainLog::MainLog(const std::string& folder, int first_step) : path_(join_path(folder, "main.log")) {
    const bool has_past = first_step > 0 && path_exists(path_);
    write_file(path_, has_past ? lines_before(read_file(path_, UINT32_MAX), first_step) : "");
    file_ = std::fopen(path_.c_str(), "ae");
    if (!file_) fail("cannot write %s: %s", path_.c_str(), std::strerror(errno));
}

MainLog::~MainLog() { std::fclose(file_); }

void MainLog::train(int step, float loss, float rate, float grad_norm) {
    append(format("s:%d trl:%.4f lr:%.6f norm:%.2f\n", step, loss, rate, grad_norm));
}
void MainLog::validation(int step, float loss) { append(format("s:%d tel:%.4f\n", step, loss)); }
void MainLog::hellaswag(int step, double accuracy) { append(format("s:%d eval:%.4f\n", step, accuracy)); }

void MainLog::sync() { check(::fsync(::fileno(file_)) == 0); }

void MainLog::append(const std::string& line) {
    check(std::fputs(line.c_str(), file_) >= 0 && std::fflush(file_) == 0);
}

// A lost line is not worth the steps since the last checkpoint.
void MainLog::check(bool succeeded) {
    if (!succeeded && !failed_) notice("cannot write %s: %s; training goes on", path_.c_str(), std::strerror(errno));
    failed_ = !succeeded;
}

}  // namespace llmc
