/* Convolution, for its plain, quantised and deformable forms. */
#ifndef GX_IR_OPS_CONV_H
#define GX_IR_OPS_CONV_H

#include "ir/ops/product.h"
#include "ir/ops/window.h"

typedef struct gx_conv {
    gx_window window;
    const gx_dim *groups;
    const gx_dim *inputs;  /* channels in each group */
    const gx_dim *outputs; /* likewise */
} gx_conv;

/* Checks the image, which is input 0, against the weights. */
gx_status gx_rule_conv(const gx_inference *inference, size_t weights, gx_conv *out);

/* Sets output 0, and checks the shape of the input `bias`. */
gx_status gx_rule_conv_output(const gx_inference *inference, const gx_conv *conv, gx_dtype type,
                              size_t bias);

/* Begins a product of shape [batch, group, channel, places...]. Its depth is the taps and then
 * the group's input channels, and it writes their variables to `depth`. */
gx_prim *gx_conv_begin(gx_lowering *lowering, const gx_conv *conv, gx_dtype type,
                       const gx_dim **depth);

/* Multiplies `left` by the weights, and returns the sums as [batch, channels, places...]. */
gx_prim *gx_conv_end(gx_lowering *lowering, const gx_conv *conv, gx_prim *product,
                     const gx_expr *left, gx_prim *weights);

/* Both steps, for an image padded with zeros. */
gx_prim *gx_lower_conv(gx_lowering *lowering, const gx_conv *conv, gx_prim *image,
                       gx_prim *weights);

/* `sum` plus the entry of the input `bias`, if the node has it, for the channel of `result`. */
const gx_expr *gx_conv_add_bias(gx_lowering *lowering, const gx_expr *sum, size_t bias,
                                const gx_prim *result);

#endif
