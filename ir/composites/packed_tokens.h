/* ONNX Runtime's packing mode: a batch with no padding, as [tokens, channels]. `token_offset` is
 * [batch, length], and lists the flat places of the tokens and then those of the padding. */
#ifndef GX_IR_COMPOSITES_PACKED_TOKENS_H
#define GX_IR_COMPOSITES_PACKED_TOKENS_H

#include "ir/composites/spelling.h"

/* Makes the packed value `name` [batch, length, channels], with zeros as padding, and names the
 * tokens' `places`. */
void gx_spell_padded(gx_spelling *spelling, const char *name);

#endif
