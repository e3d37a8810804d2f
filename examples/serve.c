/* Serves one model from several threads that share a session, each run within limits.
 * Usage: example_serve models/digits/digits.onnx */
#include <graphexec.h>
#include <pthread.h>
#include <stdio.h>

enum {
    THREADS = 4
};

typedef struct worker {
    gx_session *session;
    pthread_t thread;
    float pixels[8][8];
    int64_t digit;
    bool failed;
    gx_error error;
} worker;

static void *serve(void *context) {
    worker *self = context;
    const int64_t shape[] = {1, 8, 8};
    gx_tensor image = {.type = GX_F32, .rank = 3, .shape = shape, .data = self->pixels};
    gx_tensor digit = {.type = GX_I64, .rank = 1, .shape = shape, .data = &self->digit};
    const gx_tensor *inputs[] = {&image};
    const gx_tensor *outputs[] = {&digit, NULL}; /* the probabilities are not wanted */
    self->failed = gx_session_run(self->session, inputs, outputs, &self->error);
    return NULL;
}

int main(int argc, char **argv) {
    gx_model *model = NULL;
    gx_session *session = NULL;
    gx_options options = {
        .size = sizeof options, .threads = 1, .memory_limit = 256 << 20, .time_limit_ms = 60000};
    gx_error error;
    if (gx_model_load(argc > 1 ? argv[1] : "digits.onnx", NULL, &model, &error) ||
        gx_session_open(model, &options, &session, &error)) {
        fprintf(stderr, "%s\n", error.message);
        gx_model_free(model);
        return 1;
    }

    worker workers[THREADS] = {0};
    int started = 0;
    for (; started < THREADS; started++) {
        worker *next = &workers[started];
        next->session = session;
        for (int row = 0; row < 8; row++)
            next->pixels[row][3] = next->pixels[row][4] = (float)(16 - started); /* a stroke */
        if (pthread_create(&next->thread, NULL, serve, next) != 0)
            break;
    }

    bool failed = started < THREADS;
    for (int index = 0; index < started; index++) {
        pthread_join(workers[index].thread, NULL);
        failed = failed || workers[index].failed;
        if (workers[index].failed)
            fprintf(stderr, "%s\n", workers[index].error.message);
        else
            printf("thread %d: digit %d\n", index, (int)workers[index].digit);
    }
    gx_session_close(session);
    gx_model_free(model);
    return failed;
}
