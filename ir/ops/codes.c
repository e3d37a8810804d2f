#include "ir/ops/codes.h"

#include "base/dtype.h"

#define BYTE_BITS 8

static const gx_expr *load_byte(gx_lowering *lowering, gx_prim *bytes, const gx_dim *const *at,
                                const gx_dim *place) {
    return gx_expr_cast(lowering->algebra, GX_I32,
                        gx_lower_load_along(lowering, bytes, at, bytes->rank - 1, place));
}

static const gx_expr *shifted_left(gx_algebra *algebra, const gx_expr *value, int64_t count) {
    return gx_expr_binary(algebra, GX_EXPR_SHIFT_LEFT, value,
                          gx_expr_integer(algebra, GX_I32, count));
}

const gx_expr *gx_load_code(gx_lowering *lowering, gx_prim *bytes, const gx_dim *const *at,
                            int64_t bits) {
    gx_algebra *algebra = lowering->algebra;
    size_t last = bytes->rank - 1;
    bool straddles = BYTE_BITS % bits != 0;
    int64_t unit = straddles ? 1 : bits;
    const gx_dim *position = gx_dim_affine(algebra, at[last], bits / unit, 0);
    const gx_dim *per_byte = gx_dim_constant(algebra, BYTE_BITS / unit);
    const gx_dim *place = gx_dim_div(algebra, position, per_byte);
    const gx_expr *word = load_byte(lowering, bytes, at, place);
    if (bits == BYTE_BITS)
        return word;
    if (straddles) {
        const gx_dim *next = gx_dim_min(algebra, gx_dim_affine(algebra, place, 1, 1),
                                        gx_dim_affine(algebra, bytes->shape[last], 1, -1));
        word = gx_or(algebra, word,
                     shifted_left(algebra, load_byte(lowering, bytes, at, next), BYTE_BITS));
    }
    const gx_dim *shift = gx_dim_affine(algebra, gx_dim_mod(algebra, position, per_byte), unit, 0);
    word =
        gx_expr_binary(algebra, GX_EXPR_SHIFT_RIGHT, word, gx_expr_index(algebra, GX_I32, shift));
    return gx_and(algebra, word, gx_expr_integer(algebra, GX_I32, (1 << bits) - 1));
}

const gx_expr *gx_pack_codes(gx_algebra *algebra, const gx_expr *code, const gx_dim *place,
                             const gx_dim *byte, int64_t bits) {
    int64_t count = BYTE_BITS / bits;
    const gx_expr *word = NULL;
    for (int64_t i = 0; i < count; i++) {
        const gx_expr *own =
            gx_expr_at(algebra, code, place, gx_dim_affine(algebra, byte, count, i));
        word = word ? gx_or(algebra, word, shifted_left(algebra, own, i * bits)) : own;
    }
    return gx_expr_cast(algebra, GX_U8, word);
}

gx_prim *gx_lower_minifloat_table(gx_lowering *lowering, gx_dtype type) {
    gx_arena *arena = gx_algebra_arena(lowering->algebra);
    int64_t *count = GX_NEW(arena, int64_t);
    *count = INT64_C(1) << gx_dtype_bits(type);
    float *values = GX_NEW_ARRAY(arena, float, (size_t)*count);
    for (int64_t code = 0; code < *count; code++)
        values[code] = (float)gx_element_real(type, &(uint8_t){(uint8_t)code}, 0);
    gx_tensor *tensor = GX_NEW(arena, gx_tensor);
    *tensor = (gx_tensor){.type = GX_F32, .rank = 1, .shape = count, .data = values};
    const gx_dim *size = gx_dim_constant(lowering->algebra, *count);
    gx_prim *table = gx_lower_prim(lowering, GX_PRIM_CONSTANT, GX_F32, 1, &size);
    table->constant = tensor;
    table->identity = gx_hash_bytes((gx_hash){0}, values, gx_tensor_bytes(tensor));
    return table;
}

const gx_expr *gx_look_up_code(gx_algebra *algebra, gx_prim *table, const gx_expr *code) {
    const gx_dim *entry = gx_dim_from_data(algebra, code, table->shape[0]);
    return gx_expr_load(algebra, table, &entry);
}
