/* Finds the bound on keys in a causal or padding mask, so that attention can stop there. */
#ifndef GX_BACKENDS_CODEGEN_KEY_LIMIT_H
#define GX_BACKENDS_CODEGEN_KEY_LIMIT_H

#include "ir/kernel.h"

typedef struct gx_key_limit {
    const gx_expr *end; /* an int64 of batch and row: no key from here on is seen */
    bool is_found;      /* else `end` is the number of keys */
} gx_key_limit;

/* Looks only if `is_wanted`. */
gx_key_limit gx_key_limit_find(gx_algebra *algebra, const gx_attention *attention, bool is_wanted);

#endif
