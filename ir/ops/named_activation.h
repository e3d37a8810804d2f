/* Activations that a node names in an attribute: those of RNNs, FusedConv and FusedGemm. */
#ifndef GX_IR_OPS_NAMED_ACTIVATION_H
#define GX_IR_OPS_NAMED_ACTIVATION_H

#include "ir/ops/lower.h"

typedef struct gx_named_activation {
    const char *name;
    const gx_expr *(*apply)(gx_algebra *algebra, const gx_expr *operand, double alpha, double beta);
    size_t parameter_count; /* how many of alpha and beta it takes */
    float alpha;
    float beta;
} gx_named_activation;

/* The activation with its default parameters. Case does not matter, and "" is the identity. */
gx_status gx_rule_activation(const gx_inference *inference, const char *name,
                             gx_named_activation *out);

const gx_expr *gx_activate(gx_algebra *algebra, const gx_named_activation *activation,
                           const gx_expr *operand);

#endif
