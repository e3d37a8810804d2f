/* Scalar expressions: what a primitive computes for one element. They are hash-consed, and
 * constants are folded only where every bit of the result is kept.
 *
 * An expression has a *computing type*: bool, an integer of 8 to 64 bits (which wraps), f32 or
 * f64. Narrower types exist only in memory: loads widen them and stores round. */
#ifndef GX_IR_ALGEBRA_EXPR_H
#define GX_IR_ALGEBRA_EXPR_H

#include "base/tensor.h"
#include "ir/algebra/dim.h"

typedef struct gx_node gx_node;
/* Lowerings may split an axis, as for groups or heads. */
#define GX_MAX_PRIM_RANK (GX_MAX_RANK + 4)

typedef struct gx_prim gx_prim;

typedef enum gx_expr_op {
    GX_EXPR_CONSTANT,     /* `real` or `integer` */
    GX_EXPR_INDEX,        /* `dim`, as an integer or a float */
    GX_EXPR_NOT_NEGATIVE, /* whether `dim` is at least 0 */
    GX_EXPR_LOAD,         /* `prim` at `coordinates`; only before fusion */
    GX_EXPR_READ,         /* element `dim` of the kernel's buffer `slot`; only after fusion */
    GX_EXPR_ARGUMENT,     /* value number `slot` from a template, such as a matmul's sum */
    GX_EXPR_FAULT,        /* latches `site` and the int64 operand in the fault word; gives 0 */
    GX_EXPR_REDUCE,       /* the operand folded by `fold` along `axis` */
    GX_EXPR_SELECT,       /* condition, then, else; both may be computed */
    GX_EXPR_BRANCH,       /* the same, but only the chosen one may be computed */

    GX_EXPR_CAST,    /* as in C; floats saturate to int64, NaN to 0, then wrap; bool is "not 0" */
    GX_EXPR_BITCAST, /* between computing types of one width */
    GX_EXPR_NARROW,  /* to the nearest value of `stored`, as gx_element_set_real() would store */

    GX_EXPR_NEG,
    GX_EXPR_ABS,
    GX_EXPR_NOT, /* logical for bool, else bitwise; so are AND, OR and XOR */
    GX_EXPR_IS_NAN,
    GX_EXPR_FLOOR,
    GX_EXPR_CEIL,
    GX_EXPR_ROUND, /* halves to even */
    GX_EXPR_SQRT,
    GX_EXPR_EXP,
    GX_EXPR_EXPM1,
    GX_EXPR_LOG,
    GX_EXPR_LOG1P,
    GX_EXPR_ERF,
    GX_EXPR_SIN,
    GX_EXPR_COS,
    GX_EXPR_TAN,
    GX_EXPR_ASIN,
    GX_EXPR_ACOS,
    GX_EXPR_ATAN,
    GX_EXPR_SINH,
    GX_EXPR_COSH,
    GX_EXPR_TANH,
    GX_EXPR_ASINH,
    GX_EXPR_ACOSH,
    GX_EXPR_ATANH,

    GX_EXPR_ADD,
    GX_EXPR_SUB,
    GX_EXPR_MUL,
    GX_EXPR_DIV, /* integers: toward zero; 0 for a divisor of 0 */
    GX_EXPR_REM, /* has the dividend's sign; integers: 0 for a divisor of 0 */
    GX_EXPR_POW, /* as C's pow; exact for integers */
    GX_EXPR_MIN, /* NaN if either is; so is MAX */
    GX_EXPR_MAX,
    GX_EXPR_AND,
    GX_EXPR_OR,
    GX_EXPR_XOR,
    GX_EXPR_SHIFT_LEFT, /* a count of the width or more shifts every bit out */
    GX_EXPR_SHIFT_RIGHT,
    GX_EXPR_EQUAL,
    GX_EXPR_LESS,
    GX_EXPR_LESS_EQUAL,

    /* Of floats: a * b + c, rounded once. Only for a policy that has `window_tile`. */
    GX_EXPR_MULTIPLY_ADD,

    /* These are only for a policy that has `has_code_products`. */
    GX_EXPR_SATURATE, /* a float32 clamped to 0 and 1; 0 for NaN */

    /* Its left operand, which is the same throughout a kernel but is likely to differ from layer to
     * layer, as a scale does. The right is a number that keeps apart those that happen to agree. */
    GX_EXPR_UNIFORM
} gx_expr_op;

/* A place where data can be bad. Its error reads "node ...: <subject> <value> <complaint>", and
 * then `limit` if there is one: "index 12 is out of range for an axis of size 10". */
typedef struct gx_fault_site {
    const gx_node *node;
    const char *subject;
    const char *complaint;
    const gx_dim *limit;
} gx_fault_site;

struct gx_expr {
    gx_expr_op op;
    gx_dtype type;
    size_t id; /* in order of creation */
    size_t operand_count;
    const gx_expr *operands[3];
    const gx_dim *dim;
    gx_dtype stored; /* the type in memory, for READ and NARROW */
    union {
        double real;
        int64_t integer; /* bool too; a uint64 keeps its bits */
        size_t slot;
        const gx_fault_site *site;
        struct {
            gx_prim *prim;
            size_t rank;
            const gx_dim *const *coordinates;
        };
        struct {
            gx_expr_op fold; /* ADD, MUL, MIN, MAX, AND or OR */
            gx_axis axis;
        };
    };
};

/* f32 for narrower floats; int8 or uint8 for narrower integers; else `type` itself. */
gx_dtype gx_computing_type(gx_dtype type);

/* ---- Building. A `type` may be any numeric one: the result has its computing type. ---- */

const gx_expr *gx_expr_real(gx_algebra *algebra, gx_dtype type, double value);
const gx_expr *gx_expr_integer(gx_algebra *algebra, gx_dtype type, int64_t value);
const gx_expr *gx_expr_index(gx_algebra *algebra, gx_dtype type, const gx_dim *dim);
const gx_expr *gx_expr_argument(gx_algebra *algebra, gx_dtype type, size_t slot);
const gx_expr *gx_expr_read(gx_algebra *algebra, gx_dtype stored, size_t slot,
                            const gx_dim *offset);
const gx_expr *gx_expr_fault(gx_algebra *algebra, gx_dtype type, const gx_fault_site *site,
                             const gx_expr *value);

/* For gx_expr_load(): to the algebra, a primitive is only a name. */
const gx_expr *gx_expr_load_as(gx_algebra *algebra, gx_dtype type, gx_prim *prim, size_t rank,
                               const gx_dim *const *coordinates);

size_t gx_algebra_next_prim_id(gx_algebra *algebra);

/* Conditions on indices: `left` < `right`, and 0 <= `index` < `extent`. */
const gx_expr *gx_expr_index_less(gx_algebra *algebra, const gx_dim *left, const gx_dim *right);
const gx_expr *gx_expr_index_within(gx_algebra *algebra, const gx_dim *index, const gx_dim *extent);

/* Operands that are combined must have one type. */
const gx_expr *gx_expr_unary(gx_algebra *algebra, gx_expr_op op, const gx_expr *operand);
const gx_expr *gx_expr_binary(gx_algebra *algebra, gx_expr_op op, const gx_expr *left,
                              const gx_expr *right);
const gx_expr *gx_expr_multiply_add(gx_algebra *algebra, const gx_expr *left, const gx_expr *right,
                                    const gx_expr *addend);
const gx_expr *gx_expr_select(gx_algebra *algebra, const gx_expr *condition, const gx_expr *then,
                              const gx_expr *otherwise);
const gx_expr *gx_expr_branch(gx_algebra *algebra, const gx_expr *condition, const gx_expr *then,
                              const gx_expr *otherwise);

/* A cast does not round to a narrow `type`; gx_expr_narrow() casts and then does. */
const gx_expr *gx_expr_cast(gx_algebra *algebra, gx_dtype type, const gx_expr *operand);
const gx_expr *gx_expr_narrow(gx_algebra *algebra, gx_dtype type, const gx_expr *operand);
const gx_expr *gx_expr_bitcast(gx_algebra *algebra, gx_dtype type, const gx_expr *operand);

/* Give each fold an axis of its own. An empty one gives gx_expr_identity(). */
const gx_expr *gx_expr_reduce(gx_algebra *algebra, gx_expr_op fold, gx_axis axis,
                              const gx_expr *operand);
const gx_expr *gx_expr_identity(gx_algebra *algebra, gx_expr_op fold, gx_dtype type);

/* ---- Rewriting and inspecting; each visits a shared part once and looks inside indices ---- */

typedef struct gx_rewrite {
    /* Loop variables to replace, all at once. A constant in `from` is passed over. */
    size_t count;
    const gx_dim *const *from;
    const gx_dim *const *to;

    /* Optional. Gets each expression, its parts already rewritten, and returns what replaces it. */
    const gx_expr *(*replace)(void *context, const gx_expr *expr);
    void *context;
} gx_rewrite;

const gx_expr *gx_expr_rewrite(gx_algebra *algebra, const gx_expr *expr, const gx_rewrite *rewrite);
const gx_dim *gx_dim_rewrite(gx_algebra *algebra, const gx_dim *dim, const gx_rewrite *rewrite);

/* A rewrite of one variable. */
const gx_expr *gx_expr_at(gx_algebra *algebra, const gx_expr *expr, const gx_dim *from,
                          const gx_dim *to);
const gx_dim *gx_dim_at(gx_algebra *algebra, const gx_dim *dim, const gx_dim *from,
                        const gx_dim *to);

/* Takes a variable's term out of `*dim`, and gives its factor; NULL unless that is a size. */
const gx_dim *gx_dim_take_stride(gx_algebra *algebra, const gx_dim **dim, const gx_dim *index);

/* Calls `visit` on each part, and then on the whole. Visits may nest. */
void gx_expr_visit(gx_algebra *algebra, const gx_expr *expr,
                   void (*visit)(void *context, const gx_expr *expr), void *context);

/* The same for the expressions inside an index. */
void gx_dim_visit(gx_algebra *algebra, const gx_dim *dim,
                  void (*visit)(void *context, const gx_expr *expr), void *context);

/* Whether the variable `index` occurs free in `expr`. */
bool gx_expr_uses(gx_algebra *algebra, const gx_expr *expr, const gx_dim *index);

/* Whether `expr` only compares indices that come from no data. */
bool gx_expr_is_index_condition(const gx_expr *expr);

#endif
