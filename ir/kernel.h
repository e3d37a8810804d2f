/* Kernels: primitives after fusion, as loops over flat buffers. This is all that a device
 * backend runs. Expressions here use READ and never LOAD. */
#ifndef GX_IR_KERNEL_H
#define GX_IR_KERNEL_H

#include "ir/operand.h"
#include "ir/prim.h"

typedef enum gx_buffer_role {
    GX_BUFFER_INPUT,     /* of `prim`, a GX_PRIM_INPUT */
    GX_BUFFER_CONSTANT,  /* of `prim`, a GX_PRIM_CONSTANT, as it is in the model */
    GX_BUFFER_PREPARED,  /* made once from constants by a set-up kernel: packed weights */
    GX_BUFFER_TEMPORARY, /* lives within the stage */
    GX_BUFFER_OUTPUT     /* dense, row-major, and of the type of `prim` */
} gx_buffer_role;

/* A primitive that lies in another's buffer, as a part of a Concat does, from element `start`. */
typedef struct gx_buffer_part {
    const gx_prim *prim;
    const gx_dim *const *strides;
    const gx_dim *start;
    const struct gx_buffer_part *next;
} gx_buffer_part;

typedef struct gx_buffer {
    size_t id; /* its position in the schedule */
    gx_buffer_role role;
    gx_dtype type;        /* may be narrower than that of `prim`, under a lower precision */
    const gx_dim *count;  /* of elements; its first is aligned to at least 16 bytes */
    gx_hash identity;     /* of a constant or prepared one: equal means equal contents */
    bool has_needed_rows; /* of later kernels */

    /* What it holds, and the stride of each of its axes. NULL for scratch of fusion's own. */
    const gx_prim *prim;
    const gx_dim *const *strides;
    const gx_buffer_part *parts; /* those that are values of the graph */
} gx_buffer;

/* A buffer in one kernel's list. Kernels that differ only in their buffers have the same source. */
typedef struct gx_slot {
    const gx_buffer *buffer;
    bool is_written;
} gx_slot;

typedef struct gx_store {
    size_t slot;
    const gx_dim *offset;
    const gx_expr *value;
    const gx_expr *condition; /* NULL for always; where it fails, nothing else is computed */
} gx_store;

typedef struct gx_stores {
    const gx_store *items;
    size_t count;
} gx_stores;

typedef enum gx_kernel_kind {
    /* `stores` at each `column`. The first store's offset rises with it, unless they are a tile of
     * windows: see the policy's `window_tile`. */
    GX_KERNEL_MAP,

    /* For each `row`: the `folds` in order, then `rowwise.stores` once, then `stores` at each
     * `column`. A group of threads shares each of these folds; any other is a plain loop. */
    GX_KERNEL_ROW,

    /* For each `row`: `stores` at each `column`, with argument 0 as `value` folded by `fold` over
     * the columns so far. */
    GX_KERNEL_SCAN,

    /* For each `row`: `stores` at each `column`, with the int64 argument 0 as the point of
     * `sort.among` whose `value` has that place in the order. */
    GX_KERNEL_SORT,

    /* The one store at each `column`, into a buffer that an earlier kernel has filled. Offsets may
     * repeat; with `scatter.folds` the value is folded by `fold` into what is there. */
    GX_KERNEL_SCATTER,

    /* For each `row`, for each `step` in order: `stores` at each `column`. They may read what
     * earlier steps of the row stored. */
    GX_KERNEL_RECURRENCE,

    /* For each `row`: `stores` at each `column`, with the int32 argument 0 as that entry of a
     * GX_PRIM_GREEDY. There is one store, plainly of that argument. */
    GX_KERNEL_GREEDY,

    /* For each `batch`, `row` and `column`: `stores`, with argument 0 as the sum. */
    GX_KERNEL_MATMUL,

    /* For each `batch`, `row` (a query) and `column` (a channel of the values): `stores`, with
     * argument 0 as the sum over `key` of softmax(score) * value. */
    GX_KERNEL_ATTENTION,

    /* For each `batch` and `column`, for each `row` (a token) in order: `stores`, if any, with
     * argument 0 as the output of gx_prim_delta_rule. The state stays in registers. */
    GX_KERNEL_DELTA_RULE
} gx_kernel_kind;

typedef struct gx_rowwise {
    gx_stores stores;  /* once for each row */
    bool are_adjacent; /* rows are neighbours in memory, while a fold's elements are far apart */
} gx_rowwise;

typedef struct gx_scan {
    const gx_expr *value;
    gx_expr_op fold;

    /* Only for a policy that `splits_orders`, as is a condition on the store. */
    const gx_expr *start; /* of row: what the first column is folded into; NULL for nothing */
    bool are_adjacent;    /* as in gx_rowwise */
} gx_scan;

/* For a policy that `splits_orders`, a sort that is no merge has at most so many columns, and so
 * many points to choose among. With few columns, it has no more points than a warp holds. */
#define GX_SORT_MOST_KEPT 2048
#define GX_SORT_MOST_LENGTH 8192
#define GX_SORT_FEW_KEPT 16
#define GX_SORT_WARP_LENGTH 1024
#define GX_SORT_MERGED_RUNS 4

/* Under any other policy, `among` is the column, and the one store is plainly of the argument. */
typedef struct gx_sort {
    const gx_expr *value; /* of row and `among` */
    bool descending;
    gx_axis among;

    /* If not 0, a power of two: the points lie in sorted runs of this length, and each
     * GX_SORT_MERGED_RUNS of those are merged by themselves. */
    int64_t run;
    bool are_adjacent;
} gx_sort;

typedef struct gx_scatter {
    bool folds;
    gx_expr_op fold;
} gx_scatter;

#define GX_MOST_GATES 4
#define GX_MOST_STATES 3

/* A recurrence's one store again, taken apart as gx_prim_layer allows. Gate g of a unit is the sum
 * over `depth` of `weights[g]` times state 0 of the unit `depth`. */
typedef struct gx_cell {
    gx_axis group;
    gx_axis sample;
    gx_axis turn; /* leads from that step to the next */
    gx_axis unit;
    gx_axis depth;
    gx_dtype operand_type;
    size_t gate_count;
    size_t state_count;
    const gx_expr *weights[GX_MOST_GATES]; /* of group, unit and depth */

    /* Each state at step 0, and after a turn. For the latter, argument s is state s before the
     * turn, and argument GX_MOST_STATES + g is gate g. */
    const gx_expr *first[GX_MOST_STATES];
    const gx_expr *next[GX_MOST_STATES];
    const gx_dim *offsets[GX_MOST_STATES]; /* of group, sample, unit and the kernel's `step` */
} gx_cell;

typedef struct gx_recurrence {
    gx_axis step;
    const gx_cell *cell; /* or NULL */
} gx_recurrence;

typedef struct gx_greedy {
    const gx_expr *is_candidate;
    gx_axis earlier;
    const gx_expr *conflict; /* of row, column and `earlier` */
    const gx_expr *limit;    /* of row */
} gx_greedy;

/* Says that `right` reads tables of shape [panel, depth, column of the panel], padded with zeros.
 * With a `block` it is quantised: its zero is a constant, and its scale and offset are float32
 * tables with one entry for each `block` of the depth. */
typedef struct gx_panels {
    int64_t width;
    int64_t bits; /* of each element in the first table's 32-bit words, lowest first; else 0 */
    int64_t block;

    /* If not 0, both operands are 8-bit codes less their zero points, and the table holds int8.
     * Each `run` steps of the depth start on a new word. `left` has one zero point for a batch. */
    int64_t run;
} gx_panels;

/* The axes that a loop was flattened from, outermost first, without those of one point. */
typedef struct gx_digits {
    size_t count;
    const gx_dim *const *extents;
} gx_digits;

/* Along one side of an image, tap t of place p reads pixel p + dilation * t, or where the dilation
 * is negative, p - dilation * (taps - 1 - t). Pixels count from the start of the padding. */
typedef struct gx_window_side {
    const gx_dim *places;
    gx_axis pixel;
    int64_t taps;
    int64_t dilation;
} gx_window_side;

/* Says that a matmul's rows are [image, place down, place across] and its depth is [plane, tap
 * down, tap across, channel], and that its left operand depends on the pixel, not on how it was
 * reached. Planes are whatever else the depth has, such as the taps through a volume. */
typedef struct gx_convolution {
    gx_axis image;
    gx_axis plane;
    gx_window_side down;
    gx_window_side across;
    gx_operand pixel; /* of batch, image, plane and both pixels, along the channel */
} gx_convolution;

typedef struct gx_matmul {
    gx_axis depth;
    gx_operand left;  /* of batch, row and depth */
    gx_operand right; /* of batch, column and depth */

    /* f16, bf16 or f32, to which operands may be rounded; or int32; or the 8-bit type of the codes
     * that `left` is. `right` has the same, but is an int8 beside a uint8. */
    gx_dtype operand_type;

    /* It is within the policy's GEMV limits, and has a constant depth and constant weights.
     * It has batches only where data chooses the weights of each. `left` is computed only a few
     * times, and may use the kernel's f32 `folds`. */
    bool is_gemv;
    int64_t most_rows;   /* of a GEMV; a guard keeps it so */
    bool may_round_left; /* see gx_prim_matmul */
    gx_panels panels;
    const gx_expr *totals; /* of `right` over the depth, where the panels have a `run` */

    /* May be NULL, and a kernel need not use it. A READ of a dense uint32 table [column, depth],
     * for float32 weights. The upper half of each is the weight as a finite bfloat16, and the lower
     * what cutting it to tf32 leaves out. It is 0 for a weight that is not finite. */
    const gx_expr *corrections;

    gx_digits row_digits;
    gx_digits depth_digits;
    const gx_convolution *convolution; /* NULL unless it is one with a stride of 1 */

    /* Columns 2 i and 2 i + 1 are a pair, and argument 1 is the sum of the other one. If it
     * `is_gated`, only the even ones have stores. */
    bool has_pairs;
    bool is_gated;

    /* Where weights are padded with zeros, which would spread an infinity as NaN, the stores have
     * this for the sum: `isnan(sum) ? (a fold of the real terms) : sum`. Otherwise NULL. */
    const gx_expr *repaired_sum;
} gx_matmul;

static inline gx_dtype gx_right_operand_type(gx_dtype operand_type) {
    return operand_type == GX_U8 ? GX_I8 : operand_type;
}

static inline gx_dtype gx_sum_type(gx_dtype operand_type) {
    bool is_integer = operand_type == GX_U8 || operand_type == GX_I8 || operand_type == GX_I32;
    return is_integer ? GX_I32 : GX_F32;
}

/* A line of an operand that attention computes and stores itself, and only then reads: a decode
 * step's queries, or its new key or value. Folds in it, as of a norm, are f32, as long as the line,
 * the same all along it, and safe before any branch. */
typedef struct gx_fused_append {
    gx_store store; /* of batch, channel and a query's row; its value is NULL for none */
    gx_axis channel;
    const gx_dim *key; /* of batch: the key or value that it is */
} gx_fused_append;

enum {
    GX_APPEND_QUERIES,
    GX_APPEND_KEY,
    GX_APPEND_VALUE,
    GX_APPEND_COUNT
};

/* A query's scores are masked for all keys before `start`, and from `end` on. Both are int64s of
 * batch and row, from 0 to the number of keys; where no key is left they may cross. */
typedef struct gx_key_range {
    const gx_expr *start;
    const gx_expr *end;
    bool has_start; /* else `start` is 0 */
    bool has_end;   /* else `end` is the number of keys */

    /* Where this bool of batch and row holds, each key in the range has exactly `dense_score`,
     * which is like `score` with the mask taken out, and no other key has any weight. With no mask
     * that can be taken out, these are the constant true and `score` itself. */
    const gx_expr *is_dense;
    const gx_expr *dense_score;
} gx_key_range;

typedef struct gx_attention {
    gx_axis depth;
    gx_axis key;
    gx_operand queries;    /* of batch, row and depth */
    gx_operand keys;       /* of batch, key and depth */
    gx_operand values;     /* of batch, key and column */
    const gx_expr *score;  /* of batch, row, key, and argument 0 as query times key */
    gx_dtype operand_type; /* f16, bf16 or f32 */
    bool empty_rows_are_zero;
    gx_key_range key_range;

    /* If not NULL, what multiplies a value in place of its softmax, which is argument 0. It reads
     * nothing, and the range is then that of all keys. */
    const gx_expr *weight;

    /* A decode step has at most the policy's `decode_queries`. It appends one key and value to its
     * caches, which no other kernel of the stage writes, and may compute its queries too. */
    bool is_decode;
    gx_fused_append appends[GX_APPEND_COUNT];

    /* What else it appends for each batch, and does not read back: a paged cache's cold rows. */
    size_t cold_count;
    const gx_fused_append *cold_appends;
} gx_attention;

typedef struct gx_delta_rule {
    gx_axis depth;          /* constant */
    const gx_expr *key;     /* of batch, row and depth */
    const gx_expr *query;   /* likewise; NULL where the kernel has no `stores` */
    const gx_expr *value;   /* of batch, row and column */
    const gx_expr *decay;   /* of batch and row */
    const gx_expr *rate;    /* likewise, or NULL */
    const gx_expr *past;    /* of batch, depth and column */
    gx_stores state_stores; /* likewise, with argument 0 as the last state; there may be none */
} gx_delta_rule;

typedef struct gx_kernel {
    gx_kernel_kind kind;
    size_t slot_count;
    const gx_slot *slots; /* in order of first use; a buffer appears once */
    size_t site_count;
    const gx_fault_site *const *sites; /* a fault is reported by its position here */
    size_t node_count;
    const gx_node *const *nodes; /* those that it stands for, in running order */

    /* An axis that the kind does not use has extent 1. */
    gx_axis batch;
    gx_axis row;
    gx_axis column;
    gx_stores stores;

    /* Of a matmul or a row kernel, an int32 from data that is at least 1; or NULL for all. Nothing
     * depends on the rows from there on, so they need not be computed, though they may be. */
    const gx_expr *needed_rows;
    const gx_expr *needed_batches; /* the same for a matmul's batches */

    /* Of a row kernel or a GEMV: REDUCE expressions that use no variable but `batch` and `row`. */
    size_t fold_count;
    const gx_expr *const *folds;

    /* The member for `kind`; a map has none. */
    union {
        gx_rowwise rowwise;
        gx_scan scan;
        gx_sort sort;
        gx_scatter scatter;
        gx_recurrence recurrence;
        gx_greedy greedy;
        gx_matmul matmul;
        gx_attention attention;
        gx_delta_rule delta_rule;
    };
} gx_kernel;

#define GX_MAX_KERNEL_AXES 5

/* Writes the kernel's loops to `out`, those of its kind too, and returns their number. */
size_t gx_kernel_axes(const gx_kernel *kernel, gx_axis out[GX_MAX_KERNEL_AXES]);

/* The stores of its kind, and then `stores`. */
gx_stores gx_kernel_all_stores(gx_arena *arena, const gx_kernel *kernel);

/* Whether a store is folded into what memory holds, by `scatter.fold`. */
static inline bool gx_kernel_folds_stores(const gx_kernel *kernel) {
    return kernel->kind == GX_KERNEL_SCATTER && kernel->scatter.folds;
}

/* Whether the slot holds weights, which do not depend on any earlier kernel of the run. */
bool gx_slot_is_constant(const gx_kernel *kernel, size_t slot);

/* Calls `visit` on every part of every expression of the kernel, offsets included. */
void gx_kernel_visit(gx_algebra *algebra, const gx_kernel *kernel,
                     void (*visit)(void *context, const gx_expr *expr), void *context);

/* "map", "matmul" and so on. */
const char *gx_kernel_kind_name(gx_kernel_kind kind);

#endif
