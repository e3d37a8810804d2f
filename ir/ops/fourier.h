/* The fast Fourier transform, as matmuls by small matrices. */
#ifndef GX_IR_OPS_FOURIER_H
#define GX_IR_OPS_FOURIER_H

#include "ir/ops/lower.h"

#define GX_LONGEST_TRANSFORM (INT64_C(1) << 30)

typedef struct gx_fourier {
    int64_t length;
    int64_t kept;  /* the first frequencies, which alone are wanted */
    int64_t parts; /* of each of those: 2, or 1 for only the real one */
    bool is_inverse;
} gx_fourier;

/* From [signals, length, 1 or 2 parts] to [signals, kept, parts], with no scaling. */
gx_prim *gx_lower_fourier(gx_lowering *lowering, gx_prim *signals, gx_fourier form);

/* The cosine of `angle`, which counts one turn in 4 * `length` steps and is within one. It is the
 * sine of at most a quarter turn, so that its symmetries are exact. */
const gx_expr *gx_cosine_of_steps(gx_algebra *algebra, gx_dtype type, const gx_dim *angle,
                                  const gx_dim *length);

/* That angle for what part `from` of a number gives to part `to`, when the number is turned by
 * `turn` / `length` of a turn: clockwise, unless it `is_inverse`. */
const gx_dim *gx_angle_between_parts(gx_algebra *algebra, const gx_dim *turn, const gx_dim *length,
                                     bool is_inverse, const gx_dim *from, const gx_dim *to);

#endif
