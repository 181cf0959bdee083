/* LayerNorm and RMSNorm for C. The llmx_cpu_ functions are in libllmx_cpu.so, the llmx_cuda_ ones in libllmx_cuda.so,
 * and a program may link both. No call allocates tensor memory, keeps a pointer, prints or exits. Any thread may call.
 *
 * A tensor is N = samples * channels * rows rows of `width` adjacent elements. Only `inp` may be strided. Null means
 * absent. Start from llmx_norm_forward_defaults or llmx_norm_backward_defaults, which set `size`: later versions add
 * fields at the end, where zero means what happens today. */
#ifndef LLMX_NORM_H
#define LLMX_NORM_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LLMX_ABI_VERSION 1

typedef enum llmx_status {
    LLMX_OK = 0,
    LLMX_INVALID_ARGUMENT = 1, /* nothing was written */
    LLMX_UNSUPPORTED = 2,      /* the arguments use a field that this version lacks; nothing was written */
    LLMX_BACKEND_ERROR = 3     /* CUDA or the host failed */
} llmx_status;

enum { LLMX_LAYER_NORM = 0, LLMX_RMS_NORM = 1 }; /* RMSNorm neither reads nor writes `mean` */
enum { LLMX_FP32 = 0, LLMX_BF16 = 1, LLMX_FP16 = 2 };

typedef struct llmx_layout {
    int64_t rows, channels, samples;
    int64_t row_stride, channel_stride, sample_stride; /* in elements; unused where the extent is 1 */
} llmx_layout;

/* x = inp + residual, rounded to dtype; out = rope(((x - mean) * rstd * weight + bias) * scale), in fp32. */
typedef struct llmx_norm_forward_args {
    size_t size;
    int32_t kind;
    int32_t dtype;            /* of inp, residual, out and sum */
    int32_t param_dtype;      /* of weight and bias: dtype or LLMX_FP32 */
    int32_t reuse_statistics; /* not 0: read mean and rstd instead of computing them */
    float eps, scale;
    int64_t width;
    llmx_layout layout;

    const void* inp;
    const void* residual;
    const void* weight; /* (width) */
    const void* bias;   /* (width) */
    void* out;          /* required; may be a dense inp */
    void* sum;          /* receives x; only with residual; may be residual or a dense inp, but not out */
    float* mean;        /* (N) */
    float* rstd;        /* (N) */

    const float* rope_table;       /* (positions, width): width/2 cosines, then as many sines; pairs i, i + width/2 */
    const int32_t* rope_positions; /* one for each token, each a row of the table; null: the token's index */
    int64_t rope_rows_per_token;   /* row n belongs to token n / rope_rows_per_token */
} llmx_norm_forward_args;

/* The gradients of out = ((x - mean) * rstd * weight + bias) * scale. */
typedef struct llmx_norm_backward_args {
    size_t size;
    int32_t kind;
    int32_t dtype;       /* of dout, inp, dresidual and dinp */
    int32_t param_dtype; /* of weight: dtype or LLMX_FP32 */
    int32_t grad_dtype;  /* of dweight, dbias and dinp_sum: dtype or LLMX_FP32 */
    int32_t accumulate;  /* not 0: add to those three instead of overwriting them */
    float scale;
    int64_t width;
    llmx_layout layout;

    const void* dout;
    const void* inp; /* x, which is `sum` if the forward pass added a residual */
    const void* weight;
    const float* mean;
    const float* rstd;
    const void* dresidual; /* added to dinp */
    void* dinp;            /* required; may be dout or dresidual */
    void* dweight;         /* (width) */
    void* dbias;           /* (width) */
    void* dinp_sum;        /* (width) column sums of dinp */

    void* workspace; /* aligned to 16; its contents do not matter */
    size_t workspace_bytes;
} llmx_norm_backward_args;

/* For a dense (rows, width) tensor, with parameters of the same type, a scale of 1 and no pointer set. */
static inline llmx_norm_forward_args llmx_norm_forward_defaults(int kind, int dtype, int64_t rows, int64_t width) {
    const llmx_layout dense = {rows, 1, 1, width, 0, 0};
    llmx_norm_forward_args args;
    memset(&args, 0, sizeof args);
    args.size = sizeof args;
    args.kind = kind;
    args.dtype = args.param_dtype = dtype;
    args.eps = 1e-5f;
    args.scale = 1;
    args.width = width;
    args.layout = dense;
    args.rope_rows_per_token = 1;
    return args;
}

static inline llmx_norm_backward_args llmx_norm_backward_defaults(int kind, int dtype, int64_t rows, int64_t width) {
    const llmx_layout dense = {rows, 1, 1, width, 0, 0};
    llmx_norm_backward_args args;
    memset(&args, 0, sizeof args);
    args.size = sizeof args;
    args.kind = kind;
    args.dtype = args.param_dtype = args.grad_dtype = dtype;
    args.scale = 1;
    args.width = width;
    args.layout = dense;
    return args;
}

/* ---- Host memory. Calls return when the work is done. */

int llmx_cpu_abi_version(void);
/* Why this thread's latest failed call failed. */
const char* llmx_cpu_last_error(void);
llmx_status llmx_cpu_norm_forward(const llmx_norm_forward_args* args);
/* Set every other field first. Pointers are compared with null, and not followed. */
llmx_status llmx_cpu_norm_backward_workspace(const llmx_norm_backward_args* args, size_t* bytes);
llmx_status llmx_cpu_norm_backward(const llmx_norm_backward_args* args);

/* How many threads large calls use, for the whole process. They start on the first such call. */
enum {
    LLMX_THREADS_DEFAULT = 0, /* OMP_NUM_THREADS, or one for each usable core */
    LLMX_THREADS_OPENMP = -1  /* the calling program's OpenMP team; the default, in a build without OpenMP */
};
llmx_status llmx_cpu_set_threads(int threads);

/* ---- Memory of the current CUDA device. Calls queue work on `stream`, a cudaStream_t, and can be captured. */

int llmx_cuda_abi_version(void);
const char* llmx_cuda_last_error(void);
llmx_status llmx_cuda_norm_forward(const llmx_norm_forward_args* args, void* stream);
llmx_status llmx_cuda_norm_backward_workspace(const llmx_norm_backward_args* args, size_t* bytes);
llmx_status llmx_cuda_norm_backward(const llmx_norm_backward_args* args, void* stream);

#ifdef __cplusplus
}
#endif
#endif
