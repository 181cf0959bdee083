// What a back end offers to code that moves data past its ops: checkpoints and the exchange between ranks.
#pragma once

#include <cstddef>
#include <memory>

namespace llmc::device {

// Host memory that `download` fills at full speed, which a GPU needs pinned. Null if it cannot be had.
std::shared_ptr<char> allocate_staging(size_t bytes);

// The cudaStream_t that the ops run on. Only the CUDA back end has it.
void* native_stream();

}  // namespace llmc::device
