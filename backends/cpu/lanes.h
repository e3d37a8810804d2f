/* Operations on the lanes of a run. Lanes are float for f32, double for f64, and else int64. */
#ifndef GX_BACKENDS_CPU_LANES_H
#define GX_BACKENDS_CPU_LANES_H

#include "backends/cpu/simd.h"

/* One value of any computing type. */
typedef union gx_cpu_number {
    double real;
    int64_t integer;
} gx_cpu_number;

static inline size_t gx_cpu_lane_bytes(gx_dtype type) {
    return type == GX_F32 ? sizeof(float) : sizeof(int64_t);
}

gx_cpu_number gx_cpu_lane(gx_dtype type, const void *lanes, int64_t lane);
void gx_cpu_set_lane(gx_dtype type, void *lanes, int64_t lane, gx_cpu_number value);

/* A unary or binary `op` on operands of `type`; a unary one passes over `right`. */
gx_cpu_number gx_cpu_combine(gx_expr_op op, gx_dtype type, gx_cpu_number left, gx_cpu_number right);
void gx_cpu_operate(const gx_cpu_simd *simd, gx_expr_op op, gx_dtype type, void *out,
                    const void *left, const void *right, int64_t count);

gx_cpu_number gx_cpu_identity(gx_expr_op fold, gx_dtype type);
gx_cpu_number gx_cpu_cast(gx_dtype to, gx_dtype from, gx_cpu_number value);

/* A CAST, BITCAST or NARROW. */
void gx_cpu_convert(const gx_cpu_simd *simd, const gx_expr *expr, void *out, const void *lanes,
                    int64_t count);

/* Elements of a buffer, `stride` apart from `first`. */
typedef struct gx_cpu_place {
    void *data;
    gx_dtype stored;
    int64_t first;
    int64_t stride;
} gx_cpu_place;

/* Returns `room`, or the buffer itself where that holds lanes already. */
const void *gx_cpu_load(const gx_cpu_simd *simd, gx_cpu_place from, void *room, int64_t count);
void gx_cpu_put(const gx_cpu_simd *simd, gx_cpu_place to, const void *lanes, int64_t count);

#endif
