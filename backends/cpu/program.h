/* Kernels as the CPU runs them: graphs of nodes that are evaluated a *tile* at a time.
 *
 * One loop variable goes along a tile's lanes and another down its rows. Each index is then a base
 * and two strides. Where that would not hold, at a quotient's step or a condition's change, the
 * tile is cut short. So a branch goes one way for a whole tile, and a read of neighbouring floats
 * is just a pointer. Where the pieces would be small, the index is written out as a table instead,
 * and both arms of the branch are computed and blended. A node is evaluated again only after a
 * variable that it depends on has changed, which keeps a row's folds out of the loop over its
 * columns. */
#ifndef GX_BACKENDS_CPU_PROGRAM_H
#define GX_BACKENDS_CPU_PROGRAM_H

#include "backends/cpu/lanes.h"
#include "ir/kernel.h"

#define GX_CPU_MOST_VARIABLES 64
#define GX_CPU_COUNTED_SLOTS 64

/* The rooms start with two for int64, which hold nothing from one node to the next. */
#define GX_CPU_SPARE_BYTES (GX_CPU_TILE * sizeof(int64_t) + 320)

/* Variable 0 stands for the kernel's argument, and for the buffers that it writes. */
#define GX_CPU_MEMORY 0

/* A product's sums lie in rows of this pitch, which is no multiple of the cache's. */
#define GX_CPU_SUMS_COLUMNS 512
#define GX_CPU_SUMS_PITCH (GX_CPU_SUMS_COLUMNS + GX_CPU_VECTOR)

/* The most channels of a head of attention. */
#define GX_CPU_WIDEST_HEAD 256

/* The shortest pieces of its depth that a product reads where they lie. */
#define GX_CPU_LEAST_SEGMENT 3

/* The most steps of a fold that runs as a window. */
#define GX_CPU_MOST_TAPS 128

/* How a loop variable runs. The first two are the sides of a tile. */
typedef enum gx_cpu_way {
    GX_CPU_LANES,
    GX_CPU_ROWS,
    GX_CPU_SINGLY
} gx_cpu_way;

typedef enum gx_cpu_node_kind {
    /* Indices. */
    GX_CPU_SUM,    /* `constant` and the `terms` */
    GX_CPU_SYMBOL, /* number `constant` */
    GX_CPU_VARIABLE,
    GX_CPU_PRODUCT,
    GX_CPU_QUOTIENT,
    GX_CPU_REMAINDER,
    GX_CPU_LEAST,
    GX_CPU_GREATEST,
    GX_CPU_FROM_DATA,
    GX_CPU_OFFSET, /* the sum of two, of which the second is the same along a row */

    /* Values, of `expr`. */
    GX_CPU_CONSTANT,
    GX_CPU_INDEX,
    GX_CPU_SIGN,
    GX_CPU_READ,
    GX_CPU_FAULT,
    GX_CPU_CHOICE,
    GX_CPU_OPERATION,
    GX_CPU_CHAIN, /* an operation that is computed as `chained` says */

    /* Folds, whose loop is `variable`. The operands are what is folded, the extent, and for a sum
     * of products the second factor. */
    GX_CPU_FOLD_ALONE,  /* the same in all lanes, so its own loop takes them over */
    GX_CPU_FOLD_SHARED, /* its loop is the tile's own lanes, so it shares nodes with the stores */
    GX_CPU_FOLD_ACROSS, /* all lanes take each step together */
    GX_CPU_FOLD_EACH,   /* as if alone, with the `outer` lanes as rows, for each outer row */
    GX_CPU_FOLD_DOWN,   /* its loop takes the rows over, for each `outer` row */

    /* A sum of products. The first factor is the same in all lanes, and has the loop along its own.
     * The second is the same in all rows: it has `outer[0]` as lanes, and `outer[1]` down its rows.
     */
    GX_CPU_FOLD_PRODUCT,
    GX_CPU_KIND_COUNT
} gx_cpu_node_kind;

typedef struct gx_cpu_node gx_cpu_node;

typedef struct gx_cpu_image gx_cpu_image; /* see geometry.h */
typedef struct gx_cpu_bytes gx_cpu_bytes; /* see bytes.h */

typedef struct gx_cpu_chained {
    gx_cpu_chain chain;
    const gx_cpu_node *inputs[GX_CPU_CHAIN_INPUTS];
} gx_cpu_chained;

typedef struct gx_cpu_term {
    int64_t coefficient;
    const gx_cpu_node *node;
} gx_cpu_term;

/* An axis: the variable that stands for it in each way. */
typedef struct gx_cpu_axis {
    size_t variables[3];
    const gx_cpu_node *extent;
} gx_cpu_axis;

struct gx_cpu_node {
    gx_cpu_node_kind kind;
    bool moves[2];    /* along each side */
    bool can_stray;   /* it may be computed where its branch is not taken */
    bool is_by_index; /* a condition that comes from no data */
    bool is_in_fold;  /* that takes its steps one at a time */
    bool is_exposed;  /* a read of a buffer that may be the caller's, with nothing after it */
    size_t reads;     /* that it is made of, counting each as often as it is met */
    size_t id;
    size_t group; /* of the nodes that depend on the same `variables` */
    const gx_cpu_node *operands[3];
    int64_t constant; /* of a value, as its lane; of a fold along lanes, the most of those */
    GX_ARRAY(gx_cpu_term) terms;
    size_t variable;
    const gx_expr *expr;
    size_t room; /* the offset of its lanes in a thread's memory */
    gx_cpu_operation operation;
    size_t users;
    uint64_t variables; /* a bit for each */
    const gx_cpu_axis *outer;
    const gx_cpu_chained *chained;
};

typedef struct gx_cpu_store {
    size_t slot;
    gx_dtype stored;
    const gx_cpu_node *condition; /* NULL for always */
    const gx_cpu_node *offset;
    const gx_cpu_node *value;

    /* If not NULL, `value` is a float that is still to be quantised by these: see encoding.h. */
    const gx_cpu_node *scale;
    const gx_cpu_node *zero;

    const gx_cpu_chained *finish; /* `value` as a chain, if it is a product's float32 */

    /* If it is simple, the others say what `value` does to a matmul's sum. */
    bool is_simple;
    const gx_cpu_node *addends[GX_CPU_ADDENDS];
    float least;
    float most;
} gx_cpu_store;

typedef struct gx_cpu_stores {
    gx_cpu_store *items;
    size_t count;
    bool is_turned; /* the lanes go along `row`, and the tile's rows along `column` */
    int64_t widest; /* the most lanes in a tile's row */
    bool only_move; /* elements from buffer to buffer, so a tile need not fit a room */
} gx_cpu_stores;

/* An operand of a product: lines, such as its rows or its columns, that go along a depth. */
typedef struct gx_cpu_operand {
    const gx_cpu_node *value;
    const gx_cpu_axis *lines;
    const gx_cpu_axis *depth;
    bool lanes_go_deep;         /* else they go across the lines */
    const gx_cpu_node *padding; /* a constant other than 0 that `filler` repeats; may be NULL */
    float *filler;
} gx_cpu_operand;

/* Reads of the first element, in a batch, of each table of a right operand in panels. */
typedef struct gx_cpu_tables {
    const gx_cpu_node *elements;
    const gx_cpu_node *scales;
    const gx_cpu_node *offsets;
    const gx_expr *codebook;
    float zero;
} gx_cpu_tables;

typedef struct gx_cpu_program {
    const gx_kernel *kernel;
    size_t node_count;
    size_t room_bytes;
    GX_ARRAY(uint64_t) groups; /* the variables of each */

    /* The groups that depend on each variable lie from its start to that of the next. */
    const uint32_t *dependents;
    uint32_t dependents_start[GX_CPU_MOST_VARIABLES + 1];

    bool is_serial; /* threads would get in each other's way */

    /* It uses tables and blends to keep its tiles full, and reads nothing past a buffer's end. A
     * product does not: it looks for operands that it can use where they lie. */
    bool fills_tiles;
    uint64_t overrun_slots; /* a bit for each that it may read past the end of */

    /* A map's loop is split in two where that makes its indices simpler. */
    gx_cpu_axis batch;
    gx_cpu_axis row;
    gx_cpu_axis step;
    gx_cpu_axis column;
    gx_cpu_axis depth;
    gx_cpu_axis key;
    GX_ARRAY(const gx_cpu_node *) fold_extents; /* those that are sizes, to estimate the work */

    const gx_cpu_node *needed_rows; /* NULL for all */
    const gx_cpu_node *live_rows;   /* of a matmul's batch; its left operand is zeros after them */
    gx_cpu_stores stores;
    const gx_cpu_node *value; /* of a scan or a sort; the score of attention */
    gx_cpu_operand left;      /* or the queries */
    gx_cpu_operand right;     /* or the keys */
    gx_cpu_operand values;
    const gx_cpu_node *key_start; /* of one query: see gx_key_range */
    const gx_cpu_node *key_end;
    const gx_cpu_node *is_dense;
    const gx_cpu_node *dense_score;
    int64_t segment;           /* the left operand lies in pieces of this depth; 0 for one piece */
    const gx_cpu_image *image; /* that the left operand is, with those pieces as taps; or NULL */
    gx_cpu_tables tables;
    const gx_cpu_bytes *bytes; /* if not NULL, it stands for the operands */

    /* A map with a `left` folds that along `depth`, each term times `right` if there is one. */
    gx_expr_op window_fold;
} gx_cpu_program;

/* Whether a node is the read of a product's float32 sums. */
static inline bool gx_cpu_reads_sums(const gx_cpu_program *program, const gx_cpu_node *node) {
    return node->kind == GX_CPU_READ && node->expr->stored == GX_F32 &&
           node->expr->slot == program->kernel->slot_count;
}

/* The program lives in the algebra's arena. GX_UNSUPPORTED declines the kernel. */
gx_status gx_cpu_compile(gx_algebra *algebra, const gx_cpu_path *path, const gx_kernel *kernel,
                         gx_cpu_program **out, gx_error *error);

#endif
