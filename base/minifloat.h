/* The float formats of 16 bits and fewer. */
#ifndef GX_BASE_MINIFLOAT_H
#define GX_BASE_MINIFLOAT_H

#include <graphexec.h>

double gx_minifloat_decode(gx_dtype type, uint32_t bits);

/* Rounds to nearest even. Overflow gives infinity, else NaN, else the greatest value. */
uint32_t gx_minifloat_encode(gx_dtype type, double value);

double gx_minifloat_highest(gx_dtype type);

#endif
