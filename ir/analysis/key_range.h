/* Finds the keys that a causal, sliding, banded or padding mask leaves for each query, so that
 * attention can skip the others. */
#ifndef GX_IR_ANALYSIS_KEY_RANGE_H
#define GX_IR_ANALYSIS_KEY_RANGE_H

#include "ir/kernel.h"

/* The keys from `start` to before `end`: int64s from 0 to the number of keys, which may cross. */
typedef struct gx_key_span {
    const gx_expr *start;
    const gx_expr *end;
    bool is_exact; /* else it may hold more keys than were asked for */
} gx_key_span;

/* The keys for which `condition` holds. Positions in it are taken not to wrap. */
gx_key_span gx_keys_where(gx_algebra *algebra, const gx_expr *condition, gx_axis key);

/* The keys to which `score` neither gives nor adds a constant as low as `hiding`. */
gx_key_span gx_keys_above(gx_algebra *algebra, const gx_expr *score, gx_axis key, double hiding);

/* Only its bounds are set. */
gx_key_range gx_key_range_all(gx_algebra *algebra, gx_axis key);

#endif
