/* The attributes of the operators of com.microsoft. */
#include "ir/schemas/schema.h"

static const gx_schema schemas[] = {
    {"Attention",
     "do_rotary:int mask_filter_value:float num_heads:int! past_present_share_buffer:int "
     "qkv_hidden_sizes:ints rotary_embedding_dim:int scale:float unidirectional:int"},
    {"BeamSearch", "decoder:graph! decoder_start_token_id:int early_stopping:int encoder:graph "
                   "eos_token_id:int! init_decoder:graph model_type:int no_repeat_ngram_size:int "
                   "pad_token_id:int! vocab_size:int"},
    {"BiasDropout", "* seed:int"},
    {"BiasSoftmax", "axis:int is_inner_broadcast:int!"},
    {"CDist", "metric:string"},
    {"CausalConvWithState",
     "activation:string channels_last:int dilation:int input_channel_offset:int "
     "input_channels:int ndim:int state_channels_last:int state_length:int "
     "state_update_capacity:int state_window:int"},
    {"ConvTransposeWithDynamicPads",
     "auto_pad:string dilations:ints group:int kernel_shape:ints output_padding:ints "
     "strides:ints"},
    {"CropAndResize", "extrapolation_value:float mode:string"},
    {"DecoderMaskedMultiHeadAttention",
     "mask_filter_value:float num_heads:int! output_qk:int past_present_share_buffer:int "
     "scale:float"},
    {"DecoderMaskedSelfAttention",
     "do_rotary:int mask_filter_value:float num_heads:int! past_present_share_buffer:int "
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
    {"FusedMatMulActivation",
     "activation:string! activation_alpha:float activation_axis:int activation_beta:float "
     "activation_gamma:float alpha:float transA:int transB:int transBatchA:int transBatchB:int"},
    {"GatedDeltaNet",
     "beta_activation:string chunk_size:int gate_activation:string gate_lower_bound:float "
     "qk_l2_norm:int scale:float state_update_capacity:int update_rule:string"},
    {"GatedRMSNorm", "activation:string epsilon:float"},
    {"GatedRelativePositionBias", "num_heads:int!"},
    {"GatherBlockQuantized", "bits:int block_size:int gather_axis:int quantize_axis:int"},
    {"GreedySearch", "decoder:graph! decoder_start_token_id:int encoder:graph eos_token_id:int! "
                     "init_decoder:graph model_type:int no_repeat_ngram_size:int pad_token_id:int! "
                     "vocab_size:int"},
    {"GridSample", "align_corners:int mode:string padding_mode:string"},
    {"GroupNorm", "activation:int! channels_last:int epsilon:float groups:int!"},
    {"GroupQueryAttention",
     "causal:int do_rotary:int k_norm_epsilon:float k_quant_type:string kv_cache_bit_width:int "
     "kv_num_heads:int! local_window_size:int num_heads:int! q_norm_epsilon:float "
     "qk_norm_epsilon:float qk_output:int rotary_interleaved:int scale:float "
     "sliding_window_cache:int smooth_softmax:int softcap:float v_quant_type:string"},
    {"Irfft", "normalized:int onesided:int signal_ndim:int!"},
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
    {"MatMulNBitsMlp",
     "K:int! N:int! accuracy_level:int activation:string! bits:int block_size:int! epsilon:float"},
    {"MatMulNBitsQkv",
     "K:int! Nkv:int! Nq:int! accuracy_level:int bits:int block_size:int! epsilon:float"},
    {"MoE", "activation_alpha:float activation_beta:float activation_type:string k:int "
            "normalize_routing_weights:int swiglu_fusion:int swiglu_limit:float "
            "swiglu_limit_after_activation:int use_sparse_mixer:int"},
    {"MultiHeadAttention", "mask_filter_value:float num_heads:int! scale:float unidirectional:int"},
    {"MurmurHash3", "positive:int seed:int"},
    {"NGramRepeatBlock", "ngram_size:int!"},
    {"NhwcConv",
     "auto_pad:string dilations:ints group:int kernel_shape:ints pads:ints strides:ints"},
    {"NhwcFusedConv",
     "activation:string activation_params:floats auto_pad:string dilations:ints group:int "
     "kernel_shape:ints pads:ints strides:ints"},
    {"NhwcMaxPool",
     "auto_pad:string ceil_mode:int dilations:ints kernel_shape:ints! pads:ints strides:ints"},
    {"PackedAttention", "num_heads:int! qkv_hidden_sizes:ints scale:float"},
    {"PackedMultiHeadAttention", "mask_filter_value:float num_heads:int! scale:float"},
    {"Pad", "mode:string"},
    {"QAttention", "do_rotary:int mask_filter_value:float num_heads:int! "
                   "past_present_share_buffer:int scale:float unidirectional:int"},
    {"QEmbedLayerNormalization", "epsilon:float"},
    {"QGemm", "alpha:float transA:int transB:int"},
    {"QLinearAveragePool", "auto_pad:string ceil_mode:int channels_last:int count_include_pad:int "
                           "kernel_shape:ints! pads:ints strides:ints"},
    {"QLinearConcat", "axis:int!"},
    {"QLinearConv",
     "auto_pad:string channels_last:int dilations:ints group:int kernel_shape:ints pads:ints "
     "strides:ints"},
    {"QLinearGlobalAveragePool", "channels_last:int"},
    {"QLinearLeakyRelu", "alpha:float"},
    {"QLinearReduceMean", "axes:ints! keepdims:int!"},
    {"QLinearSoftmax", "axis:int opset:int!"},
    {"QMoE",
     "accuracy_level:int activation_alpha:float activation_beta:float activation_type:string "
     "block_size:int expert_weight_bits:int fc1_expert_weight_bits:int "
     "fc2_expert_weight_bits:int fc3_expert_weight_bits:int k:int "
     "normalize_routing_weights:int quant_type:string swiglu_fusion:int swiglu_limit:float "
     "swiglu_limit_after_activation:int use_sparse_mixer:int weights_prepacked:int"},
    {"QOrderedAttention",
     "num_heads:int! order_input:int! order_output:int! order_weight:int! qkv_hidden_sizes:ints "
     "unidirectional:int"},
    {"QOrderedGelu", "order_X:int order_Y:int"},
    {"QOrderedLayerNormalization", "* axis:int epsilon:float order_X:int order_Y:int"},
    {"QOrderedMatMul", "order_A:int! order_B:int! order_Y:int!"},
    {"QuantizeLinear", "axis:int"},
    {"QuickGelu", "alpha:float"},
    {"ReduceSumInteger", "axes:ints! keepdims:int!"},
    {"RelativePositionBias", "is_bidirectional:int max_distance:int!"},
    {"Rfft", "normalized:int onesided:int signal_ndim:int"},
    {"RotaryEmbedding",
     "interleaved:int is_packed_batching:int num_heads:int rotary_embedding_dim:int scale:float"},
    {"Sampling",
     "custom:int decoder:graph! decoder_start_token_id:int encoder:graph eos_token_id:int! "
     "filter_value:float init_decoder:graph min_tokens_to_keep:int model_type:int "
     "no_repeat_ngram_size:int pad_token_id:int! presence_penalty:float temperature:float "
     "top_p:float vocab_size:int"},
    {"ScaledSiLU", "alpha:float"},
    {"SkipGroupNorm", "activation:int! channels_last:int epsilon:float groups:int!"},
    {"SkipLayerNormalization", "epsilon:float"},
    {"SkipSimplifiedLayerNormalization", "epsilon:float"},
    {"SwiGLU", "activation_alpha:float activation_beta:float limit:float round_activation:int"},
    {"Tokenizer", "mark:int! mincharnum:int! pad_value:string! separators:strings tokenexp:string"},
    {"TransposeMatMul", "alpha:float transA:int transB:int"},
    {"Trilu", "upper:int"},
    {"UnfoldTensor", "dim:int size:int! step:int"},
    {"WhisperBeamSearch",
     "beginning_timestamp_token_id:int decoder:graph! decoder_output_cross_qk:int "
     "decoder_start_token_id:int early_stopping:int encoder:graph eos_token_id:int! "
     "init_decoder:graph model_type:int no_repeat_ngram_size:int no_speech_token_id:int "
     "no_timestamps_token_id:int pad_token_id:int! start_of_lm_token_id:int "
     "transcribe_token_id:int translate_token_id:int vocab_size:int"},
};

const gx_schema_table gx_schemas_microsoft = {"com.microsoft", schemas, GX_COUNT(schemas)};
