// `main` of train_gpt2cu, train_gpt2fp32cu and train_gpt2.
#include "llmc/base/error.h"
#include "llmc/train/run.h"

int main(int argc, char** argv) {
    return llmc::report_errors([&] {
        const auto options = llmc::parse_train_options({argv + 1, argv + argc}, llmc::TrainProgram::kTrainGpt2);
        return options ? llmc::train(*options) : 0;
    });
}
