/* The table of operators, and the page that shows it. With --write, this rewrites the page. */
#include "backends/cpu/routines/routines.h"
#include "backends/cpu_ref/cpu_ref.h"
#include "base/text.h"
#include "ir/composites/composite.h"
#include "ir/composites/device_forms.h"
#include "ir/op.h"

#include <inttypes.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define PAGE GX_SOURCE_DIR "/docs/operators.md"
#define MARKER "<!-- The rest of this page is written by `build/test_operators --write`. -->\n"

enum {
    MOST_ROWS = 1024
};

typedef struct row {
    const char *domain;
    const char *name;
    int64_t since;
    const gx_op *op; /* NULL for a composite */
} row;

typedef struct catalogue {
    row rows[MOST_ROWS];
    size_t count;
    gx_mapping page;
    gx_text fresh; /* the page as it should be */
} catalogue;

static int compare_names(const row *left, const row *right) {
    int order = strcmp(left->domain, right->domain);
    return order != 0 ? order : strcmp(left->name, right->name);
}

static int compare_rows(const void *first, const void *second) {
    const row *left = first;
    const row *right = second;
    int order = compare_names(left, right);
    order = order != 0 ? order : (int)(left->since - right->since);
    return order != 0 ? order : (left->op != NULL) - (right->op != NULL);
}

static void list_rows(catalogue *all) {
    for (size_t index = 0; gx_op_family_at(index); index++) {
        const gx_op_family *family = gx_op_family_at(index);
        assert_true(all->count + family->count <= MOST_ROWS);
        for (size_t i = 0; i < family->count; i++)
            all->rows[all->count++] =
                (row){family->domain, family->ops[i].name, family->ops[i].since, &family->ops[i]};
    }
    for (size_t index = 0; gx_composite_family_at(index); index++) {
        const gx_composite_family *family = gx_composite_family_at(index);
        assert_true(all->count + family->count <= MOST_ROWS);
        for (size_t i = 0; i < family->count; i++)
            all->rows[all->count++] = (row){family->domain, family->composites[i].name, 1};
    }
    qsort(all->rows, all->count, sizeof(row), compare_rows);
}

static const char *on_a_device(const row *own) {
    const gx_op *op = own->op;
    if (!op)
        return "its parts";
    if (op->lower || (!*own->domain && gx_device_form_exists(op->name)))
        return "yes";
    if (gx_cpu_routine_named(own->domain, op->name))
        return "`cpu` only";
    if (op->traits & GX_OP_CONTROL)
        return "its graphs";
    return op->traits == GX_OP_SHAPE_ONLY ? "folded" : "no";
}

static void print_tables(catalogue *all) {
    for (size_t first = 0, end = 0; first < all->count; first = end) {
        const row *own = &all->rows[first];
        if (first == 0 || strcmp(own[-1].domain, own->domain) != 0)
            gx_text_printf(
                &all->fresh,
                "\n## %s\n\n| Operator | From opset | `cpu_ref` | `cuda`, `webgpu`, `cpu` "
                "|\n|---|---|---|---|\n",
                own->domain[0] ? own->domain : "ai.onnx");
        while (end < all->count && compare_names(own, &all->rows[end]) == 0)
            end++;
        gx_text_printf(&all->fresh, "| %s | %" PRId64 " | yes | %s |\n", own->name, own->since,
                       on_a_device(&all->rows[end - 1]));
    }
}

static gx_status compose_page(void *context, gx_error *error) {
    catalogue *all = context;
    const char *start = (const char *)all->page.bytes;
    const char *marker = memmem(start, all->page.size, MARKER, strlen(MARKER));
    if (!marker)
        return gx_fail(error, GX_IO_ERROR, "%s lacks the line %s", PAGE, MARKER);
    gx_text_printf(&all->fresh, "%.*s%s", (int)(marker - start), start, MARKER);
    print_tables(all);
    return GX_OK;
}

/* Whether the page is current, after rewriting it if asked to. */
static bool check_page(bool rewrites) {
    catalogue all = {0};
    gx_arena arena;
    gx_error error = {0};
    gx_arena_init(&arena, gx_allocator_default());
    all.fresh.arena = &arena;
    list_rows(&all);
    bool is_current = false;
    if (gx_file_map(PAGE, &all.page, &error) == GX_OK &&
        gx_arena_guard(&arena, compose_page, &all, &error) == GX_OK) {
        gx_mapping fresh = {(const uint8_t *)all.fresh.bytes, all.fresh.size};
        if (rewrites)
            is_current = gx_file_write(PAGE, &fresh, 1, &error) == GX_OK;
        else
            is_current =
                fresh.size == all.page.size && memcmp(fresh.bytes, all.page.bytes, fresh.size) == 0;
    }
    if (!is_current)
        (void)fprintf(stderr, "%s\n",
                      error.message[0] ? error.message : "run build/test_operators --write");
    gx_file_unmap(&all.page);
    gx_arena_free(&arena);
    return is_current;
}

static void the_page_of_operators_is_current(void **state) {
    (void)state;
    assert_true(check_page(false));
}

static void every_operator_has_a_reference_loop(void **state) {
    (void)state;
    catalogue all = {0};
    list_rows(&all);
    for (size_t i = 0; i < all.count; i++) {
        const gx_op *op = all.rows[i].op;
        if (!op)
            continue;
        gx_node node = {.op_type = op->name, .domain = all.rows[i].domain, .opset = op->since};
        if (!(op->traits & GX_OP_CONTROL) && !gx_ref_find(&node))
            fail_msg("%s has no loop", op->name);
    }
}

static void no_version_of_an_operator_has_two_rows(void **state) {
    (void)state;
    catalogue all = {0};
    list_rows(&all);
    for (size_t i = 1; i < all.count; i++)
        if (compare_rows(&all.rows[i - 1], &all.rows[i]) == 0)
            fail_msg("%s has two rows for one opset", all.rows[i].name);
}

int main(int count, char **words) {
    if (count == 2 && strcmp(words[1], "--write") == 0)
        return check_page(true) ? EXIT_SUCCESS : EXIT_FAILURE;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_page_of_operators_is_current),
        cmocka_unit_test(every_operator_has_a_reference_loop),
        cmocka_unit_test(no_version_of_an_operator_has_two_rows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
