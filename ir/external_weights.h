/* One weight in a file of external data, as the loader and the planner's passes see it. */
#ifndef GX_IR_EXTERNAL_WEIGHTS_H
#define GX_IR_EXTERNAL_WEIGHTS_H

#include "base/tensor.h"
#include "ir/external_data.h"

/* Gives `weight` an address for the bytes at `offset`, and reads none. False if it must be read
 * now. In a browser, fetching it later changes its `data`, so it must stay where it is. `arena` is
 * the one that the file was opened with. */
bool gx_weight_leave_in_file(gx_arena *arena, const gx_data_file *file, uint64_t offset,
                             gx_tensor *weight);

/* The data of any constant, to look at while planning. If that cannot be had, it jumps to the
 * guard of `arena`. In a browser, reading a weight that is still in its file traps. */
const void *gx_weight_contents(gx_arena *arena, const gx_tensor *weight);

#endif
