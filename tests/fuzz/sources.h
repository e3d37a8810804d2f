/* Stands in for a GPU that is not there: it fuses as CUDA or WebGPU does and prints each kernel's
 * source, with no compiler. Open it for a target, as the substitute for "cuda". */
#ifndef GX_TESTS_FUZZ_SOURCES_H
#define GX_TESTS_FUZZ_SOURCES_H

#include "backends/backend.h"

/* Any number chooses one. */
const char *fuzz_source_target(uint64_t choice);

extern const gx_backend fuzz_source_backend;

#endif
