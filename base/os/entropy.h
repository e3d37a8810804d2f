/* Randomness from the operating system. */
#ifndef GX_BASE_OS_ENTROPY_H
#define GX_BASE_OS_ENTROPY_H

#include <stdint.h>

/* Bits that differ in each call and in each process, a forked one too. Not for secrets. */
uint64_t gx_system_entropy(void);

#endif
