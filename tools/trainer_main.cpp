// `main` of train_gpt2cu, train_gpt2fp32cu and train_gpt2.
#include "llmc/io/standard_streams.h"
#include "llmc/train/run.h"

int main(int argc, char** argv) {
    return llmc::run_command([&] {
        const auto flags = llmc::parse_train_flags({argv + 1, argv + argc}, llmc::TrainProgram::TrainGpt2);
        return flags ? llmc::train(*flags) : 0;
    });
}
