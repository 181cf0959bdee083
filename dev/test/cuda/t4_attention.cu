// The mma.sync attention kernels in fp16 at GPT-2's head size, for `make t4-machine-code` to read.
#include "llmc/cuda/attention/sm80.cuh"

namespace llmc::cuda::sm80_attention {

using Tiles = TuringTilings<128>;
template __global__ void forward_kernel<fp16, 64, Tiles::Forward>(Attention<fp16>, Schedule);
template __global__ void query_backward_kernel<fp16, 64, Tiles::Queries>(Attention<fp16>, Schedule);
template __global__ void key_backward_kernel<fp16, 64, Tiles::Keys>(Attention<fp16>, Schedule);

}  // namespace llmc::cuda::sm80_attention
