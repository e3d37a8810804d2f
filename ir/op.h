/* Operators: one row for each version whose meaning differs, with its shape rule and lowering. */
#ifndef GX_IR_OP_H
#define GX_IR_OP_H

#include "ir/algebra/dim.h"
#include "ir/graph.h"

/* The longest integer tensor whose elements are followed as sizes. */
#define GX_MAX_SIZE_ELEMENTS 64

/* What is known about a value before it is computed. */
typedef struct gx_fact {
    gx_dtype type;
    size_t rank;
    const gx_dim *shape[GX_MAX_RANK];
    const gx_tensor *data;         /* its contents, where they hold for the whole plan */
    const gx_dim *const *elements; /* a short integer or bool tensor's contents, as sizes */
    bool is_open; /* only running the node tells the type and shape; the rest is not set */
} gx_fact;

/* A shape rule's view of a node. The oracle's facts hold only constants. */
typedef struct gx_inference {
    gx_algebra *algebra;
    const gx_node *node;
    const gx_fact *const *inputs; /* for each of the node's; NULL for one left out; never open */
    gx_fact *outputs;             /* zeroed; room for all the operator has, and all the node has */
    gx_error *error;
} gx_inference;

typedef struct gx_lowering gx_lowering;

#define GX_INPUT(index) (UINT32_C(1) << (index))
#define GX_VARIADIC SIZE_MAX

/* The room that gx_inference and gx_lowering keep for outputs, however few the node names. */
#define GX_MIN_OUTPUT_ROOM 8

typedef enum gx_op_trait {
    GX_OP_RANDOM = 1,     /* differs from run to run, so it is never folded */
    GX_OP_SHAPE_ONLY = 2, /* reads only the type and shape of its inputs */
    GX_OP_CONTROL = 4,    /* it holds a graph, so whoever walks the outer graph runs it */
    GX_OP_ANY_OUTPUT = 8, /* a node may leave out even its first output */
    GX_OP_CUSTOM = 16,    /* only a plug-in knows it; see plugins.h */
    GX_OP_TABULAR =
        32,          /* it is in models that are over sooner than a launch, unless rows are many */
    GX_OP_HOST = 64, /* it prepares a device's input, so running it on the host is no fallback */
    GX_OP_COUNTS = 128 /* its result that gives a size counts some elements of its first input */
} gx_op_trait;

struct gx_op {
    const char *name;
    int64_t since;
    struct {
        size_t least; /* these first ones cannot be left out */
        size_t most;
    } inputs;

    /* The inputs whose contents the rule or the lowering reads. Each has `elements` if it is a
     * short integer or bool tensor, and `data` otherwise. */
    uint32_t read_as_sizes;

    /* Checks types, ranks and attributes, so that neither the lowering nor the oracle can index
     * out of bounds, and sets each output's type and shape, or `is_open`. */
    gx_status (*infer)(const gx_inference *inference);

    /* NULL for an operator that stays on the host. GX_UNSUPPORTED declines, with the reason. */
    gx_status (*lower)(gx_lowering *lowering);
    unsigned traits;
};

/* The operators of one file of ir/ops. */
typedef struct gx_op_family {
    const char *domain;
    const gx_op *ops;
    size_t count;
} gx_op_family;

/* NULL past the last. */
const gx_op_family *gx_op_family_at(size_t index);

/* Finds the row for a node's domain, name and opset, and checks its number of inputs. An operator
 * or version that is not known is GX_UNSUPPORTED. The caller blames the node. */
gx_status gx_op_find(const gx_node *node, const gx_op **out, gx_error *error);

/* Runs the node's shape rule and checks that no size is negative or overflows. It then gives
 * `elements` to outputs that are arithmetic on sizes (Shape, Gather, Concat, Mul and the like);
 * a node whose outputs all have them need not run. Errors name the node. */
gx_status gx_op_infer(const gx_inference *inference);

/* The fact of a host tensor whose contents are fixed. It borrows `tensor`. */
gx_fact gx_fact_of_tensor(gx_algebra *algebra, const gx_tensor *tensor);

/* Whether a tensor of this type and shape is followed by its `elements`. */
bool gx_fact_can_have_elements(const gx_fact *fact);

const gx_dim *gx_fact_count(gx_algebra *algebra, const gx_fact *fact);

#endif
