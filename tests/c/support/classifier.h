/* A tiny classifier of texts, in which most kinds of routine take part. */
#ifndef GX_TESTS_SUPPORT_CLASSIFIER_H
#define GX_TESTS_SUPPORT_CLASSIFIER_H

#include "tests/c/support/sketch.h"

/* From "texts" to "labels" and "scores". The label is 9 if a text has "good" more than once, in
 * any case, and 4 otherwise. */
void gx_sketch_text_classifier(gx_sketch *sketch);

/* The first `count` of three texts, whose labels are 9, 4 and 4. */
gx_tensor gx_test_texts(size_t count);

#endif
