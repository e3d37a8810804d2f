/* Arithmetic on one value of any computing type: what serves where there is no faster loop. */
#ifndef GX_BACKENDS_CPU_NUMBERS_H
#define GX_BACKENDS_CPU_NUMBERS_H

#include "ir/algebra/expr.h"

typedef union gx_cpu_number {
    double real;
    int64_t integer;
} gx_cpu_number;

static inline bool gx_cpu_is_real(gx_dtype type) {
    return type == GX_F32 || type == GX_F64;
}

/* A unary or binary `op` on operands of `type`; a unary one passes over `right`. */
gx_cpu_number gx_cpu_combine(gx_expr_op op, gx_dtype type, gx_cpu_number left, gx_cpu_number right);
gx_cpu_number gx_cpu_identity(gx_expr_op fold, gx_dtype type);
gx_cpu_number gx_cpu_cast(gx_dtype to, gx_dtype from, gx_cpu_number value);

#endif
