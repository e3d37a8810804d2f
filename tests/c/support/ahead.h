/* The CPU backend, as if the host could go on while it works. Some of its replays fault. */
#ifndef GX_TESTS_SUPPORT_AHEAD_H
#define GX_TESTS_SUPPORT_AHEAD_H

#include "tests/c/support/test.h"

typedef struct gx_ahead_mock {
    gx_backend backend;
    size_t events;
    size_t replays;
    size_t first_faulty;
    size_t last_faulty;
    bool has_fault;
} gx_ahead_mock;

extern gx_ahead_mock gx_test_ahead;

/* Puts it in the test's tools. Replays are counted from 1. */
void gx_test_let_run_ahead(void **state, size_t first_faulty, size_t last_faulty);

#endif
