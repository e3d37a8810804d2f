/* What lowerings share. Every primitive made here is recorded in `lowering->made`.
 *
 * A primitive must be made after all that it loads, so build the inner ones first. */
#ifndef GX_IR_OPS_LOWER_H
#define GX_IR_OPS_LOWER_H

#include "ir/ops/rules.h"
#include "ir/prim.h"

/* Returns GX_UNSUPPORTED with the reason. */
gx_status gx_lower_decline(const gx_lowering *lowering, const char *format, ...) GX_PRINTF(2, 3);

/* Lets a lowering read its node with the functions of its shape rule. It has no outputs. */
gx_inference gx_lower_inference(const gx_lowering *lowering);

/* NULL for an input that is left out, or past the node's last. */
gx_prim *gx_lower_source(const gx_lowering *lowering, size_t input);

/* ---- Making primitives; the caller sets `body` ---- */

gx_prim *gx_lower_prim(gx_lowering *lowering, gx_prim_kind kind, gx_dtype type, size_t rank,
                       const gx_dim *const *shape);
gx_prim *gx_lower_map(gx_lowering *lowering, gx_dtype type, size_t rank,
                      const gx_dim *const *shape);

/* A map with the type and shape of an output, which becomes its result. */
gx_prim *gx_lower_result(gx_lowering *lowering, size_t output);

/* ---- Views; these come with their body ---- */

/* Both return `source` itself where nothing changes. Axis k of a transpose is `order[k]`. */
gx_prim *gx_lower_reshape(gx_lowering *lowering, gx_prim *source, size_t rank,
                          const gx_dim *const *shape);
gx_prim *gx_lower_transpose(gx_lowering *lowering, gx_prim *source, const size_t *order);

/* Moves one axis and keeps the order of the others. */
gx_prim *gx_lower_move_axis(gx_lowering *lowering, gx_prim *source, size_t from, size_t to);

/* `length` elements along `axis`, from `start`. */
gx_prim *gx_lower_slice(gx_lowering *lowering, gx_prim *source, size_t axis, const gx_dim *start,
                        const gx_dim *length);

/* Joins at least one part along `axis`. */
gx_prim *gx_lower_concat(gx_lowering *lowering, gx_prim *const *parts, size_t count, size_t axis);

/* Lets the planner append in place, should the base be a state. The base may be shorter than the
 * map, and nothing may depend on the map's elements past the patch. */
void gx_lower_mark_append(gx_lowering *lowering, gx_prim *map, gx_prim_append append);

/* Makes `source`, reshaped to an output's shape, its result. Returns GX_OK. */
gx_status gx_lower_finish(gx_lowering *lowering, size_t output, gx_prim *source);

/* A whole lowering: the first output has the elements of the first input. */
gx_status gx_lower_alias(gx_lowering *lowering);

/* ---- Loading ---- */

/* `source` at the last of `rank` coordinates, and at 0 along its axes of size 1. */
const gx_expr *gx_lower_load_broadcast(gx_lowering *lowering, gx_prim *source, size_t rank,
                                       const gx_dim *const *coordinates);

/* An input, broadcast, at the element that `map` defines. */
const gx_expr *gx_lower_operand(gx_lowering *lowering, size_t input, const gx_prim *map);

/* `source` at `coordinates`, but at `index` along `axis`. */
const gx_expr *gx_lower_load_along(gx_lowering *lowering, gx_prim *source,
                                   const gx_dim *const *coordinates, size_t axis,
                                   const gx_dim *index);

/* `source` at a row-major position, and at its first element. */
const gx_expr *gx_lower_load_flat(gx_lowering *lowering, gx_prim *source, const gx_dim *position);
const gx_expr *gx_lower_scalar(gx_lowering *lowering, gx_prim *source);

/* ---- Indices that come from data ---- */

typedef struct gx_data_index {
    const gx_dim *index;     /* from 0 to the extent - 1, but only where `is_valid` */
    const gx_expr *is_valid; /* bool */
    const gx_expr *value;    /* as the data has it, in int64 */
    const gx_fault_site *site;
} gx_data_index;

/* With `wraps`, a negative integer `value` counts from the end. */
gx_data_index gx_lower_data_index(gx_lowering *lowering, const gx_expr *value, const gx_dim *extent,
                                  bool wraps);

/* `use` where the index is valid. Elsewhere `use` is not computed, and the run faults with
 * "index N is out of range for an axis of size M". */
const gx_expr *gx_lower_checked(gx_lowering *lowering, const gx_data_index *index,
                                const gx_expr *use);

/* Another place where the node's data can be bad. The texts are borrowed; `limit` may be NULL. */
const gx_fault_site *gx_lower_site(gx_lowering *lowering, const char *subject,
                                   const char *complaint, const gx_dim *limit);

/* ---- Short names for arithmetic on expressions ---- */

/* The float type in which to work on values of `type` without losing digits. */
gx_dtype gx_real_type(gx_dtype type);

/* A constant of the type of `like`. */
const gx_expr *gx_like(gx_algebra *algebra, const gx_expr *like, double value);

/* The first element of a numeric host tensor, as a constant. */
const gx_expr *gx_first_element(gx_algebra *algebra, const gx_tensor *tensor);

const gx_expr *gx_add(gx_algebra *algebra, const gx_expr *left, const gx_expr *right);
const gx_expr *gx_sub(gx_algebra *algebra, const gx_expr *left, const gx_expr *right);
const gx_expr *gx_mul(gx_algebra *algebra, const gx_expr *left, const gx_expr *right);
const gx_expr *gx_div(gx_algebra *algebra, const gx_expr *left, const gx_expr *right);
const gx_expr *gx_minimum(gx_algebra *algebra, const gx_expr *left, const gx_expr *right);
const gx_expr *gx_maximum(gx_algebra *algebra, const gx_expr *left, const gx_expr *right);
const gx_expr *gx_equal(gx_algebra *algebra, const gx_expr *left, const gx_expr *right);
const gx_expr *gx_less(gx_algebra *algebra, const gx_expr *left, const gx_expr *right);
const gx_expr *gx_less_equal(gx_algebra *algebra, const gx_expr *left, const gx_expr *right);
const gx_expr *gx_and(gx_algebra *algebra, const gx_expr *left, const gx_expr *right);
const gx_expr *gx_or(gx_algebra *algebra, const gx_expr *left, const gx_expr *right);
const gx_expr *gx_not(gx_algebra *algebra, const gx_expr *operand);
const gx_expr *gx_neg(gx_algebra *algebra, const gx_expr *operand);
const gx_expr *gx_abs(gx_algebra *algebra, const gx_expr *operand);
const gx_expr *gx_exp(gx_algebra *algebra, const gx_expr *operand);
const gx_expr *gx_log(gx_algebra *algebra, const gx_expr *operand);
const gx_expr *gx_sqrt(gx_algebra *algebra, const gx_expr *operand);
const gx_expr *gx_tanh(gx_algebra *algebra, const gx_expr *operand);

/* `operand` * `scale` + `offset`, leaving out a scale of 1 and an offset of 0. */
const gx_expr *gx_affine(gx_algebra *algebra, const gx_expr *operand, double scale, double offset);
const gx_expr *gx_clamp(gx_algebra *algebra, const gx_expr *operand, double low, double high);

/* Activations that several operators use; they stay accurate for operands of any size. */
const gx_expr *gx_relu(gx_algebra *algebra, const gx_expr *operand);
const gx_expr *gx_sigmoid(gx_algebra *algebra, const gx_expr *operand);
const gx_expr *gx_softplus(gx_algebra *algebra, const gx_expr *operand);
const gx_expr *gx_gelu(gx_algebra *algebra, const gx_expr *operand);
const gx_expr *gx_gelu_tanh(gx_algebra *algebra, const gx_expr *operand);

#endif
