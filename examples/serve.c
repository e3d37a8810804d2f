/* Serves one model from several threads, each within limits of its own.
 * Usage: example_serve models/digits/digits.onnx */
#include <graphexec.h>
#include <pthread.h>
#include <stdio.h>

enum {
    THREADS = 4
};

typedef struct worker {
    const gx_model *model;
    pthread_t thread;
    float pixels[8][8];
    int64_t digit;
    bool failed;
    gx_error error;
} worker;

static void *serve(void *context) {
    worker *self = context;
    gx_options options = {
        .size = sizeof options, .threads = 1, .memory_limit = 256 << 20, .time_limit_ms = 60000};
    const int64_t shape[] = {1, 8, 8};
    gx_tensor image = {.type = GX_F32, .rank = 3, .shape = shape, .data = self->pixels};
    gx_tensor digit = {.type = GX_I64, .rank = 1, .shape = shape, .data = &self->digit};

    /* A real server would keep its executor, and bind and run once for each request. */
    gx_executor *executor = NULL;
    self->failed = gx_executor_open(self->model, &options, &executor, &self->error) ||
                   gx_executor_set_input(executor, "image", &image, &self->error) ||
                   gx_executor_run(executor, &self->error) ||
                   gx_executor_copy_output(executor, 0, &digit, &self->error);
    gx_executor_close(executor);
    return NULL;
}

int main(int argc, char **argv) {
    gx_model *model = NULL;
    gx_error error;
    if (gx_model_load(argc > 1 ? argv[1] : "digits.onnx", NULL, &model, &error)) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }

    worker workers[THREADS] = {0};
    int started = 0;
    for (; started < THREADS; started++) {
        worker *next = &workers[started];
        next->model = model;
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
    gx_model_free(model);
    return failed;
}
