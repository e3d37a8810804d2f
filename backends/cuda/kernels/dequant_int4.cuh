// Decodes 4-bit weights to 16-bit operands, a run of 32 at a time. See ../codegen/dequant_int4.c
// for the formats.

// What the 32 codes of a run share. A weight is its level * scale - drop.
struct Scaling {
    float zero;
    float scale;
    float drop;
};

INLINE unsigned pick_bytes(unsigned first, unsigned second, unsigned choices) {
    unsigned picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(first), "r"(second), "r"(choices));
    return picked;
}

// On two operands at once, with one rounding.
INLINE unsigned multiply_add(unsigned pair, unsigned factors, unsigned addends) {
    if constexpr (OPERAND == OPERAND_BF16 && GPU_ARCH < 80) {
        const float2 value = unpack_bfloat16(pair);
        const float2 factor = unpack_bfloat16(factors);
        const float2 addend = unpack_bfloat16(addends);
        return pack_operands(value.x * factor.x + addend.x, value.y * factor.y + addend.y);
    } else if constexpr (OPERAND == OPERAND_BF16)
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(addends));
    else
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(addends));
    return pair;
}

#ifdef INT4_CODEBOOK

constexpr bool LEVELS_ARE_IN_ORDER = true;

// The codebook stays in registers. Three bits of a code pick a byte from each half of the codebook,
// and the fourth picks one of the two.
INLINE void find_levels(unsigned codes, const Scaling &, unsigned (&pairs)[4]) {
    constexpr unsigned CODEBOOK[] = {INT4_CODEBOOK};
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const unsigned entries = (codes & 0x77777777) >> 16 * i;
        const unsigned halves = ((codes >> 1 & 0x44444444) | 0x32103210) >> 16 * i;
        const unsigned low = pick_bytes(pick_bytes(CODEBOOK[0], CODEBOOK[1], entries),
                                        pick_bytes(CODEBOOK[2], CODEBOOK[3], entries), halves);
        const unsigned high = pick_bytes(pick_bytes(CODEBOOK[4], CODEBOOK[5], entries),
                                         pick_bytes(CODEBOOK[6], CODEBOOK[7], entries), halves);
        pairs[2 * i] = pick_bytes(low, high, 0x4051);
        pairs[2 * i + 1] = pick_bytes(low, high, 0x6273);
    }
}

#else

// It is quicker to let the halves come out in the order 0, 4, 1, 5, 2, 6, 3, 7.
constexpr bool LEVELS_ARE_IN_ORDER = NEEDS_INT4_IN_ORDER;

#if OPERAND == OPERAND_BF16

// 0x4300 is the bfloat16 128, whose 7 low bits count units. That is too few for a byte's high code,
// so each code is shifted down.
INLINE void find_levels(unsigned codes, const Scaling &scaling, unsigned (&pairs)[4]) {
    codes ^= INT4_SIGNS * 0x11111111u;
    const unsigned biases = pack_operands(-128.0f - scaling.zero, -128.0f - scaling.zero);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const unsigned shifted = LEVELS_ARE_IN_ORDER
                                     ? pick_bytes(codes, codes >> 4, 0x0400 + 0x0101 * i)
                                     : codes >> 4 * i;
        asm("lop3.b32 %0, %1, 0x000f000f, 0x43004300, 0xea;" // (a & b) | c
            : "=r"(pairs[i])
            : "r"(shifted));
        pairs[i] = multiply_add(pairs[i], 0x3f803f80, biases);
    }
}

#else

// 0x6400 is the half 1024, whose low bits count units: a code put there needs no conversion.
INLINE void find_levels(unsigned codes, const Scaling &scaling, unsigned (&pairs)[4]) {
    codes ^= INT4_SIGNS * 0x11111111u;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        // Whether each half takes the high code of a byte, which counts sixteens.
        const bool first_is_high = !LEVELS_ARE_IN_ORDER && i % 2;
        const bool second_is_high = LEVELS_ARE_IN_ORDER || i % 2;
        const unsigned bytes =
            LEVELS_ARE_IN_ORDER ? pick_bytes(codes, 0, 0x1111 * i) : codes >> 8 * (i / 2);
        const unsigned mask = (first_is_high ? 0xf0 : 0xf) | (second_is_high ? 0xf0 : 0xf) << 16;
        const unsigned units =
            (first_is_high ? 0x2c00 : 0x3c00) | (second_is_high ? 0x2c00 : 0x3c00) << 16;
        const unsigned biases = pack_operands((first_is_high ? -64.0f : -1024.0f) - scaling.zero,
                                              (second_is_high ? -64.0f : -1024.0f) - scaling.zero);
        asm("lop3.b32 %0, %1, %2, 0x64006400, 0xea;" // (a & b) | c
            : "=r"(pairs[i])
            : "r"(bytes), "r"(mask));
        pairs[i] = multiply_add(pairs[i], units, biases);
    }
}

#endif
#endif

#ifdef INT4_WIDE_SCALES

// An operand cannot hold the scale, and rounding it would bias a whole block. So the weight is
// level * high + level * low, where `low` is what rounding took from the scale.
INLINE unsigned scale_levels(unsigned levels, const Scaling &scaling) {
    const unsigned high = pack_operands(scaling.scale, scaling.scale);
    const float low =
        scaling.scale - (OPERAND == OPERAND_BF16 ? BF16::decode(high) : F16::decode(high));
    return multiply_add(levels, high, multiply_add(levels, pack_operands(low, low), 0));
}

#else

INLINE unsigned scale_levels(unsigned levels, const Scaling &scaling) {
    return multiply_add(levels, pack_operands(scaling.scale, scaling.scale),
                        pack_operands(-scaling.drop, -scaling.drop));
}

#endif

INLINE uint4 dequant_int4(unsigned codes, const Scaling &scaling) {
    unsigned pairs[4];
    find_levels(codes, scaling, pairs);
#pragma unroll
    for (int i = 0; i < 4; i++)
        pairs[i] = scale_levels(pairs[i], scaling);
    return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}

struct PackedRun {
    uint4 codes;
    Scaling scaling;
};

INLINE PackedRun load_packed_run(const Kernel &kernel, index_t batch, index_t column, index_t run) {
    PackedRun packed;
    Scaling &scaling = packed.scaling;
    packed.codes = __ldg((const uint4 *)kernel.nibbles(batch, column, run, scaling.zero,
                                                       scaling.scale, scaling.drop));
    return packed;
}

INLINE void expand_run(const PackedRun &packed, uint4 (&chunks)[4]) {
    chunks[0] = dequant_int4(packed.codes.x, packed.scaling);
    chunks[1] = dequant_int4(packed.codes.y, packed.scaling);
    chunks[2] = dequant_int4(packed.codes.z, packed.scaling);
    chunks[3] = dequant_int4(packed.codes.w, packed.scaling);
}
