/* Compiling for a decoder's runs before they come. */
#ifndef GX_CORE_GENERATE_COMPILE_H
#define GX_CORE_GENERATE_COMPILE_H

#include "core/generate/generate.h"

/* Asks for a general plan for each kind of chunk and step, so that no later prompt waits for the
 * compiler. Nothing may be cached yet, and the loop has to begin again afterwards. */
gx_status gx_loop_prepare(gx_loop *work, gx_error *error);

#endif
