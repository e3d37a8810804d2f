/* The public structs of options, which begin with their own size. */
#ifndef GX_CORE_OPTIONS_H
#define GX_CORE_OPTIONS_H

#include "base/memory.h"

/* Fills all `size` bytes of `out`. What an older caller's struct lacks, or all for NULL, is zero.
 * What a newer one has besides must be zero, since it cannot be honoured. */
gx_status gx_options_copy(void *out, size_t size, const void *given, gx_error *error);

/* The same, and sees to it that there is an allocator. */
gx_status gx_load_options_read(const gx_load_options *given, gx_load_options *out, gx_error *error);

/* Points the options at copies of their texts, in a guarded arena. */
void gx_options_keep_texts(gx_options *options, gx_arena *arena);

#endif
