/* Each kind of kernel, at sizes on both sides of where its threads are arranged differently. */
#include "base/dtype.h"
#include "tests/c/support/webgpu_rig.h"

#include <math.h>
#include <string.h>

typedef struct extents {
    int64_t rows;
    int64_t columns;
} extents;

static const extents row_sizes[] = {{1, 1}, {67, 3}, {5, 100}, {3, 1028}, {2, 9001}};

/* Small whole numbers, so that float sums are exact in any order. */
static void *numbers(gx_rig *rig, gx_dtype type, int64_t count) {
    void *data = gx_arena_alloc(&rig->arena, (size_t)count, gx_dtype_bits(type) / 8);
    for (int64_t i = 0; i < count; i++)
        gx_element_set_integer(type, data, i, (int64_t)((uint32_t)i * 2654435761U >> 27) - 15);
    return data;
}

static const gx_dim *dense(gx_rig *rig, const gx_dim *row, int64_t width, const gx_dim *column) {
    return gx_dim_add(rig->algebra, gx_dim_affine(rig->algebra, row, width, 0), column);
}

static gx_axis new_axis(gx_rig *rig, int64_t extent) {
    return gx_axis_new(rig->algebra, gx_dim_constant(rig->algebra, extent));
}

static const gx_expr *row_sum(gx_rig *rig, gx_dtype type, const void *data, extents size) {
    size_t slot = gx_rig_slot(rig, type, size.rows * size.columns, data);
    gx_axis axis = new_axis(rig, size.columns);
    const gx_dim *offset = dense(rig, rig->kernel.row.index, size.columns, axis.index);
    return gx_expr_reduce(rig->algebra, GX_EXPR_ADD, axis,
                          gx_expr_read(rig->algebra, type, slot, offset));
}

static void check_row_sums(gx_rig *rig, gx_dtype type, extents size, bool rows_are_adjacent) {
    const void *data = numbers(rig, type, size.rows * size.columns);
    gx_rig_start(rig, GX_KERNEL_ROW, size.rows, 1);
    const gx_expr *sum = row_sum(rig, type, data, size);
    rig->kernel.folds = &sum;
    rig->kernel.fold_count = sum->op == GX_EXPR_REDUCE;
    rig->kernel.rowwise.are_adjacent = rows_are_adjacent;
    size_t output = gx_rig_output(rig, type, sum);
    gx_rig_run(rig);

    const void *actual = gx_rig_read(rig, output);
    for (int64_t row = 0; row < size.rows; row++) {
        int64_t expected = 0;
        for (int64_t column = 0; column < size.columns; column++)
            expected += gx_element_integer(type, data, row * size.columns + column);
        assert_int_equal(gx_element_integer(type, actual, row), expected);
    }
}

static void rows_are_summed(void **state) {
    for (size_t i = 0; i < GX_COUNT(row_sizes); i++) {
        check_row_sums(*state, GX_F32, row_sizes[i], false);
        check_row_sums(*state, GX_I64, row_sizes[i], true);
    }
}

static void scans_give_running_sums(void **state) {
    gx_rig *rig = *state;
    for (const extents *size = row_sizes; size < row_sizes + GX_COUNT(row_sizes); size++) {
        const int32_t *data = numbers(rig, GX_I32, size->rows * size->columns);
        gx_rig_start(rig, GX_KERNEL_SCAN, size->rows, size->columns);
        rig->kernel.scan.value = gx_rig_input(rig, GX_I32, data);
        rig->kernel.scan.fold = GX_EXPR_ADD;
        size_t output = gx_rig_output(rig, GX_I32, gx_expr_argument(rig->algebra, GX_I32, 0));
        gx_rig_run(rig);
        const int32_t *actual = gx_rig_read(rig, output);
        for (int64_t i = 0; i < size->rows * size->columns; i++)
            assert_int_equal(actual[i], data[i] + (i % size->columns ? actual[i - 1] : 0));
    }
}

static void assert_sorted_stably(const float *keys, const int64_t *order, int64_t count,
                                 bool descending) {
    for (int64_t i = 0; i < count; i++)
        assert_in_range(order[i], 0, count - 1);
    for (int64_t i = 1; i < count; i++) {
        float before = isnan(keys[order[i - 1]]) ? INFINITY : keys[order[i - 1]];
        float after = isnan(keys[order[i]]) ? INFINITY : keys[order[i]];
        assert_true(before == after ? order[i - 1] < order[i] : (before > after) == descending);
    }
}

static void sorts_are_stable_with_nan_as_the_greatest(void **state) {
    gx_rig *rig = *state;
    for (size_t i = 0; i < GX_COUNT(row_sizes); i++) {
        extents size = row_sizes[i];
        float *keys = numbers(rig, GX_F32, size.rows * size.columns);
        keys[size.columns / 2] = -NAN;
        keys[size.columns - 1] = -0.0F;
        gx_rig_start(rig, GX_KERNEL_SORT, size.rows, size.columns);
        rig->kernel.sort.value = gx_rig_input(rig, GX_F32, keys);
        rig->kernel.sort.descending = i % 2;
        size_t output = gx_rig_output(rig, GX_I64, gx_expr_argument(rig->algebra, GX_I64, 0));
        gx_rig_run(rig);
        const int64_t *order = gx_rig_read(rig, output);
        for (int64_t start = 0; start < size.rows * size.columns; start += size.columns)
            assert_sorted_stably(keys + start, order + start, size.columns, i % 2);
    }
}

static void scatters_lose_no_update_to_a_race(void **state) {
    enum {
        UPDATES = 5000,
        TARGETS = 7
    };
    static const gx_dtype types[] = {GX_F32, GX_I8, GX_I16, GX_I64};
    gx_rig *rig = *state;
    for (const gx_dtype *type = types; type < types + GX_COUNT(types); type++) {
        const void *updates = numbers(rig, *type, UPDATES);
        void *expected = numbers(rig, *type, TARGETS);
        gx_rig_start(rig, GX_KERNEL_SCATTER, 1, UPDATES);
        const gx_expr *update = gx_rig_input(rig, *type, updates);
        size_t target = gx_rig_slot(rig, *type, TARGETS, expected);
        const gx_dim *offset = gx_dim_mod(rig->algebra, rig->kernel.column.index,
                                          gx_dim_constant(rig->algebra, TARGETS));
        rig->stores[rig->kernel.stores.count++] = (gx_store){target, offset, update};
        rig->kernel.scatter.fold = GX_EXPR_ADD;
        rig->kernel.scatter.folds = true;
        gx_rig_run(rig);
        for (int64_t i = 0; i < UPDATES; i++)
            gx_element_set_integer(*type, expected, i % TARGETS,
                                   gx_element_integer(*type, expected, i % TARGETS) +
                                       gx_element_integer(*type, updates, i));
        assert_memory_equal(gx_rig_read(rig, target), expected, rig->spans[target].size);
    }
}

/* Each step is the last one, turned by a column and raised by one. */
static void recurrences_see_what_other_threads_stored(void **state) {
    enum {
        STEPS = 40,
        WIDTH = 301
    };
    gx_rig *rig = *state;
    gx_algebra *algebra = rig->algebra;
    const int16_t *start = numbers(rig, GX_I16, (int64_t)(STEPS + 1) * WIDTH);
    gx_rig_start(rig, GX_KERNEL_RECURRENCE, 1, WIDTH);
    gx_axis step = rig->kernel.recurrence.step = new_axis(rig, STEPS);
    const gx_dim *column = rig->kernel.column.index;
    size_t slot = gx_rig_slot(rig, GX_I16, (int64_t)(STEPS + 1) * WIDTH, start);
    const gx_dim *turned = gx_dim_mod(algebra, gx_dim_affine(algebra, column, 1, 100),
                                      gx_dim_constant(algebra, WIDTH));
    const gx_expr *last =
        gx_expr_read(algebra, GX_I16, slot, dense(rig, step.index, WIDTH, turned));
    rig->stores[rig->kernel.stores.count++] =
        (gx_store){slot, dense(rig, gx_dim_affine(algebra, step.index, 1, 1), WIDTH, column),
                   gx_expr_binary(algebra, GX_EXPR_ADD, last, gx_expr_integer(algebra, GX_I16, 1))};
    gx_rig_run(rig);
    const int16_t *actual = gx_rig_read(rig, slot);
    for (int i = 0; i < WIDTH; i++)
        assert_int_equal(actual[STEPS * WIDTH + i], start[(i + 100 * STEPS) % WIDTH] + STEPS);
}

static void check_matmul(gx_rig *rig, gx_dtype type, extents size, int64_t depth) {
    gx_algebra *algebra = rig->algebra;
    gx_kernel *kernel = &rig->kernel;
    gx_dtype sum_type = gx_dtype_is_float(type) ? GX_F32 : GX_I32;
    const void *left = numbers(rig, type, size.rows * depth);
    const void *right = numbers(rig, type, depth * size.columns);
    gx_rig_start(rig, GX_KERNEL_MATMUL, size.rows, size.columns);
    gx_axis inner = new_axis(rig, depth);
    kernel->matmul = (gx_matmul){inner, .operand_type = sum_type};
    kernel->matmul.left.value =
        gx_expr_read(algebra, type, gx_rig_slot(rig, type, size.rows * depth, left),
                     dense(rig, kernel->row.index, depth, inner.index));
    kernel->matmul.right.value =
        gx_expr_read(algebra, type, gx_rig_slot(rig, type, depth * size.columns, right),
                     dense(rig, inner.index, size.columns, kernel->column.index));
    size_t output = gx_rig_output(rig, sum_type, gx_expr_argument(algebra, sum_type, 0));
    gx_rig_run(rig);

    const void *actual = gx_rig_read(rig, output);
    for (int64_t i = 0; i < size.rows * size.columns; i++) {
        int64_t expected = 0;
        for (int64_t k = 0; k < depth; k++)
            expected += gx_element_integer(type, left, i / size.columns * depth + k) *
                        gx_element_integer(type, right, k * size.columns + i % size.columns);
        assert_int_equal(gx_element_integer(sum_type, actual, i), expected);
    }
}

static void matmuls_are_right_up_to_their_edges(void **state) {
    check_matmul(*state, GX_F32, (extents){1, 1}, 1);
    check_matmul(*state, GX_F32, (extents){5, 3}, 0);
    check_matmul(*state, GX_F32, (extents){6, 10}, 7);
    check_matmul(*state, GX_F32, (extents){1, 37}, 1024);
    check_matmul(*state, GX_F32, (extents){131, 68}, 52);
    check_matmul(*state, GX_F32, (extents){203, 134}, 160);
    check_matmul(*state, GX_F16, (extents){601, 12}, 40);
    check_matmul(*state, GX_I8, (extents){19, 6}, 70002);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_are_summed),
        cmocka_unit_test(scans_give_running_sums),
        cmocka_unit_test(sorts_are_stable_with_nan_as_the_greatest),
        cmocka_unit_test(scatters_lose_no_update_to_a_race),
        cmocka_unit_test(recurrences_see_what_other_threads_stored),
        cmocka_unit_test(matmuls_are_right_up_to_their_edges),
    };
    return gx_rig_main(tests, GX_COUNT(tests));
}
