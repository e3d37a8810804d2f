/* RNN, GRU and LSTM, for the operators that hold their weights in another form. */
#ifndef GX_IR_OPS_RECURRENT_H
#define GX_IR_OPS_RECURRENT_H

#include "ir/ops/lower.h"

/* The kind of cell is the one whose name is in the operator's. */
gx_status gx_infer_recurrent(const gx_inference *inference);

/* `inference` and the weights are as the standard operator would have them. */
gx_status gx_lower_recurrent(gx_lowering *lowering, const gx_inference *inference,
                             gx_prim *input_weights, gx_prim *state_weights);

#endif
