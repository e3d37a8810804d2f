/* Hashes a set-up kernel by its structure, so that plans find the weights that others packed. */
#include "ir/algebra/memo.h"
#include "ir/fusion/passes.h"

typedef struct hasher {
    gx_algebra *algebra;
    gx_memo *numbers; /* of the parts met so far, in order of meeting */
    size_t count;
    gx_hash hash;
} hasher;

static void add(hasher *state, uint64_t value) {
    state->hash = gx_hash_integer(state->hash, value);
}

/* A part that is absent, or was met before, is added as a number; a new one must be spelt out. */
static bool is_new(hasher *state, const void *part) {
    const size_t *known = part ? gx_memo_get(state->numbers, part) : NULL;
    add(state, known ? *known + 2 : part != NULL);
    if (known || !part)
        return false;
    size_t *number = GX_NEW(gx_algebra_arena(state->algebra), size_t);
    *number = state->count++;
    gx_memo_put(state->algebra, state->numbers, part, number);
    return true;
}

static void add_expr(hasher *state, const gx_expr *expr);

static void add_dim(hasher *state, const gx_dim *dim) {
    if (!is_new(state, dim))
        return;
    add(state, (uint64_t)dim->constant);
    add(state, dim->term_count);
    for (size_t i = 0; i < dim->term_count; i++) {
        add(state, (uint64_t)dim->terms[i].coefficient);
        add(state, dim->terms[i].factor_count);
        for (size_t j = 0; j < dim->terms[i].factor_count; j++) {
            const gx_atom *atom = dim->terms[i].factors[j];
            if (!is_new(state, atom))
                continue;
            add(state, atom->kind);
            add_dim(state, atom->left);
            add_dim(state, atom->right);
            add_expr(state, atom->data);
        }
    }
}

static void add_axis(hasher *state, gx_axis axis) {
    add_dim(state, axis.index);
    add_dim(state, axis.extent);
}

static void add_expr(hasher *state, const gx_expr *expr) {
    if (!is_new(state, expr))
        return;
    add(state, expr->op);
    add(state, expr->type);
    add(state, expr->stored);
    add_dim(state, expr->dim);
    if (expr->op == GX_EXPR_CONSTANT) {
        add(state, (uint64_t)expr->integer);
    } else if (expr->op == GX_EXPR_READ || expr->op == GX_EXPR_ARGUMENT) {
        add(state, expr->slot);
    } else if (expr->op == GX_EXPR_REDUCE) {
        add(state, expr->fold);
        add_axis(state, expr->axis);
    }
    for (size_t i = 0; i < expr->operand_count; i++)
        add_expr(state, expr->operands[i]);
}

static void add_stores(hasher *state, gx_stores stores) {
    add(state, stores.count);
    for (size_t i = 0; i < stores.count; i++) {
        add_dim(state, stores.items[i].offset);
        add_expr(state, stores.items[i].value);
        add_expr(state, stores.items[i].condition);
    }
}

gx_hash gx_kernel_identity(gx_algebra *algebra, const gx_kernel *kernel) {
    hasher state = {.algebra = algebra, .numbers = gx_memo_open(algebra)};
    add(&state, kernel->kind);
    for (size_t i = 0; i < kernel->slot_count; i++) {
        const gx_buffer *buffer = kernel->slots[i].buffer;
        add(&state, buffer->type);
        if (!kernel->slots[i].is_written)
            state.hash = gx_hash_bytes(state.hash, &buffer->identity, sizeof(buffer->identity));
    }
    gx_axis axes[GX_MAX_KERNEL_AXES];
    size_t axis_count = gx_kernel_axes(kernel, axes);
    for (size_t i = 0; i < axis_count; i++)
        add_axis(&state, axes[i]);
    if (kernel->kind == GX_KERNEL_MATMUL) {
        add(&state, kernel->matmul.operand_type);
        add_expr(&state, kernel->matmul.left.value);
        add_expr(&state, kernel->matmul.right.value);
    } else if (kernel->kind == GX_KERNEL_SCAN) {
        add(&state, kernel->scan.fold);
        add_expr(&state, kernel->scan.value);
    }
    add_stores(&state, gx_kernel_all_stores(gx_algebra_arena(algebra), kernel));
    gx_memo_close(algebra, state.numbers);
    return state.hash;
}
