/* A tiny BERT with random weights, spelt as exporters spell it. */
#ifndef GX_TESTS_SUPPORT_ENCODER_H
#define GX_TESTS_SUPPORT_ENCODER_H

#include "tests/c/support/test.h"

#define GX_LONGEST_SEQUENCE 512

void gx_test_sketch_encoder(gx_test *test, int layers);

/* One sequence for each input of any BERT: tokens, a mask of ones, or types. The data has room for
 * the longest, so changing the length allocates nothing. */
typedef struct gx_sentence {
    int64_t shape[2];
    size_t count;
    gx_tensor tensors[3];
} gx_sentence;

gx_sentence *gx_test_sentence(gx_test *test);
gx_status gx_test_bind_sentence(gx_test *test, gx_sentence *sentence, int64_t length);

#endif
