/* A map between addresses for one walk. Later walks use its space again. */
#ifndef GX_IR_ALGEBRA_MEMO_H
#define GX_IR_ALGEBRA_MEMO_H

#include "ir/algebra/dim.h"

typedef struct gx_memo gx_memo;

gx_memo *gx_memo_open(gx_algebra *algebra);
void gx_memo_close(gx_algebra *algebra, gx_memo *memo);
const void *gx_memo_get(const gx_memo *memo, const void *key);
void gx_memo_put(gx_algebra *algebra, gx_memo *memo, const void *key, const void *value);

/* Marks `key`, and says whether it was new. */
bool gx_memo_add(gx_algebra *algebra, gx_memo *memo, const void *key);

#endif
