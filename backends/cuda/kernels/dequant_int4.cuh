// Decodes 4-bit weights to halves, a run of 32 at a time. See ../nibbles.c for the formats.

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
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pairs[i]) : "r"(units), "r"(biases));
    }
}

#endif

INLINE uint4 dequant_int4(unsigned codes, const Scaling &scaling) {
    unsigned pairs[4];
    find_levels(codes, scaling, pairs);
#pragma unroll
    for (int i = 0; i < 4; i++)
        asm("fma.rn.f16x2 %0, %0, %1, %2;"
            : "+r"(pairs[i])
            : "r"(pack_operands(scaling.scale, scaling.scale)),
              "r"(pack_operands(-scaling.drop, -scaling.drop)));
    return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}

struct PackedRun {
    uint4 codes;
    Scaling scaling;
};

INLINE PackedRun load_packed_run(const Kernel &kernel, index_t column, index_t run) {
    PackedRun packed;
    Scaling &scaling = packed.scaling;
    packed.codes = __ldg(
        (const uint4 *)kernel.nibbles(column, run, scaling.zero, scaling.scale, scaling.drop));
    return packed;
}

INLINE void expand_run(const PackedRun &packed, uint4 (&chunks)[4]) {
    chunks[0] = dequant_int4(packed.codes.x, packed.scaling);
    chunks[1] = dequant_int4(packed.codes.y, packed.scaling);
    chunks[2] = dequant_int4(packed.codes.z, packed.scaling);
    chunks[3] = dequant_int4(packed.codes.w, packed.scaling);
}
