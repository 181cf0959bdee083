// Fits a trained model's activations into e4m3, whose normal values run from 2^-6 to 448.
//
// A norm's output and attention's have a range that fits as it is. The MLP's activation is unbounded, and its size
// varies a hundredfold between layers, so each layer gets a scale. In a few layers a trained model also has massive
// activations: on one or two tokens, some values are thousands of times the rest. No scale serves both those and the
// ordinary values, so such a matrix stays in floatX.
#pragma once

#include <string>
#include <vector>

#include "llmc/gpt2.h"

namespace llmc {

// From one batch, as the Runner's `logits` would take it. There is one for each block.
std::vector<Fp8Scales> measure_fp8_scales(Runner& runner, const ModelConfig& config, const int* inputs,
                                          const int* positions = nullptr);

// For a notice, such as "the MLP of layers 11, 28". Empty if all that the scope covers is in FP8.
std::string left_out_of_fp8(const std::vector<Fp8Scales>& scales, Fp8Scope scope);

}  // namespace llmc
