/* What an operand of a matmul or of attention is: where its elements lie, and how they are coded.
 * ir/analysis finds this once for each kernel, so that no backend has to match expressions. */
#ifndef GX_IR_OPERAND_H
#define GX_IR_OPERAND_H

#include "ir/algebra/expr.h"

/* What an expression needs, in its indices too. */
typedef struct gx_reads {
    size_t count; /* of distinct reads of memory */
    const gx_expr *last;
    size_t narrowest_bits; /* of an element that is read; 64 where there is none */
    bool has_integers;
    bool has_argument; /* such as a product's sum */
    bool has_faults;
} gx_reads;

typedef struct gx_bounds {
    double low;
    double high;
} gx_bounds;

/* Where codes lie in the elements that hold them. */
typedef enum gx_packing {
    GX_PACKING_OTHER,
    GX_PACKING_LOW_FIRST, /* also one code in each element */
    GX_PACKING_HIGH_FIRST,
    GX_PACKING_SHUFFLED /* see gx_shuffled_word() */
} gx_packing;

/* The `block` of terms that are the same all along a line. */
#define GX_WHOLE_LINE INT64_MAX

/* element = (code - zero) * scale + offset, with codebook[code] for the code if there is one. */
typedef struct gx_quantisation {
    const gx_expr *code; /* an integer */
    gx_bounds bounds;    /* of the code, which is signed if they go below 0 */
    int64_t bits;        /* 4 or 8: enough for the bounds; or 2, if they are packed so */
    gx_packing packing;
    const gx_expr *codebook; /* the read of one of 16 float32 entries; may be NULL */

    /* These are float32, and the same for each aligned `block` of a line: a power of two from 16,
     * or GX_WHOLE_LINE. Only `scale` is never NULL. */
    const gx_expr *zero;
    const gx_expr *scale;
    const gx_expr *offset;
    int64_t block;

    gx_dtype scale_type; /* the narrowest that is known to hold the scale exactly */
    bool has_code_zero;  /* the zero is absent, or a whole number within the code's bounds */
} gx_quantisation;

/* offset = start + batch * `batch` + line * `line` + the place along the line. */
typedef struct gx_strides {
    int64_t start;
    int64_t line; /* positive; all three are 0 where the offset has no such form */
    int64_t batch;
} gx_strides;

typedef enum gx_operand_kind {
    GX_OPERAND_COMPUTED, /* none of those below */
    GX_OPERAND_ZEROS,
    GX_OPERAND_PLAIN,     /* `read` as it lies in memory */
    GX_OPERAND_QUANTISED, /* decoded by `quantisation`, from codes in `read` */
    GX_OPERAND_CHOICE     /* `condition` ? `then` : `otherwise`, as among a cache's tiers */
} gx_operand_kind;

/* A matrix for each batch, whose *lines* run `along` one axis:
 * value = mask ? round(what `kind` says) : padding. */
typedef struct gx_operand gx_operand;

struct gx_operand {
    const gx_expr *value; /* of one element; computing it is always right */
    gx_axis along;        /* the depth; for attention's values, the column */
    gx_reads reads;
    bool is_constant; /* it reads only weights, and has no faults */

    gx_operand_kind kind;
    const gx_expr *mask;    /* NULL for none; all below may be computed only where it holds */
    const gx_expr *padding; /* the zero point of codes; NULL for 0 */
    gx_dtype rounding;      /* GX_NONE for none */

    /* A READ, which has the slot, the offset and the stored type. NULL where there is no one. */
    const gx_expr *read;
    const gx_dim *line_start;  /* its offset at a line's start, if the line lies side by side */
    const gx_expr *page_table; /* the READ that its offset is looked up by, if any */
    gx_strides strides;        /* of a matmul's plain operand that has no mask */
    int64_t line_stride;       /* of such keys or values, where it is constant; else 0 */
    gx_quantisation quantisation;

    const gx_expr *condition;
    const gx_operand *then;
    const gx_operand *otherwise;
};

/* Whether multiplying in `type` does all the rounding that the operand needs. */
static inline bool gx_operand_rounds_as(const gx_operand *operand, gx_dtype type) {
    return operand->rounding == GX_NONE || operand->rounding == type;
}

/* Whether memory holds it just as a product in `type` needs it. */
static inline bool gx_operand_is_stored_as(const gx_operand *operand, gx_dtype type) {
    return operand->kind == GX_OPERAND_PLAIN && operand->read->stored == type &&
           gx_operand_rounds_as(operand, type);
}

#endif
