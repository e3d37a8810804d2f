/* The lanes of a tile: a float for f32, a double for f64, an int32 for every type that fits one,
 * and else an int64. */
#ifndef GX_BACKENDS_CPU_LANES_H
#define GX_BACKENDS_CPU_LANES_H

#include "backends/cpu/numbers.h"
#include "backends/cpu/simd/moves.h"
#include "backends/cpu/simd/wide.h"

/* The most lanes that a node holds, with each row rounded up to a vector. */
#define GX_CPU_TILE 2048

static inline bool gx_cpu_is_wide(gx_dtype type) {
    return type == GX_I64 || type == GX_F64 || type == GX_U64 || type == GX_U32;
}

static inline size_t gx_cpu_lane_bytes(gx_dtype type) {
    return gx_cpu_is_wide(type) ? sizeof(int64_t) : sizeof(int32_t);
}

static inline int64_t gx_cpu_whole_vectors(int64_t lanes) {
    return (lanes + GX_CPU_VECTOR - 1) & -(int64_t)GX_CPU_VECTOR;
}

/* Field by field, since a wider load of what was just stored would wait for those stores. */
static inline void gx_cpu_copy_grid(gx_cpu_grid *to, const gx_cpu_grid *from) {
    to->data = from->data;
    to->step = from->step;
    to->pitch = from->pitch;
}

static inline gx_cpu_number gx_cpu_lane(gx_dtype type, const void *lanes, int64_t position) {
    if (gx_cpu_is_wide(type))
        return ((const gx_cpu_number *)lanes)[position];
    if (type == GX_F32)
        return (gx_cpu_number){.real = ((const float *)lanes)[position]};
    return (gx_cpu_number){.integer = ((const int32_t *)lanes)[position]};
}

static inline void gx_cpu_set_lane(gx_dtype type, void *lanes, int64_t position,
                                   gx_cpu_number value) {
    if (gx_cpu_is_wide(type))
        ((gx_cpu_number *)lanes)[position] = value;
    else if (type == GX_F32)
        ((float *)lanes)[position] = (float)value.real;
    else
        ((int32_t *)lanes)[position] = (int32_t)value.integer;
}

/* ---- operations.c ---- */

/* An operation, and the fastest way to do it. */
typedef struct gx_cpu_operation {
    gx_expr_op op;
    gx_dtype from; /* of the last operand */
    gx_dtype to;
    gx_dtype stored;  /* for NARROW */
    gx_cpu_loop loop; /* if NULL, it goes lane by lane */
    gx_cpu_loop wrap; /* if not NULL, follows it, to keep the bits of a narrower type */
    bool keeps_lanes; /* as they are, as a cast to a wider integer does */
} gx_cpu_operation;

/* Fills in the loops. */
gx_cpu_operation gx_cpu_prepare(const gx_cpu_loops *loops, gx_cpu_operation operation);

/* The output has room for whole vectors, and may be one of the inputs. It has a step of 1, or is a
 * *column*: one lane for each row, all of them neighbours. Then each input is one too, or a scalar.
 */
void gx_cpu_operate(const gx_cpu_operation *operation, const gx_cpu_work *work);

/* ---- transfer.c ---- */

/* Whether a buffer's elements are lanes already. */
static inline bool gx_cpu_holds_lanes(gx_dtype stored) {
    return stored == GX_F32 || stored == GX_I32 || stored == GX_I64 || stored == GX_F64 ||
           stored == GX_U64;
}

/* They touch no element but those named. */
void gx_cpu_load(const gx_cpu_loops *loops, const gx_cpu_place *from, gx_cpu_grid to,
                 gx_cpu_shape shape);
void gx_cpu_put(const gx_cpu_loops *loops, const gx_cpu_place *to, gx_cpu_grid from,
                gx_cpu_shape shape);

/* For at most a tile, in a buffer of `count` elements. A lane that lies outside gets any value. */
void gx_cpu_load_within(const gx_cpu_loops *loops, const gx_cpu_place *from, int64_t count,
                        gx_cpu_grid to, gx_cpu_shape shape);

/* Folds each lane into its element, in order. */
void gx_cpu_fold_into(const gx_cpu_loops *loops, gx_expr_op fold, const gx_cpu_place *to,
                      gx_cpu_grid from, gx_cpu_shape shape);

#endif
