/* What the kinds of attention share. */
#ifndef GX_BACKENDS_WEBGPU_WGSL_ATTENTION_H
#define GX_BACKENDS_WEBGPU_WGSL_ATTENTION_H

#include "backends/webgpu/wgsl/product.h"

/* The least power of two of runs of `length` that cover a size. It records guards. */
int64_t gx_wgsl_runs_to_cover(gx_wgsl_writer *writer, const gx_dim *size, int64_t length);

/* Writes `values_at(batch, key, column)`, which gives four channels. */
void gx_wgsl_write_values(gx_wgsl_writer *writer);

/* Each defines the grid and `run`. A decode step has a constant number of queries. */
void gx_wgsl_write_decode_attention(gx_wgsl_writer *writer);
void gx_wgsl_write_tiled_attention(gx_wgsl_writer *writer);

#endif
