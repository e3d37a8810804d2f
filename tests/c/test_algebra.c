/* The algebra against plain arithmetic, and the identities that fusion relies on. */
#include "base/checked.h"
#include "ir/algebra/expr.h"

#include <setjmp.h>

#include <cmocka.h>
#include <math.h>

#define AXIS_COUNT 3
#define POINT_COUNT 64
#define POOL_SIZE 40
#define ROUNDS 1500

typedef void (*algebra_test)(gx_algebra *algebra);

typedef struct fixture {
    gx_arena arena;
    algebra_test body;
} fixture;

static gx_status run_body(void *context, gx_error *error) {
    fixture *test = context;
    (void)error;
    gx_algebra *algebra = gx_algebra_new(&test->arena);
    test->body(algebra);
    assert_false(gx_algebra_take_overflow(algebra));
    return GX_OK;
}

static void with_algebra(void **state) {
    fixture test = {.body = *(algebra_test *)*state};
    gx_arena_init(&test.arena, gx_allocator_default());
    assert_int_equal(gx_arena_guard(&test.arena, run_body, &test, NULL), GX_OK);
    gx_arena_free(&test.arena);
}

static const gx_dim *number(gx_algebra *algebra, int64_t value) {
    return gx_dim_constant(algebra, value);
}

/* ---- Random indices, each with its true value at some points ---- */

typedef struct sample {
    const gx_dim *dim;
    int64_t values[POINT_COUNT];
} sample;

typedef struct world {
    gx_algebra *algebra;
    uint64_t seed;
    size_t size_count; /* the pool starts with positive sizes, then has the axes */
    size_t count;
    sample pool[POOL_SIZE];
} world;

static int64_t draw(world *test, int64_t limit) {
    test->seed = test->seed * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (int64_t)((test->seed >> 33) % (uint64_t)limit);
}

static sample constant_sample(const world *test, int64_t value) {
    sample made = {number(test->algebra, value), {0}};
    for (size_t i = 0; i < POINT_COUNT; i++)
        made.values[i] = value;
    return made;
}

static int64_t floor_quotient(int64_t left, int64_t right) {
    return (int64_t)floor((double)left / (double)right);
}

static int64_t apply(char sign, int64_t left, int64_t right) {
    switch (sign) {
    case '+':
        return left + right;
    case '-':
        return left - right;
    case '*':
        return left * right;
    case '/':
        return floor_quotient(left, right);
    case '^':
        return -floor_quotient(-left, right);
    case '%':
        return left - right * floor_quotient(left, right);
    case '<':
        return gx_min(left, right);
    default:
        return gx_max(left, right);
    }
}

static sample combine(const world *test, char sign, sample left, sample right) {
    static const struct {
        char sign;
        const gx_dim *(*build)(gx_algebra *, const gx_dim *, const gx_dim *);
    } builders[] = {{'+', gx_dim_add}, {'-', gx_dim_sub}, {'*', gx_dim_mul},
                    {'/', gx_dim_div}, {'%', gx_dim_mod}, {'^', gx_dim_ceil_div},
                    {'<', gx_dim_min}, {'>', gx_dim_max}};
    sample made = {0};
    for (size_t i = 0; i < GX_COUNT(builders); i++)
        if (builders[i].sign == sign)
            made.dim = builders[i].build(test->algebra, left.dim, right.dim);
    for (size_t i = 0; i < POINT_COUNT; i++)
        made.values[i] = apply(sign, left.values[i], right.values[i]);
    return made;
}

static void add_sizes(world *test) {
    for (int64_t least = 2; least <= 5; least += 3) {
        sample symbol = {gx_dim_symbol(test->algebra, 5, 2), {0}};
        for (size_t i = 0; i < POINT_COUNT; i++)
            symbol.values[i] = least + draw(test, 6);
        test->pool[test->count++] = symbol;
    }
    const int64_t constants[] = {2, 3, 4, 8, 12, 24};
    for (size_t i = 0; i < GX_COUNT(constants); i++)
        test->pool[test->count++] = constant_sample(test, constants[i]);
    test->pool[test->count++] = combine(test, '*', test->pool[0], test->pool[4]);
    test->pool[test->count++] = combine(test, '*', test->pool[0], test->pool[1]);
    test->pool[test->count++] = combine(test, '+', test->pool[0], test->pool[1]);
    test->pool[test->count++] = combine(test, '-', test->pool[1], test->pool[4]);
    test->pool[test->count++] = combine(test, '^', test->pool[1], test->pool[2]);
    test->size_count = test->count;
}

static sample any_size(world *test) {
    return test->pool[draw(test, (int64_t)test->size_count)];
}

static sample any_index(world *test) {
    return test
        ->pool[test->size_count + (size_t)draw(test, (int64_t)(test->count - test->size_count))];
}

/* Half of the points lie at an end of the axis, where a wrong range shows. */
static void add_axes(world *test) {
    for (size_t axis = 0; axis < AXIS_COUNT; axis++) {
        sample extent = any_size(test);
        sample index = {gx_axis_new(test->algebra, extent.dim).index, {0}};
        for (size_t i = 0; i < POINT_COUNT; i++)
            index.values[i] = draw(test, 2) ? draw(test, extent.values[i])
                                            : draw(test, 2) * (extent.values[i] - 1);
        test->pool[test->count++] = index;
    }
}

static sample random_index(world *test) {
    sample left = any_index(test);
    sample size = any_size(test);
    switch (draw(test, 8)) {
    case 0:
    case 1:
        return combine(test, '+', combine(test, '*', left, size), any_index(test));
    case 2:
        return combine(test, "+-<>"[draw(test, 4)], left, any_index(test));
    case 3:
        return combine(test, "+-<>"[draw(test, 4)], left, size);
    case 4: {
        sample high = combine(test, '%', combine(test, '/', left, size), any_size(test));
        return combine(test, '+', combine(test, '*', high, size), combine(test, '%', left, size));
    }
    default:
        return combine(test, "//%%^"[draw(test, 5)], left, size);
    }
}

static int64_t value_at(const world *test, const gx_dim *dim, size_t point);

static int64_t atom_at(const world *test, const gx_atom *atom, size_t point) {
    if (atom->kind == GX_ATOM_SYMBOL)
        return test->pool[atom->symbol].values[point];
    for (size_t i = test->size_count; atom->kind == GX_ATOM_AXIS; i++)
        if (test->pool[i].dim->terms[0].factors[0] == atom)
            return test->pool[i].values[point];
    return apply("/%<>"[atom->kind - GX_ATOM_DIV], value_at(test, atom->left, point),
                 value_at(test, atom->right, point));
}

static int64_t value_at(const world *test, const gx_dim *dim, size_t point) {
    int64_t sum = dim->constant;
    for (size_t i = 0; i < dim->term_count; i++) {
        int64_t product = dim->terms[i].coefficient;
        for (size_t j = 0; j < dim->terms[i].factor_count; j++)
            product *= atom_at(test, dim->terms[i].factors[j], point);
        sum += product;
    }
    return sum;
}

static void check_sample(world *test, const sample *made) {
    const int64_t low[] = {2, 5};
    const int64_t high[] = {7, 10};
    sample limit = any_size(test);
    const gx_expr *less = gx_expr_index_less(test->algebra, made->dim, limit.dim);
    bool never_negative = gx_dim_never_negative(test->algebra, made->dim);
    int64_t capacity = gx_dim_capacity(made->dim, low, high);
    for (size_t i = 0; i < POINT_COUNT; i++) {
        assert_int_equal(value_at(test, made->dim, i), made->values[i]);
        assert_true(!never_negative || made->values[i] >= 0);
        assert_true(made->values[i] <= capacity);
        bool holds = less->dim ? value_at(test, less->dim, i) >= 0 : less->integer != 0;
        assert_int_equal(holds, made->values[i] < limit.values[i]);
    }
}

static void random_indices_keep_their_values(gx_algebra *algebra) {
    world *test = GX_NEW(gx_algebra_arena(algebra), world);
    for (uint64_t round = 0; round < ROUNDS; round++) {
        *test = (world){.algebra = gx_algebra_new(gx_algebra_arena(algebra)), .seed = round};
        add_sizes(test);
        add_axes(test);
        while (test->count < POOL_SIZE) {
            sample made = random_index(test);
            check_sample(test, &made);
            test->pool[test->count++] = made;
        }
        assert_false(gx_algebra_take_overflow(test->algebra));
    }
}

/* ---- Identities ---- */

static void random_reshapes_vanish(gx_algebra *algebra) {
    world *test = GX_NEW(gx_algebra_arena(algebra), world);
    test->algebra = algebra;
    add_sizes(test);
    for (size_t round = 0; round < ROUNDS; round++) {
        const gx_dim *shape[4];
        const gx_dim *coordinates[4];
        size_t rank = 2 + (size_t)draw(test, 3);
        for (size_t i = 0; i < rank; i++)
            shape[i] = any_size(test).dim;
        const gx_dim *position = gx_axis_new(algebra, gx_dim_product(algebra, shape, rank)).index;
        gx_dim_unflatten(algebra, position, shape, rank, coordinates);
        assert_ptr_equal(gx_dim_flatten(algebra, coordinates, shape, rank), position);

        const gx_dim *indices[4];
        for (size_t i = 0; i < rank; i++)
            indices[i] = gx_axis_new(algebra, shape[i]).index;
        gx_dim_unflatten(algebra, gx_dim_flatten(algebra, indices, shape, rank), shape, rank,
                         coordinates);
        assert_memory_equal(coordinates, indices, rank * sizeof(*indices));
    }
}

static void sizes_divide_exactly(gx_algebra *algebra) {
    const gx_dim *batch = gx_dim_symbol(algebra, 3, 2);
    const gx_dim *length = gx_dim_add(algebra, gx_dim_symbol(algebra, 7, 2), number(algebra, 1));
    const gx_dim *count = gx_dim_affine(algebra, gx_dim_mul(algebra, batch, length), 384, 0);
    assert_ptr_equal(gx_dim_div(algebra, count, gx_dim_affine(algebra, batch, 384, 0)), length);
    assert_ptr_equal(gx_dim_div(algebra, count, gx_dim_affine(algebra, length, 384, 0)), batch);
}

static void neighbouring_lanes_share_their_arithmetic(gx_algebra *algebra) {
    const gx_dim *group = gx_axis_new(algebra, gx_dim_symbol(algebra, 500, 2)).index;
    const gx_dim *third = gx_dim_affine(algebra, group, 8, 3);
    const gx_dim *width = number(algebra, 768);
    const gx_dim *groups = number(algebra, 96);
    assert_ptr_equal(gx_dim_div(algebra, third, width), gx_dim_div(algebra, group, groups));
    assert_ptr_equal(gx_dim_mod(algebra, third, width),
                     gx_dim_affine(algebra, gx_dim_mod(algebra, group, groups), 8, 3));
    assert_ptr_equal(gx_expr_index_less(algebra, third, width),
                     gx_expr_index_less(algebra, gx_dim_affine(algebra, group, 8, 5), width));
}

static void the_ends_of_int64_compare_without_overflow(gx_algebra *algebra) {
    const gx_dim *size = gx_dim_affine(algebra, gx_dim_symbol(algebra, 9, 2), 1, -5);
    assert_true(gx_dim_less(algebra, size, number(algebra, INT64_MAX)));
    assert_true(gx_dim_less(algebra, number(algebra, INT64_MIN), size));
    assert_false(gx_dim_equal_to(algebra, size, INT64_MIN));
    assert_ptr_equal(gx_dim_min(algebra, size, number(algebra, INT64_MAX)), size);
    size_t count;
    gx_algebra_take_guards(algebra, &count);
    assert_int_equal(count, 0);
    gx_dim_add(algebra, number(algebra, INT64_MAX), number(algebra, 1));
    assert_true(gx_algebra_take_overflow(algebra));
}

static void a_guard_holds_exactly_where_its_answer_does(gx_algebra *algebra) {
    const gx_dim *size = gx_dim_symbol(algebra, 9, 2);
    assert_true(gx_dim_at_most(algebra, size, 12));
    assert_true(gx_dim_at_most(algebra, size, 12));
    size_t count;
    const gx_guard *guard = gx_algebra_take_guards(algebra, &count);
    assert_int_equal(count, 1);
    for (int64_t value = 2; value < 20; value++) {
        gx_algebra_symbols(algebra, &count)[0] = value;
        assert_int_equal(gx_guard_holds(algebra, guard), value <= 12);
    }
}

static void folding_keeps_every_bit(gx_algebra *algebra) {
    const gx_expr *real = gx_expr_argument(algebra, GX_F32, 0);
    const gx_expr *zero = gx_expr_real(algebra, GX_F32, 0);
    assert_ptr_not_equal(gx_expr_binary(algebra, GX_EXPR_ADD, real, zero), real);
    assert_ptr_not_equal(gx_expr_binary(algebra, GX_EXPR_MUL, real, zero), zero);
    assert_ptr_equal(gx_expr_binary(algebra, GX_EXPR_SUB, real, zero), real);
    const gx_expr *large = gx_expr_integer(algebra, GX_I8, 100);
    assert_int_equal(gx_expr_binary(algebra, GX_EXPR_ADD, large, large)->integer, -56);
    assert_true(gx_expr_narrow(algebra, GX_F16, gx_expr_real(algebra, GX_F32, 2049))->real == 2048);
}

static void a_deep_diamond_is_rewritten_once(gx_algebra *algebra) {
    gx_axis axis = gx_axis_new(algebra, number(algebra, 10));
    const gx_expr *sum = gx_expr_index(algebra, GX_F32, axis.index);
    for (int i = 0; i < 100; i++)
        sum = gx_expr_binary(algebra, GX_EXPR_ADD, sum, sum);
    assert_true(gx_expr_at(algebra, sum, axis.index, number(algebra, 3))->real == ldexp(3, 100));
    assert_false(
        gx_expr_uses(algebra, gx_expr_reduce(algebra, GX_EXPR_ADD, axis, sum), axis.index));
}

#define ALGEBRA_TEST(body)                                                                         \
    {                                                                                              \
#body, with_algebra, NULL, NULL, &(algebra_test) {                                         \
            body                                                                                   \
        }                                                                                          \
    }

int main(void) {
    const struct CMUnitTest tests[] = {
        ALGEBRA_TEST(random_indices_keep_their_values),
        ALGEBRA_TEST(random_reshapes_vanish),
        ALGEBRA_TEST(sizes_divide_exactly),
        ALGEBRA_TEST(neighbouring_lanes_share_their_arithmetic),
        ALGEBRA_TEST(the_ends_of_int64_compare_without_overflow),
        ALGEBRA_TEST(a_guard_holds_exactly_where_its_answer_does),
        ALGEBRA_TEST(folding_keeps_every_bit),
        ALGEBRA_TEST(a_deep_diamond_is_rewritten_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
