/* The attributes of the operators of com.microsoft. */
#include "ir/schemas/schema.h"

static const gx_schema schemas[] = {
    {"Attention",
     "do_rotary:int mask_filter_value:float num_heads:int! past_present_share_buffer:int "
     "qkv_hidden_sizes:ints rotary_embedding_dim:int scale:float unidirectional:int"},
    {"CausalConvWithState",
     "activation:string channels_last:int dilation:int input_channel_offset:int "
     "input_channels:int ndim:int state_channels_last:int state_length:int "
     "state_update_capacity:int state_window:int"},
    {"DecoderMaskedMultiHeadAttention",
     "mask_filter_value:float num_heads:int! output_qk:int past_present_share_buffer:int "
     "scale:float"},
    {"DequantizeLinear", "axis:int"},
    {"DynamicQuantizeLSTM", "activation_alpha:floats activation_beta:floats activations:strings "
                            "clip:float direction:string hidden_size:int input_forget:int"},
    {"EmbedLayerNormalization", "epsilon:float mask_index_type:int"},
    {"FusedConv", "activation:string activation_params:floats auto_pad:string dilations:ints "
                  "group:int kernel_shape:ints pads:ints strides:ints"},
    {"FusedGemm", "activation:string activation_alpha:float activation_beta:float "
                  "activation_gamma:float alpha:float beta:float transA:int transB:int"},
    {"FusedMatMul", "alpha:float transA:int transB:int transBatchA:int transBatchB:int"},
    {"GatedDeltaNet",
     "beta_activation:string chunk_size:int gate_activation:string gate_lower_bound:float "
     "qk_l2_norm:int scale:float state_update_capacity:int update_rule:string"},
    {"GatedRMSNorm", "activation:string epsilon:float"},
    {"GatherBlockQuantized", "bits:int block_size:int gather_axis:int quantize_axis:int"},
    {"GroupQueryAttention",
     "causal:int do_rotary:int k_norm_epsilon:float k_quant_type:string kv_cache_bit_width:int "
     "kv_num_heads:int! local_window_size:int num_heads:int! q_norm_epsilon:float "
     "qk_norm_epsilon:float qk_output:int rotary_interleaved:int scale:float "
     "sliding_window_cache:int smooth_softmax:int softcap:float v_quant_type:string"},
    {"LinearAttention",
     "chunk_size:int kv_num_heads:int! q_num_heads:int! scale:float state_window:int "
     "update_rule:string"},
    {"MRotaryEmbedding",
     "interleaved:int is_packed_batching:int mrope_layout:int mrope_section:ints! "
     "num_heads:int rotary_embedding_dim:int scale:float"},
    {"MatMulBlockQuantizedFp4Weight", "block_size:int"},
    {"MatMulBlockQuantizedFp8Weight", "block_size:int"},
    {"MatMulBnb4", "K:int! N:int! block_size:int! quant_type:int! training_mode:int transB:int"},
    {"MatMulNBits",
     "K:int! N:int! accuracy_level:int bits:int block_size:int! weight_prepacked:int"},
    {"MoE", "activation_alpha:float activation_beta:float activation_type:string k:int "
            "normalize_routing_weights:int swiglu_fusion:int swiglu_limit:float "
            "swiglu_limit_after_activation:int use_sparse_mixer:int"},
    {"MultiHeadAttention", "mask_filter_value:float num_heads:int! scale:float unidirectional:int"},
    {"QAttention", "do_rotary:int mask_filter_value:float num_heads:int! "
                   "past_present_share_buffer:int scale:float unidirectional:int"},
    {"QEmbedLayerNormalization", "epsilon:float"},
    {"QGemm", "alpha:float transA:int transB:int"},
    {"QLinearAveragePool", "auto_pad:string ceil_mode:int channels_last:int count_include_pad:int "
                           "kernel_shape:ints! pads:ints strides:ints"},
    {"QLinearConcat", "axis:int!"},
    {"QLinearGlobalAveragePool", "channels_last:int"},
    {"QLinearLeakyRelu", "alpha:float"},
    {"QLinearSoftmax", "axis:int opset:int!"},
    {"QMoE",
     "accuracy_level:int activation_alpha:float activation_beta:float activation_type:string "
     "block_size:int expert_weight_bits:int fc1_expert_weight_bits:int "
     "fc2_expert_weight_bits:int fc3_expert_weight_bits:int k:int "
     "normalize_routing_weights:int quant_type:string swiglu_fusion:int swiglu_limit:float "
     "swiglu_limit_after_activation:int use_sparse_mixer:int weights_prepacked:int"},
    {"QuantizeLinear", "axis:int"},
    {"QuickGelu", "alpha:float"},
    {"RotaryEmbedding",
     "interleaved:int is_packed_batching:int num_heads:int rotary_embedding_dim:int scale:float"},
    {"SkipLayerNormalization", "epsilon:float"},
    {"SkipSimplifiedLayerNormalization", "epsilon:float"},
    {"Tokenizer", "mark:int! mincharnum:int! pad_value:string! separators:strings tokenexp:string"},
    {"TransposeMatMul", "alpha:float transA:int transB:int"},
};

const gx_schema_table gx_schemas_microsoft = {"com.microsoft", schemas, GX_COUNT(schemas)};
