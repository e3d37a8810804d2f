/* The files of this folder that define operators. Each is also listed in registry.c. */
#ifndef GX_BACKENDS_CPU_REF_FAMILIES_H
#define GX_BACKENDS_CPU_REF_FAMILIES_H

#include "backends/cpu_ref/cpu_ref.h"

/* Operators on tensors in general. */
extern const gx_ref_family gx_ref_optional;
extern const gx_ref_family gx_ref_unary;
extern const gx_ref_family gx_ref_binary;
extern const gx_ref_family gx_ref_cast;
extern const gx_ref_family gx_ref_movement;
extern const gx_ref_family gx_ref_generate;
extern const gx_ref_family gx_ref_indexing;
extern const gx_ref_family gx_ref_reduce;
extern const gx_ref_family gx_ref_packing;
extern const gx_ref_family gx_ref_pad;
extern const gx_ref_family gx_ref_random;
extern const gx_ref_family gx_ref_host_algorithms;
extern const gx_ref_family gx_ref_auxiliary;
extern const gx_ref_family gx_ref_keyed_draws;
extern const gx_ref_family gx_ref_selection;
extern const gx_ref_family gx_ref_selection_parts;
extern const gx_ref_family gx_ref_suppression_parts;
extern const gx_ref_family gx_ref_sequence;
extern const gx_ref_family gx_ref_text;
extern const gx_ref_family gx_ref_tokenizer;
extern const gx_ref_family gx_ref_features;
extern const gx_ref_family gx_ref_machines;
extern const gx_ref_family gx_ref_trees;

/* Layers of neural networks. */
extern const gx_ref_family gx_ref_attentions;
extern const gx_ref_family gx_ref_flex_attention;
extern const gx_ref_family gx_ref_microsoft_rotary;
extern const gx_ref_family gx_ref_block_quantized;
extern const gx_ref_family gx_ref_bitsandbytes;
extern const gx_ref_family gx_ref_ggml;
extern const gx_ref_family gx_ref_cache;
extern const gx_ref_family gx_ref_convs;
extern const gx_ref_family gx_ref_fused_convs;
extern const gx_ref_family gx_ref_group_query_attention;
extern const gx_ref_family gx_ref_linear_attention;
extern const gx_ref_family gx_ref_microsoft_linear_attention;
extern const gx_ref_family gx_ref_experts;
extern const gx_ref_family gx_ref_matmuls;
extern const gx_ref_family gx_ref_fused_matmuls;
extern const gx_ref_family gx_ref_multi_head_attention;
extern const gx_ref_family gx_ref_norms;
extern const gx_ref_family gx_ref_pools;
extern const gx_ref_family gx_ref_qlinear;
extern const gx_ref_family gx_ref_quantizers;
extern const gx_ref_family gx_ref_microsoft_quantizers;
extern const gx_ref_family gx_ref_quantized_products;
extern const gx_ref_family gx_ref_microsoft_products;
extern const gx_ref_family gx_ref_recurrent;
extern const gx_ref_family gx_ref_quantized_recurrent;
extern const gx_ref_family gx_ref_softmaxes;
extern const gx_ref_family gx_ref_transformer;
extern const gx_ref_family gx_ref_einsum;
extern const gx_ref_family gx_ref_region;
extern const gx_ref_family gx_ref_resize;
extern const gx_ref_family gx_ref_sampling;
extern const gx_ref_family gx_ref_signal;
extern const gx_ref_family gx_ref_unpool;

#endif
