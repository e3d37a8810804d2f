/* What shape rules share. A function that refuses gives GX_INVALID_MODEL and says why; the caller
 * of the rule adds the node's name. */
#ifndef GX_IR_OPS_RULES_H
#define GX_IR_OPS_RULES_H

#include "base/checked.h"
#include "ir/op.h"

typedef struct gx_shape {
    size_t rank;
    const gx_dim *dims[GX_MAX_RANK];
} gx_shape;

/* Lists that come from an input or an attribute. One that is absent is empty. */
typedef struct gx_sizes {
    bool is_given;
    size_t count;
    const gx_dim *const *items;
} gx_sizes;

typedef struct gx_ints {
    bool is_given;
    size_t count;
    const int64_t *items;
} gx_ints;

/* Distinct axes of a tensor, counted from the front, in the order given. */
typedef struct gx_axes {
    bool is_given;
    size_t count;
    size_t items[GX_MAX_RANK];
    bool has[GX_MAX_RANK];
} gx_axes;

/* Classes of element type, to be or-ed together. */
enum {
    GX_TYPES_FLOAT = 1,
    GX_TYPES_SIGNED = 2,
    GX_TYPES_UNSIGNED = 4,
    GX_TYPES_BOOL = 8,
    GX_TYPES_STRING = 16,
    GX_TYPES_COMPLEX = 32,
    GX_TYPES_SEQUENCE = 64,
    GX_TYPES_MAP = 128,
    GX_TYPES_INTEGER = GX_TYPES_SIGNED | GX_TYPES_UNSIGNED,
    GX_TYPES_NUMBER = GX_TYPES_FLOAT | GX_TYPES_INTEGER,
    GX_TYPES_NUMERIC = GX_TYPES_NUMBER | GX_TYPES_BOOL,
    GX_TYPES_TENSOR = GX_TYPES_NUMERIC | GX_TYPES_STRING | GX_TYPES_COMPLEX
};

/* For the `input` of a list that can only be an attribute. */
#define GX_NO_INPUT SIZE_MAX

/* A macro, so that static analysis sees that it never succeeds. */
#define gx_rule_refuse(inference, ...)                                                             \
    (gx_fail((inference)->error, GX_INVALID_MODEL, __VA_ARGS__), GX_INVALID_MODEL)

/* A shape's current values, for a message. */
gx_shape_text gx_rule_shape_text(const gx_inference *inference, size_t rank,
                                 const gx_dim *const *dims);

/* ---- Inputs. Every check passes for an input that is left out. ---- */

/* NULL for one that is left out, or past the node's last. */
const gx_fact *gx_rule_input(const gx_inference *inference, size_t input);

/* For variadic operators: no input is left out. */
gx_status gx_rule_all_given(const gx_inference *inference);

gx_status gx_rule_type(const gx_inference *inference, size_t input, unsigned classes);
gx_status gx_rule_type_is(const gx_inference *inference, size_t input, gx_dtype type);
gx_status gx_rule_rank(const gx_inference *inference, size_t input, size_t least, size_t most);

/* Inputs `first` to `last` are of one type, and it is among `classes`. `last` may be SIZE_MAX. */
gx_status gx_rule_one_type(const gx_inference *inference, size_t first, size_t last,
                           unsigned classes);

/* It holds exactly one element, whatever its rank. */
gx_status gx_rule_single(const gx_inference *inference, size_t input);

/* It has exactly this shape. */
gx_status gx_rule_shape_is(const gx_inference *inference, size_t input, size_t rank,
                           const gx_dim *const *dims);

/* It broadcasts to this shape without enlarging it. */
gx_status gx_rule_broadcasts_to(const gx_inference *inference, size_t input, size_t rank,
                                const gx_dim *const *dims);

/* Refuses with "<what> is 3, but must be 4". */
gx_status gx_rule_size_is(const gx_inference *inference, const char *what, const gx_dim *size,
                          const gx_dim *expected);

/* ---- Attributes, and inputs that are `read_as_sizes` ---- */

/* `axis` is from -rank to rank - 1. */
gx_status gx_rule_axis(const gx_inference *inference, int64_t axis, size_t rank, size_t *out);

/* The list in `input` if the node has that, else in `attribute`, which may be NULL. gx_rule_ints()
 * and gx_rule_axes() pin the values. */
gx_status gx_rule_sizes(const gx_inference *inference, size_t input, const char *attribute,
                        gx_sizes *out);
gx_status gx_rule_ints(const gx_inference *inference, size_t input, const char *attribute,
                       gx_ints *out);
gx_status gx_rule_axes(const gx_inference *inference, size_t input, const char *attribute,
                       size_t rank, gx_axes *out);

/* As gx_rule_axes(), but an axis may be named twice. */
gx_status gx_rule_axis_set(const gx_inference *inference, size_t input, const char *attribute,
                           size_t rank, gx_axes *out);

/* The one integer in an input that the node has. */
gx_status gx_rule_size(const gx_inference *inference, size_t input, const gx_dim **out);

/* Element `index` of a numeric fact that has `data` or `elements`; a size is pinned. */
double gx_fact_real(gx_algebra *algebra, const gx_fact *fact, int64_t index);

/* An element type of a tensor that an attribute names, or `otherwise` in its absence. */
gx_status gx_rule_type_attribute(const gx_inference *inference, const char *name,
                                 gx_dtype otherwise, gx_dtype *out);

/* The position in `choices`, which ends in NULL, of a string attribute; 0 in its absence. */
gx_status gx_rule_choice(const gx_inference *inference, const char *name,
                         const char *const *choices, size_t *out);

/* ---- Shapes and outputs ---- */

gx_shape gx_shape_of(const gx_fact *fact);

/* Appends sizes; refuses more than GX_MAX_RANK. */
gx_status gx_rule_append(const gx_inference *inference, gx_shape *shape, size_t count,
                         const gx_dim *const *dims);

/* Broadcasts `shape` with another, as NumPy does. Start from rank 0. */
gx_status gx_rule_broadcast(const gx_inference *inference, gx_shape *shape, size_t rank,
                            const gx_dim *const *dims);

/* `rank` is at most GX_MAX_RANK. Both return GX_OK, so that a rule can end with them. */
gx_status gx_rule_output(const gx_inference *inference, size_t output, gx_dtype type, size_t rank,
                         const gx_dim *const *dims);
gx_status gx_rule_output_like(const gx_inference *inference, size_t output, const gx_fact *fact);

/* Whole rules. The output is like the first input, which is any tensor, a float, or a number. */
gx_status gx_infer_same(const gx_inference *inference);
gx_status gx_infer_same_float(const gx_inference *inference);
gx_status gx_infer_same_number(const gx_inference *inference);

/* Leaves every output open; the loop then checks its own inputs. */
gx_status gx_infer_open(const gx_inference *inference);

#endif
