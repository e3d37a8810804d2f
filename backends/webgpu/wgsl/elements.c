/* Spells the conversions between a value and its bits in memory. */
#include "backends/webgpu/wgsl/writer.h"

typedef struct codec {
    const char *decode; /* from a u32 that holds nothing but the element */
    const char *encode; /* to such a u32 */
} codec;

static const codec codecs[] = {
    [GX_F32] = {"bitcast<f32>($0)", "bitcast<u32>($0)"},
    [GX_F16] = {"unpack2x16float($0).x", "encode_float16($0)"},
    [GX_BF16] = {"bitcast<f32>($0 << 16u)", "encode_bfloat16($0)"},
    [GX_F8E4M3FN] = {"decode_as($0, FLOAT8E4M3FN)", "encode_as($0, FLOAT8E4M3FN)"},
    [GX_F8E4M3FNUZ] = {"decode_as($0, FLOAT8E4M3FNUZ)", "encode_as($0, FLOAT8E4M3FNUZ)"},
    [GX_F8E5M2] = {"decode_as($0, FLOAT8E5M2)", "encode_as($0, FLOAT8E5M2)"},
    [GX_F8E5M2FNUZ] = {"decode_as($0, FLOAT8E5M2FNUZ)", "encode_as($0, FLOAT8E5M2FNUZ)"},
    [GX_F4E2M1] = {"decode_as($0, FLOAT4E2M1)", "encode_as($0, FLOAT4E2M1)"},
    [GX_F6E2M3] = {"decode_as($0, FLOAT6E2M3)", "encode_as($0, FLOAT6E2M3)"},
    [GX_F6E3M2] = {"decode_as($0, FLOAT6E3M2)", "encode_as($0, FLOAT6E3M2)"},
    [GX_F8E8M0] = {"decode_float8e8m0($0)", "encode_float8e8m0($0)"},
    [GX_BOOL] = {"($0 != 0u)", "u32($0)"},
    [GX_U32] = {"$0", "$0"},
    [GX_U16] = {"$0", "($0 & 0xffffu)"},
    [GX_U8] = {"$0", "($0 & 0xffu)"},
    [GX_U4] = {"$0", "($0 & 0xfu)"},
    [GX_U2] = {"$0", "($0 & 0x3u)"},
    [GX_I32] = {"i32($0)", "u32($0)"},
    [GX_I16] = {"(i32($0 << 16u) >> 16u)", "(u32($0) & 0xffffu)"},
    [GX_I8] = {"(i32($0 << 24u) >> 24u)", "(u32($0) & 0xffu)"},
    [GX_I4] = {"(i32($0 << 28u) >> 28u)", "(u32($0) & 0xfu)"},
    [GX_I2] = {"(i32($0 << 30u) >> 30u)", "(u32($0) & 0x3u)"},
};

const char *gx_wgsl_decode(gx_arena *arena, gx_dtype stored, const char *bits) {
    return gx_wgsl_fill(arena, codecs[stored].decode, &bits);
}

const char *gx_wgsl_encode(gx_arena *arena, gx_dtype stored, const char *value) {
    return gx_wgsl_fill(arena, codecs[stored].encode, &value);
}
