/* The operators that a decoder puts in the place of a model's caches. No file can name them.
 *
 * A *store* is [heads, slots, channels], in pages of `page` slots. A *table* is int32
 * [batch, pages]: for each page of a sequence, its page in the store, or 0 for none. Sequences end
 * together, in column `total` - 1, so a token's position is its column less its sequence's gap. */
#ifndef GX_IR_OPS_CACHE_H
#define GX_IR_OPS_CACHE_H

#include "ir/prim.h"

#define GX_CACHE_DOMAIN "graphexec.decoder"

/* CacheSlots gives the slot of each new token as int32 [batch, new], and -1 beyond the table. */
enum {
    GX_SLOTS_TABLE,
    GX_SLOTS_GAPS,
    GX_SLOTS_PAST,
    GX_SLOTS_TOTAL,
    GX_SLOTS_INPUTS
};

/* CacheWrite gives the store, lengthened by zeros to SIZE slots, with each row in its slot. */
enum {
    GX_WRITE_STORE,
    GX_WRITE_ROWS,  /* [batch, heads, new, channels] */
    GX_WRITE_SLOTS, /* int32 [batch, new] */
    GX_WRITE_SIZE,
    GX_WRITE_INPUTS
};

/* CacheRead gives [batch, heads, columns, `channels`], with zeros where there is no token. Under a
 * `window`, the columns are only those that a new token sees. */
enum {
    GX_READ_STORE,
    GX_READ_TABLE,
    GX_READ_GAPS, /* int32 [batch, 1] */
    GX_READ_PAST,
    GX_READ_TOTAL,
    GX_READ_SCALES,    /* the store holds codes of `bits` bits, and this their scales */
    GX_READ_HOT_STORE, /* is preferred for the last `hot` tokens of the first new one, and later */
    GX_READ_HOT_TABLE,
    GX_READ_BASIS,      /* [heads, rows, channels], of which a row is added */
    GX_READ_BASIS_ROWS, /* a store of that row's number */
    GX_READ_INPUTS
};

/* CacheQuantize gives the codes of `bits` bits, and the float16 scale, of each row of its input.
 * Codes of 4 bits share a uint8, the first in the low half. */

/* CacheRotate turns heads that fill the last columns by their positions, if need be `interleaved`.
 */
enum {
    GX_ROTATE_HEADS,
    GX_ROTATE_COSINES,
    GX_ROTATE_SINES,
    GX_ROTATE_GAPS,
    GX_ROTATE_TOTAL,
    GX_ROTATE_INPUTS
};

/* CacheAttention is causal attention of heads that fill the last columns. It has the attributes and
 * the first output of GroupQueryAttention. */
enum {
    GX_ATTEND_QUERIES,
    GX_ATTEND_KEYS,
    GX_ATTEND_VALUES,
    GX_ATTEND_GAPS,
    GX_ATTEND_TOTAL,
    GX_ATTEND_SINKS,
    GX_ATTEND_INPUTS
};

extern const gx_op gx_op_cache_slots;
extern const gx_op gx_op_cache_write;
extern const gx_op gx_op_cache_read;
extern const gx_op gx_op_cache_quantize;
extern const gx_op gx_op_cache_rotate;
extern const gx_op gx_op_cache_attention;

/* For their lowerings: the column of a map's element, where `axis` ends at column `total` - 1, and
 * the position of a column in that element's sequence, which is negative in the gap. */
const gx_dim *gx_cache_column(gx_algebra *algebra, const gx_prim *map, size_t axis,
                              const gx_dim *total);
const gx_dim *gx_cache_position(gx_lowering *lowering, size_t gaps, const gx_prim *map,
                                const gx_dim *column, const gx_dim *total);

#endif
