/* Activations that a node names in an attribute: those of RNNs, FusedConv and FusedGemm. */
#ifndef GX_BACKENDS_CPU_REF_NAMED_ACTIVATION_H
#define GX_BACKENDS_CPU_REF_NAMED_ACTIVATION_H

#include <stddef.h>

typedef struct gx_ref_activation {
    int kind;
    size_t parameter_count; /* how many of alpha and beta it takes */
    double alpha;
    double beta;
} gx_ref_activation;

/* `name` has passed a shape rule; "" is the identity. A parameter of NaN takes its default. */
gx_ref_activation gx_ref_activation_named(const char *name, double alpha, double beta);

double gx_ref_activate(const gx_ref_activation *activation, double value);

#endif
