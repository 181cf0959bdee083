/* Uses llmx_model.h as a C program would, for test_model_library.py.
 *
 * usage: model_library MODEL PROMPT MESSAGES
 * Prints three lines of ids: the prompt's, its greedy continuation, and the greedy reply to the messages. */
#include <stdio.h>
#include <stdlib.h>

#include "bindings/c/llmx_model.h"

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, llmx_model_last_error()), exit(1)))
#define REFUSED(call, status, words) CHECK((call) == (status) && strstr(llmx_model_last_error(), words))

static int print_piece(const llmx_piece* piece, void* model) {
    const int32_t* ids;
    size_t count;
    CHECK(piece->size == sizeof *piece && piece->text[piece->text_bytes] == 0);
    CHECK(llmx_model_tokenize(model, "a", 1, 0, &ids, &count) == LLMX_OK); /* a callback may use the library */
    for (size_t i = 0; i < piece->token_count; i++) printf("%d ", (int)piece->tokens[i]);
    if (piece->finish) puts("");
    return 0;
}

static int stop_at_once(const llmx_piece* piece, void* calls) {
    ++*(int*)calls;
    return piece->finish == NULL;
}

static void check_refusals(const char* name, llmx_model* model) {
    llmx_model* other = model;
    const llmx_piece* piece;
    llmx_load_options load = llmx_load_defaults();
    load.weights = "int3";
    REFUSED(llmx_model_load(name, &load, &other), LLMX_INVALID_ARGUMENT, "int3");
    CHECK(other == NULL);
    REFUSED(llmx_model_load(NULL, NULL, &other), LLMX_INVALID_ARGUMENT, "name is null");
    REFUSED(llmx_model_generate(NULL, "a", 1, NULL, NULL, NULL), LLMX_INVALID_ARGUMENT, "model is null");
    REFUSED(llmx_model_generate(model, NULL, 1, NULL, NULL, NULL), LLMX_INVALID_ARGUMENT, "prompt is null");
    REFUSED(llmx_model_chat(model, "[", NULL, NULL, NULL), LLMX_INVALID_ARGUMENT, "messages");
    REFUSED(llmx_model_next(NULL, &piece), LLMX_INVALID_ARGUMENT, "model is null");

    /* A program built with a later header works until it sets a field that this library lacks. */
    struct {
        llmx_generate_options known;
        int64_t later;
    } grown = {llmx_generate_defaults(), 0};
    grown.known.size = sizeof grown;
    CHECK(llmx_model_generate(model, "a", 1, &grown.known, NULL, NULL) == LLMX_OK);
    grown.later = 1;
    REFUSED(llmx_model_generate(model, "a", 1, &grown.known, NULL, NULL), LLMX_UNSUPPORTED, "newer library");
    grown.known.size = 0;
    REFUSED(llmx_model_generate(model, "a", 1, &grown.known, NULL, NULL), LLMX_INVALID_ARGUMENT, "size");
    CHECK(llmx_model_next(model, &piece) == LLMX_OK && piece != NULL); /* the refusals left that reply going */
}

int main(int argc, char** argv) {
    llmx_model* model;
    const int32_t* ids;
    const llmx_piece* piece;
    size_t count;
    int calls = 0;
    CHECK(argc == 4 && llmx_model_abi_version() == LLMX_MODEL_ABI_VERSION && llmx_model_device_count() > 0);
    CHECK(llmx_model_load(argv[1], NULL, &model) == LLMX_OK);
    check_refusals(argv[1], model);

    const char* prompt = argv[2];
    CHECK(llmx_model_tokenize(model, prompt, strlen(prompt), 1, &ids, &count) == LLMX_OK);
    for (size_t i = 0; i < count; i++) printf("%d ", (int)ids[i]);
    puts("");

    llmx_generate_options options = llmx_generate_defaults();
    options.temperature = 0;
    options.max_tokens = 40;
    options.ignore_eot = 1;
    CHECK(llmx_model_generate(model, prompt, strlen(prompt), &options, stop_at_once, &calls) == LLMX_OK && calls == 1);
    CHECK(llmx_model_next(model, &piece) == LLMX_OK && piece == NULL);
    CHECK(llmx_model_generate(model, prompt, strlen(prompt), &options, print_piece, model) == LLMX_OK);
    CHECK(llmx_model_chat(model, argv[3], &options, print_piece, model) == LLMX_OK);
    llmx_model_free(model);
    llmx_model_free(NULL);
    return 0;
}
