/* Names the digit in a picture. Usage: example_classify models/digits/digits.onnx */
#include <graphexec.h>
#include <stdio.h>

int main(int argc, char **argv) {
    float pixels[8][8] = {0};
    for (int row = 0; row < 8; row++)
        pixels[row][3] = pixels[row][4] = 16; /* an upright stroke */
    const int64_t shape[] = {1, 8, 8};
    gx_tensor image = {.type = GX_F32, .rank = 3, .shape = shape, .data = pixels};

    gx_model *model = NULL;
    gx_executor *executor = NULL;
    gx_tensor digit;
    gx_error error;
    bool failed = gx_model_load(argc > 1 ? argv[1] : "digits.onnx", NULL, &model, &error) ||
                  gx_executor_open(model, NULL, &executor, &error) ||
                  gx_executor_set_input(executor, "image", &image, &error) ||
                  gx_executor_run(executor, &error) ||
                  gx_executor_output(executor, 0, GX_MEMORY_HOST, &digit, &error);
    if (failed)
        fprintf(stderr, "%s\n", error.message);
    else
        printf("%s: %d\n", gx_model_output(model, 0)->name, (int)*(const int64_t *)digit.data);

    gx_executor_close(executor);
    gx_model_free(model);
    return failed;
}
