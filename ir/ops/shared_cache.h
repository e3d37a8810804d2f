/* A cache of fixed capacity that is both an input and an output of attention. */
#ifndef GX_IR_OPS_SHARED_CACHE_H
#define GX_IR_OPS_SHARED_CACHE_H

#include "ir/ops/heads.h"

/* Checks the cache against new keys or values, and adds the `used` tokens in it to theirs. `beams`
 * is the input, if given, of int32 [batch, beams, capacity]: which beam holds each past token. */
gx_status gx_rule_shared_cache(const gx_inference *inference, size_t cache, size_t beams,
                               const gx_dim *used, gx_shape *heads);

/* The cache with `heads` written after its first `used` tokens. */
gx_prim *gx_lower_write_cache(gx_lowering *lowering, gx_prim *cache, const gx_dim *used,
                              gx_prim *heads);

/* The first `used` tokens of each beam's history, and then its own `added`. `beams` may be NULL. */
gx_prim *gx_lower_read_cache(gx_lowering *lowering, gx_prim *cache, gx_prim *beams,
                             const gx_dim *used, const gx_dim *added);

#endif
