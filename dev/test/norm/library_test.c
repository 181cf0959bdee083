/* libllmx_cpu.so as a C99 program meets it. The expected values are worked out by hand. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "bindings/c/llmx_norm.h"

static int failures = 0;

static void expect(int holds, const char* what, int line) {
    if (holds) return;
    printf("library_test.c:%d: %s; the last error is \"%s\"\n", line, what, llmx_cpu_last_error());
    failures++;
}
#define EXPECT(condition) expect(condition, #condition, __LINE__)

static int near(const float* values, double a, double b, double c, double d) {
    return fabs(values[0] - a) + fabs(values[1] - b) + fabs(values[2] - c) + fabs(values[3] - d) < 1e-5;
}

static int refused(llmx_status status, const char* cause) {
    return status == LLMX_INVALID_ARGUMENT && strstr(llmx_cpu_last_error(), cause) != NULL;
}

/* The mean is 5 and the deviation 2, so the row normalises to -1, -1, 1, 1. */
static const float kRow[4] = {3, 3, 7, 7}, kWeight[4] = {1, 2, 3, 4}, kBias[4] = {10, 10, 10, 10};

static llmx_norm_forward_args layer_norm_into(float* out) {
    llmx_norm_forward_args args = llmx_norm_forward_defaults(LLMX_LAYER_NORM, LLMX_FP32, 1, 4);
    args.eps = 0;
    args.inp = kRow;
    args.weight = kWeight;
    args.bias = kBias;
    args.out = out;
    return args;
}

static void test_forward(void) {
    float out[4], mean = 0, rstd = 0;
    llmx_norm_forward_args args = layer_norm_into(out);
    args.mean = &mean;
    args.rstd = &rstd;
    EXPECT(llmx_cpu_norm_forward(&args) == LLMX_OK && near(out, 9, 8, 13, 14) && mean == 5 && rstd == 0.5f);
    args.reuse_statistics = 1;
    args.scale = 2;
    mean = 3;
    EXPECT(llmx_cpu_norm_forward(&args) == LLMX_OK && near(out, 20, 20, 32, 36));
}

static void test_rope(void) {
    const float table[2][4] = {{1, 1, 0, 0}, {0, 1, 1, 0}}; /* position 1 turns the first pair by a right angle */
    const int32_t position = 1;
    float out[4];
    llmx_norm_forward_args args = layer_norm_into(out);
    args.rope_table = &table[0][0];
    args.rope_positions = &position;
    EXPECT(llmx_cpu_norm_forward(&args) == LLMX_OK && near(out, -13, 8, 9, 14));
}

static void test_fused_rms_norm_in_place(void) {
    enum { kOne = 0x3f80, kTwo = 0x4000 }; /* in bf16 */
    uint16_t hidden[3] = {kOne, kOne, kOne}, residual[3] = {kOne, kOne, kOne};
    llmx_norm_forward_args args = llmx_norm_forward_defaults(LLMX_RMS_NORM, LLMX_BF16, 1, 3);
    args.inp = args.out = hidden;
    args.residual = args.sum = residual;
    args.scale = 2;
    EXPECT(llmx_cpu_norm_forward(&args) == LLMX_OK && hidden[2] == kTwo && residual[2] == kTwo);
}

static void test_backward(void) {
    const float dout[4] = {4, 0, 0, 0}, dresidual[4] = {1, 1, 1, 1}, mean = 5, rstd = 0.5f;
    float dinp[4], dweight[4] = {1, 1, 1, 1}, dbias[4] = {0}, dinp_sum[4] = {0};
    llmx_norm_backward_args args = llmx_norm_backward_defaults(LLMX_LAYER_NORM, LLMX_FP32, 1, 4);
    args.dout = dout;
    args.inp = kRow;
    args.weight = kWeight;
    args.mean = &mean;
    args.rstd = &rstd;
    args.dresidual = dresidual;
    args.dinp = dinp;
    args.dweight = dweight;
    args.dbias = dbias;
    args.dinp_sum = dinp_sum;
    args.accumulate = 1;
    EXPECT(refused(llmx_cpu_norm_backward_workspace(&args, NULL), "bytes is null"));
    EXPECT(llmx_cpu_norm_backward_workspace(&args, &args.workspace_bytes) == LLMX_OK);
    EXPECT(refused(llmx_cpu_norm_backward(&args), "workspace has 0 bytes"));
    args.workspace = malloc(args.workspace_bytes);
    EXPECT(llmx_cpu_norm_backward(&args) == LLMX_OK && near(dinp, 2, 0, 1, 1));
    EXPECT(near(dweight, -3, 1, 1, 1) && near(dbias, 4, 0, 0, 0) && near(dinp_sum, 2, 0, 1, 1));
    args.workspace_bytes--;
    EXPECT(refused(llmx_cpu_norm_backward(&args), "are needed"));
    free(args.workspace);
}

static void test_mistakes(void) {
    float out[4] = {0};
    llmx_norm_forward_args args = layer_norm_into(out);
    EXPECT(refused(llmx_cpu_norm_forward(NULL), "args is null"));
    args.size = 0;
    EXPECT(refused(llmx_cpu_norm_forward(&args), "args.size is 0"));
    args = layer_norm_into(out);
    args.kind = 2;
    EXPECT(refused(llmx_cpu_norm_forward(&args), "kind is 2"));
    args = layer_norm_into(out);
    args.dtype = -1;
    EXPECT(refused(llmx_cpu_norm_forward(&args), "dtype is -1"));
    args = layer_norm_into(NULL);
    EXPECT(refused(llmx_cpu_norm_forward(&args), "out is null"));
    EXPECT(refused(llmx_cpu_set_threads(-2), "threads is -2"));
    EXPECT(near(out, 0, 0, 0, 0));
}

static void test_a_newer_caller(void) {
    float out[4];
    struct {
        llmx_norm_forward_args known;
        int64_t added;
    } newer;
    newer.known = layer_norm_into(out);
    newer.known.size = sizeof newer;
    newer.added = 0;
    EXPECT(llmx_cpu_norm_forward(&newer.known) == LLMX_OK && near(out, 9, 8, 13, 14));
    newer.added = 1;
    EXPECT(llmx_cpu_norm_forward(&newer.known) == LLMX_UNSUPPORTED);
}

int main(void) {
    EXPECT(llmx_cpu_abi_version() == LLMX_ABI_VERSION);
    EXPECT(sizeof(llmx_norm_forward_args) == 176 && sizeof(llmx_norm_backward_args) == 184);
    EXPECT(llmx_cpu_set_threads(2) == LLMX_OK);
    test_forward();
    test_rope();
    test_fused_rms_norm_in_place();
    test_backward();
    test_mistakes();
    test_a_newer_caller();
    printf("library_test: %d failures\n", failures);
    return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
