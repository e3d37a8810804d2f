/* Tensors that a caller gives for one sequence. */
#ifndef GX_CORE_GENERATE_GIVEN_H
#define GX_CORE_GENERATE_GIVEN_H

#include "ir/graph.h"

/* Checks a host tensor against a port, whose type it need only resemble, as a float or an integer.
 * `out` is a view of it, less a batch of one if it has that axis too. */
gx_status gx_given_check(const gx_port *port, const gx_tensor *tensor, gx_tensor *out,
                         gx_error *error);

/* Writes its elements as another type of their kind. */
void gx_given_convert(const gx_tensor *tensor, gx_dtype type, void *out);

#endif
