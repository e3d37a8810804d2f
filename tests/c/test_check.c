/* gx_model_check() against a backend that is made to compute one node wrongly. */
#include "backends/backend.h"
#include "core/tools.h"
#include "ir/ops/lower.h"
#include "tests/c/support/budget.h"
#include "tests/c/support/test.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    BATCH = 5
};

typedef struct fixture {
    gx_model *model;
    float pixels[BATCH * 64];
    gx_tensor image;
    const gx_tensor *inputs[1];
    char folder[32];
} fixture;

/* The backend interface has no context of the caller's. */
static struct {
    const char *node; /* whose kernel is to be wrong; NULL for none */
    double factor;
    double least_spoilt; /* smaller values stay right */
    size_t fused_nodes;
    size_t replays;
} plant;

static void spoil(gx_algebra *algebra, gx_kernel *kernel) {
    size_t count = kernel->stores.count;
    gx_store *stores =
        gx_arena_copy(gx_algebra_arena(algebra), kernel->stores.items, count, sizeof *stores);
    for (size_t index = 0; index < count; index++) {
        const gx_expr *right = stores[index].value;
        const gx_expr *wrong = gx_expr_binary(algebra, GX_EXPR_MUL, right,
                                              gx_expr_real(algebra, GX_F32, plant.factor));
        const gx_expr *is_small =
            gx_less(algebra, right, gx_expr_real(algebra, GX_F32, plant.least_spoilt));
        stores[index].value = gx_expr_select(algebra, is_small, right, wrong);
    }
    kernel->stores.items = stores;
    plant.fused_nodes = kernel->node_count;
}

static gx_status compile_wrongly(gx_device *device, gx_algebra *algebra, const gx_kernel *kernels,
                                 size_t count, gx_program **programs, size_t *declined,
                                 gx_error *error) {
    gx_kernel *copies = gx_arena_copy(gx_algebra_arena(algebra), kernels, count, sizeof *kernels);
    for (size_t index = 0; plant.node && index < count; index++)
        for (size_t member = 0; member < kernels[index].node_count; member++)
            if (strcmp(kernels[index].nodes[member]->name, plant.node) == 0)
                spoil(algebra, &copies[index]);
    return gx_webgpu_backend.compile(device, algebra, copies, count, programs, declined, error);
}

static gx_status count_replay(gx_device *device, gx_recording *recording, gx_error *error) {
    plant.replays++;
    return gx_webgpu_backend.replay(device, recording, error);
}

static gx_check *check_with(fixture *test, const char *node, double factor, const char *folder) {
    gx_backend backend = gx_webgpu_backend;
    backend.compile = compile_wrongly;
    backend.replay = count_replay;
    plant.node = node;
    plant.factor = factor;
    plant.replays = 0;
    gx_options options = {.size = sizeof options, .backends = "webgpu", .no_fallback = true};
    gx_check *check = NULL;
    gx_error error;
    gx_status status =
        gx_model_check_for_tools(test->model, &options, &(gx_tool_options){.backend = &backend},
                                 test->inputs, folder, &check, &error);
    if (status == GX_UNAVAILABLE)
        gx_test_lacks("webgpu", error.message);
    if (status != GX_OK)
        fail_msg("%s", error.message);
    assert_true(plant.replays > 0);
    return check;
}

static void right_kernels_pass(void **state) {
    gx_check *check = check_with(*state, NULL, 1, NULL);
    assert_null(check->first_divergence);
    assert_true(check->values_compared >= 3);
    assert_true(check->output_error < 1e-5);
    gx_check_free(check);
}

static void a_wrong_kernel_is_named_and_not_those_after_it(void **state) {
    gx_check *check = check_with(*state, "relu", 1.002, NULL);
    const gx_finding *wrong = check->first_divergence;
    assert_true(plant.fused_nodes > 1);
    assert_non_null(wrong);
    assert_string_equal(wrong->name, "relu");
    assert_string_equal(wrong->op, "Relu");
    assert_string_equal(wrong->backend, "webgpu");
    assert_true(wrong->error > 1e-3 && wrong->error < 2e-3);
    assert_string_equal(wrong->fused[wrong->fused_count - 1], "hidden");
    gx_check_free(check);
}

/* Few errors get a second hearing, which must not excuse a real one. */
static void one_wrong_element_is_enough(void **state) {
    fixture *test = *state;
    plant.least_spoilt = 4.52; /* between the two greatest activations */
    gx_check *check = check_with(test, "relu", 1.002, NULL);
    plant.least_spoilt = 0;
    assert_non_null(check->first_divergence);
    assert_string_equal(check->first_divergence->name, "relu");
    assert_memory_equal(check->first_divergence->reason, "1 of ", strlen("1 of "));
    gx_check_free(check);
}

static void a_kernel_that_overflows_alone_is_named(void **state) {
    gx_check *check = check_with(*state, "relu", 3e38, NULL);
    assert_string_equal(check->first_divergence->name, "relu");
    gx_check_free(check);
}

static void the_faulty_piece_is_written_once(void **state) {
    fixture *test = *state;
    gx_check *check = check_with(test, "relu", 2, test->folder);
    assert_true(check->wrote_test);
    gx_check_free(check);
    char path[64];
    gx_model *piece = NULL;
    (void)snprintf(path, sizeof path, "%s/model.onnx", test->folder);
    assert_int_equal(gx_model_load(path, NULL, &piece, NULL), GX_OK);
    assert_in_range(piece->file_node_count, 2, 4);
    assert_string_equal(piece->file_nodes[piece->file_node_count - 1].name, "relu");
    gx_model_free(piece);
    assert_int_equal(gx_model_check(test->model, NULL, test->inputs, test->folder, &check, NULL),
                     GX_INVALID_ARGUMENT);
}

static void each_allocation_may_fail(void **state) {
    const fixture *test = *state;
    gx_budget budget = {.limit = SIZE_MAX};
    gx_allocator allocator = gx_budget_allocator(&budget);
    gx_model *model = NULL;
    assert_int_equal(gx_model_load(GX_SOURCE_DIR "/models/digits/digits.onnx",
                                   &(gx_load_options){sizeof(gx_load_options), &allocator}, &model,
                                   NULL),
                     GX_OK);
    size_t held_by_model = budget.live;
    gx_options options = {.size = sizeof options, .backends = "cpu_ref", .threads = 1};
    gx_status status = GX_NO_MEMORY;
    for (budget.limit = 0; status == GX_NO_MEMORY; budget.limit++) {
        gx_check *check = NULL;
        budget.asked = 0;
        status = gx_model_check(model, &options, test->inputs, NULL, &check, NULL);
        gx_check_free(check);
        assert_int_equal(budget.live, held_by_model);
    }
    assert_int_equal(status, GX_OK);
    gx_model_free(model);
}

static int set_up(void **state) {
    static const int64_t shape[] = {BATCH, 8, 8};
    static fixture test = {.folder = "/tmp/gx-check-XXXXXX"};
    for (size_t index = 0; index < GX_COUNT(test.pixels); index++)
        test.pixels[index] = (float)(index * 7 % 17);
    test.image = (gx_tensor){.type = GX_F32, .rank = 3, .shape = shape, .data = test.pixels};
    test.inputs[0] = &test.image;
    *state = &test;
    return !mkdtemp(test.folder) ||
           gx_model_load(GX_SOURCE_DIR "/models/digits/digits.onnx", NULL, &test.model, NULL);
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place) {
    (void)about;
    (void)kind;
    (void)place;
    return remove(path);
}

static int tear_down(void **state) {
    fixture *test = *state;
    gx_model_free(test->model);
    return nftw(test->folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(right_kernels_pass),
        cmocka_unit_test(a_wrong_kernel_is_named_and_not_those_after_it),
        cmocka_unit_test(one_wrong_element_is_enough),
        cmocka_unit_test(a_kernel_that_overflows_alone_is_named),
        cmocka_unit_test(the_faulty_piece_is_written_once),
        cmocka_unit_test(each_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
