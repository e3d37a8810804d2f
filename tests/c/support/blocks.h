/* Counts the blocks that a test's backend allocates, and can make it run out. */
#ifndef GX_TESTS_SUPPORT_BLOCKS_H
#define GX_TESTS_SUPPORT_BLOCKS_H

#include "tests/c/support/test.h"

typedef struct gx_block_count {
    size_t asked;
    size_t live;
    size_t failing; /* these two as in gx_test */
    bool keeps_failing;
} gx_block_count;

/* Watches the executors that the test opens from now on. cpu_ref has no blocks. */
gx_block_count *gx_test_watch_blocks(gx_test *test);

#endif
