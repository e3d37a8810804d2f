/* Threads that share a model, and come and go. `scripts/test --long` runs this under TSan. */
#include "tests/c/support/encoder.h"

#include <pthread.h>
#include <string.h>

enum {
    THREADS = 8,
    SESSIONS = 2,
    RUNS = 3, /* eager, recorded and replayed */
    NEW_TOKENS = 6
};

static const int64_t lengths[] = {2, 5, 23, 70};

typedef struct worker {
    const gx_test *test;
    gx_status (*job)(struct worker *self);
    const void *expected;
    const gx_sentence *sentence;
    size_t number;
    pthread_t thread;
    gx_status status;
    gx_error error;
} worker;

static void *work(void *context) {
    worker *self = context;
    self->status = self->job(self);
    return NULL;
}

/* cmocka's assertions belong to the main thread, so workers give a status. */
static void work_at_once(gx_test *test, worker model) {
    worker workers[THREADS];
    for (size_t index = 0; index < THREADS; index++) {
        workers[index] = model;
        workers[index].number = index;
        assert_int_equal(pthread_create(&workers[index].thread, NULL, work, &workers[index]), 0);
    }
    for (size_t index = 0; index < THREADS; index++)
        pthread_join(workers[index].thread, NULL);
    for (size_t index = 0; index < THREADS; index++) {
        test->error = workers[index].error;
        assert_ok(test, workers[index].status);
    }
}

static gx_status compare(worker *self, const void *actual, const void *expected, size_t size) {
    if (memcmp(actual, expected, size) == 0)
        return GX_OK;
    return gx_fail(&self->error, GX_INTERNAL, "thread %zu got another result", self->number);
}

static gx_status bind_length(worker *self, gx_executor *executor, int64_t length) {
    const int64_t shape[] = {1, length};
    for (size_t input = 0; input < self->sentence->count; input++) {
        gx_tensor tensor = self->sentence->tensors[input];
        tensor.shape = shape;
        GX_TRY(gx_executor_set_input(executor, gx_model_input(self->test->model, input)->name,
                                     &tensor, &self->error));
    }
    return GX_OK;
}

static gx_status encode_each_length(worker *self, gx_executor *executor) {
    for (size_t run = 0; run < GX_COUNT(lengths) * RUNS; run++) {
        size_t turn = (self->number + run / RUNS) % GX_COUNT(lengths);
        const gx_tensor *expected = (const gx_tensor *)self->expected + turn;
        gx_tensor output;
        GX_TRY(bind_length(self, executor, lengths[turn]));
        GX_TRY(gx_executor_run(executor, &self->error));
        GX_TRY(gx_executor_output(executor, 0, GX_MEMORY_HOST, &output, &self->error));
        GX_TRY(compare(self, output.data, expected->data, gx_tensor_bytes(expected)));
    }
    return GX_OK;
}

static gx_status encode(worker *self) {
    for (int session = 0; session < SESSIONS; session++) {
        gx_executor *executor = NULL;
        GX_TRY(gx_executor_open(self->test->model, &self->test->options, &executor, &self->error));
        gx_status status = encode_each_length(self, executor);
        gx_executor_close(executor);
        GX_TRY(status);
    }
    return GX_OK;
}

static void executors_of_one_model_give_the_bits_of_a_lone_one(void **state) {
    gx_test *test = *state;
    gx_test_sketch_encoder(test, 1);
    test->options.threads = 2;
    gx_test_open(test);
    gx_sentence *sentence = gx_test_sentence(test);
    gx_tensor expected[GX_COUNT(lengths)];
    for (size_t index = 0; index < GX_COUNT(lengths); index++) {
        assert_ok(test, gx_test_bind_sentence(test, sentence, lengths[index]));
        assert_ok(test, gx_test_run(test));
        gx_tensor output = gx_test_output(test, 0);
        expected[index] = gx_tensor_clone(&test->arena, &output);
    }
    gx_executor_close(test->executor); /* so that the threads race to upload the weights */
    test->executor = NULL;
    work_at_once(test, (worker){test, encode, expected, sentence});
}

static gx_status generate(worker *self, gx_decoder *decoder) {
    static const int64_t prompt[] = {1, 5, 77, 300, 9};
    gx_generation generation = {sizeof generation, NEW_TOKENS};
    GX_TRY(gx_decoder_append(decoder, 0, prompt, GX_COUNT(prompt), &self->error));
    GX_TRY(gx_decoder_generate(decoder, &generation, &self->error));
    return compare(self, gx_decoder_tokens(decoder, 0, NULL) + GX_COUNT(prompt), self->expected,
                   NEW_TOKENS * sizeof(int64_t));
}

static gx_status decode(worker *self) {
    gx_decoder_options options = {sizeof options, .run = &self->test->options,
                                  .kv_cache = self->number % 2 ? "paged" : NULL};
    gx_decoder *decoder = NULL;
    GX_TRY(gx_decoder_open(GX_SOURCE_DIR "/tests/decoders/qwen3-int4-cpu", &options, &decoder,
                           &self->error));
    gx_status status = generate(self, decoder);
    gx_decoder_close(decoder);
    return status;
}

static void decoders_side_by_side_give_onnx_runtimes_tokens(void **state) {
    static const int64_t answer[NEW_TOKENS] = {114, 74, 32, 341, 59, 324};
    gx_test *test = *state;
    test->options.threads = 2;
    worker alone = {test, decode, answer};
    if (decode(&alone) == GX_UNAVAILABLE)
        gx_test_lacks(test->options.backends, alone.error.message);
    work_at_once(test, alone);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(executors_of_one_model_give_the_bits_of_a_lone_one),
    };
    const struct CMUnitTest decoders[] = {
        cmocka_unit_test(decoders_side_by_side_give_onnx_runtimes_tokens),
    };
    int failed = gx_test_each_backend(tests, GX_COUNT(tests));
    if (gx_test_is_long())
        failed += gx_test_on("webgpu", decoders, GX_COUNT(decoders));
    return failed + gx_test_on("cpu", decoders, GX_COUNT(decoders)) +
           gx_test_on("cuda", decoders, GX_COUNT(decoders));
}
