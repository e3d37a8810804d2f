/* The oracle's walk beside a finished run. Each value that the run left in memory is compared and
 * then takes the oracle's place, so a kernel is judged on the inputs that it really got. */
#ifndef GX_CORE_CHECK_WALK_H
#define GX_CORE_CHECK_WALK_H

#include "backends/cpu_ref/cpu_ref.h"
#include "core/check/numbers.h"
#include "ir/onnx/onnx.h"

/* A value that a finding is about. */
typedef struct gx_witness {
    const gx_value *value;
    gx_tensor expected; /* by the oracle */
    gx_finiteness finiteness;
    double tolerance;
    gx_distance distance; /* of the run's value */
    gx_distance noise;    /* of the oracle's own, when its inputs move by rounding errors */
    bool is_excused;      /* by that noise */
} gx_witness;

/* What is known of a value. */
typedef struct gx_trace {
    const gx_tensor *stored; /* as the run left it, or NULL */
    const gx_tensor *known;  /* as later nodes read it, where a reproducer can start from it */
    bool is_size;            /* made from shapes and constants alone */

    /* These three describe the nodes since the last stored values. */
    bool is_random;
    double spacing;             /* of their coarsest type */
    const gx_witness *overflow; /* the first +infinity or NaN among them */

    gx_finiteness finiteness;
    const gx_witness *origin; /* of its NaN or infinity, unless the model was given that */
    gx_witness *suspicion;    /* set where it is beyond its tolerance */
    const gx_witness *cause;  /* of the suspicion, where the oracle overflowed */
} gx_trace;

/* Set the first six members, and the `stored` of each trace. */
typedef struct gx_check_walk {
    const gx_model *model;
    const gx_tensor *const *inputs;
    gx_arena *arena;      /* guarded */
    gx_options options;   /* of the run, with the defaults filled in */
    gx_trace *traces;     /* by value id */
    bool has_narrow_sums; /* of 8-bit floats, on one of the run's devices */

    size_t *positions; /* by node id: when it ran, from 1 */
    size_t nodes_run;
    GX_ARRAY(gx_witness *) suspects;
    const gx_witness *first_non_finite;
    size_t values_compared;
    size_t values_random;
    double worst_error;
} gx_check_walk;

/* Gives the first value whose error rounding does not explain, or NULL. */
gx_status gx_check_walk_run(gx_check_walk *walk, const gx_witness **out, gx_error *error);

/* A pass of the oracle over the model, with the run's threads and limits. */
gx_ref_run gx_check_oracle_run(const gx_check_walk *walk, const gx_tensor *const *inputs);

/* The nodes that make a value from what was stored before it. */
gx_reproducer gx_check_walk_reproducer(const gx_check_walk *walk, const gx_witness *witness);

#endif
