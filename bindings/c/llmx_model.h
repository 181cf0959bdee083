/* Running a language model from C: load it, tokenize, generate and chat. libllmx_model_cpu.so and libllmx_model_cuda.so
 * each have all of these functions, so a program links one of them. No call exits or writes to stdout. Notices, and the
 * progress of a download, go to stderr.
 *
 * Text is UTF-8. Any thread may call, but one at a time for each model, and the models of a process take turns.
 * Start options from their defaults, which set `size`: later versions add fields at the end, where zero means what
 * happens today. Null options are the defaults. */
#ifndef LLMX_MODEL_H
#define LLMX_MODEL_H

#include <math.h>

#include "llmx_norm.h" /* for llmx_status; its libraries are not needed */

#ifdef __cplusplus
extern "C" {
#endif

#define LLMX_MODEL_ABI_VERSION 1

typedef struct llmx_model llmx_model;

int llmx_model_abi_version(void);
/* Why this thread's latest failed call failed. */
const char* llmx_model_last_error(void);
/* The devices that this library could use: 1 for the CPU's, and the GPUs for CUDA's, which takes the first. */
int llmx_model_device_count(void);

/* ---- Loading */

typedef struct llmx_load_options {
    size_t size;
    const char* weights;       /* "native", "bf16", "int8" or "int4", as --weights; null is native */
    const char* tokenizer;     /* the name of one to use instead of the model's own */
    const char* chat_template; /* the path of one to use instead of the model's own */
    int32_t context;           /* the most tokens of a prompt and its reply; 0: the model's, up to 8,192 */
    int32_t threads;           /* on the CPU, for all models of the process from now on; 0: one for each core */
} llmx_load_options;

static inline llmx_load_options llmx_load_defaults(void) {
    llmx_load_options options;
    memset(&options, 0, sizeof options);
    options.size = sizeof options;
    return options;
}

/* `name` is a file, a folder or a hub name, as --model takes. After a failure *model is null. */
llmx_status llmx_model_load(const char* name, const llmx_load_options* options, llmx_model** model);
/* Null is allowed. The model's own callback must not call this. */
void llmx_model_free(llmx_model* model);

/* ---- Tokens. A result is valid until the same function is called again with that model, or the model is freed. */

/* If `as_prompt` is not 0, they are the ids that llmx_model_generate would continue: special tokens are recognised, and
 * the model's begin-of-text token comes first. Otherwise all is plain text, and nothing is added. */
llmx_status llmx_model_tokenize(llmx_model* model, const char* text, size_t bytes, int as_prompt, const int32_t** ids,
                                size_t* count);
/* The text ends with a zero byte, which `bytes` does not count. Ids that cut a character give bytes that are not UTF-8.
 */
llmx_status llmx_model_detokenize(llmx_model* model, const int32_t* ids, size_t count, const char** text,
                                  size_t* bytes);

/* ---- Generating */

/* The fields mean what the flags of `llmx generate` do. NAN, a negative top_k and a null `stop` leave the setting to
 * the model's generation_config.json. */
typedef struct llmx_generate_options {
    size_t size;
    int32_t max_tokens; /* 0: 256 when generating, and in a chat as many as fit */
    int32_t ignore_eot; /* not 0: go on past end-of-text */
    uint64_t seed;
    int32_t top_k;
    float temperature, top_p, min_p;
    float repetition_penalty, presence_penalty, frequency_penalty;
    int32_t stop_count;
    const char* const* stop; /* (stop_count) */
    size_t bias_count;
    const int32_t* bias_ids; /* (bias_count) tokens, to whose logits the values are added */
    const float* bias_values;
} llmx_generate_options;

static inline llmx_generate_options llmx_generate_defaults(void) {
    llmx_generate_options options;
    memset(&options, 0, sizeof options);
    options.size = sizeof options;
    options.seed = 1337;
    options.top_k = -1;
    options.temperature = options.top_p = options.min_p = NAN;
    options.repetition_penalty = options.presence_penalty = options.frequency_penalty = NAN;
    return options;
}

/* The next part of a reply. It is valid until the model makes another. Its texts are whole characters, may be empty,
 * and end with a zero byte that their lengths do not count. */
typedef struct llmx_piece {
    size_t size;           /* of this struct, to which later versions add */
    const int32_t* tokens; /* an end-of-text token is the last of them, and is not in the text */
    size_t token_count;
    const char* text;
    size_t text_bytes;
    const char* reasoning; /* what a chat model writes between <think> and </think> */
    size_t reasoning_bytes;
    const char* tool_calls; /* a JSON list of {"name": ..., "arguments": {...}}, or null */
    const char* finish; /* null, or in the last piece "end_of_text", "stop_string", "max_tokens" or "context_full" */
} llmx_piece;

/* Returning anything but 0 ends the reply, and the call then returns LLMX_OK. */
typedef int (*llmx_piece_callback)(const llmx_piece* piece, void* user);

/* These call back with each piece, on the calling thread, and return after the last. With a null callback they only
 * start the reply, and llmx_model_next gives its pieces. Starting a reply ends the model's previous one. */
llmx_status llmx_model_generate(llmx_model* model, const char* prompt, size_t bytes,
                                const llmx_generate_options* options, llmx_piece_callback callback, void* user);
/* `messages` is JSON: a list as OpenAI's clients write it, or an object with "messages", and perhaps "tools" and
 * "chat_template_kwargs". Send the whole conversation each time; the model keeps the KV cache of the last. */
llmx_status llmx_model_chat(llmx_model* model, const char* messages, const llmx_generate_options* options,
                            llmx_piece_callback callback, void* user);
/* *piece is null if the reply has ended. */
llmx_status llmx_model_next(llmx_model* model, const llmx_piece** piece);

#ifdef __cplusplus
}
#endif
#endif
