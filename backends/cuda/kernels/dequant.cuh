// Decodes weights of 2, 4 or 8 bits in registers, from *runs* of 32 codes that lie along the depth.
// A run has four *groups* of four *pairs*. See ../codegen/dequant.c for the formats.
//
// Where CODES_ARE_SHUFFLED, word p of a run holds pair p of each group, interleaved.

constexpr int RUN_CODES = 32;
constexpr int RUN_BYTES = RUN_CODES * CODE_BITS / 8;
constexpr int RUN_BLOCKS = SCALING_DEPTH < RUN_CODES ? RUN_CODES / SCALING_DEPTH : 1;
constexpr unsigned CODE_MASK = (1 << CODE_BITS) - 1;

// Flipping the sign bit of a signed code adds this to it.
constexpr unsigned CODE_SIGN = CODES_ARE_SIGNED << (CODE_BITS - 1);

// ---- What the codes of a block share ----

#if DECODES_IN_PAIRS
typedef u16 term_t;
#else
typedef float term_t;
#endif

// The scale; minus the zero, if that varies; and the offset, or what rounding took from the scale.
constexpr int TERMS = 1 + HAS_ZEROS + (HAS_OFFSETS || HAS_WIDE_SCALES);

struct Scaling {
    term_t terms[TERMS];
};

INLINE term_t as_term(float value) {
    if constexpr (DECODES_IN_PAIRS)
        return Choose<OPERAND == OPERAND_BF16, BF16, F16>::Type::encode(value);
    else
        return value;
}

INLINE float value_of(term_t term) {
    if constexpr (DECODES_IN_PAIRS)
        return Choose<OPERAND == OPERAND_BF16, BF16, F16>::Type::decode(term);
    else
        return term;
}

// Those of SCALING_LANES neighbouring blocks.
INLINE void load_scalings(const Kernel &kernel, index_t batch, index_t column, index_t group,
                          Scaling *to) {
    float scales[SCALING_LANES], zeros[SCALING_LANES], offsets[SCALING_LANES];
    kernel.scalings(batch, column, group, scales, zeros, offsets);
#pragma unroll
    for (int i = 0; i < SCALING_LANES; i++) {
        term_t(&terms)[TERMS] = to[i].terms;
        terms[0] = as_term(scales[i]);
        if constexpr (HAS_ZEROS)
            terms[1] = as_term(-zeros[i]);
        if constexpr (HAS_OFFSETS)
            terms[TERMS - 1] = as_term(offsets[i]);
        if constexpr (HAS_WIDE_SCALES)
            terms[TERMS - 1] = as_term(scales[i] - value_of(terms[0]));
    }
}

// A run that has one scale and no offset can be multiplied as its levels, and the sum be scaled.
constexpr bool RUNS_HAVE_FACTORS = RUN_BLOCKS == 1 && !HAS_OFFSETS;

INLINE float factor_of(const Scaling &scaling) {
    const float scale = value_of(scaling.terms[0]);
    return HAS_WIDE_SCALES ? scale + value_of(scaling.terms[TERMS - 1]) : scale;
}

struct PackedRun {
    unsigned words[CODE_BITS];
    Scaling scalings[RUN_BLOCKS];

    INLINE const Scaling &scaling_of(int group) const {
        return scalings[group * RUN_BLOCKS / 4];
    }
};

INLINE unsigned pick_bytes(unsigned first, unsigned second, unsigned choices) {
    unsigned picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(first), "r"(second), "r"(choices));
    return picked;
}

// (bits & mask) ^ flips, which the compiler would make two instructions of.
INLINE unsigned mask_and_flip(unsigned bits, unsigned mask, unsigned flips) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flips));
    return bits;
}

// The assembler would make a known constant anew for each use. A block has only one dimension.
INLINE unsigned in_register(unsigned constant) {
    return constant + threadIdx.y;
}

#if DECODES_IN_PAIRS

// ---- With 16-bit instructions, each of which takes a pair ----

// On two operands at once, with one rounding.
INLINE unsigned multiply_add(unsigned pair, unsigned factors, unsigned addends) {
    if constexpr (OPERAND == OPERAND_BF16)
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(addends));
    else
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(addends));
    return pair;
}

INLINE unsigned twice(term_t term) {
    unsigned pair;
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(term));
    return pair;
}

// Rounding a wide scale would bias a whole block, so its two parts each multiply the levels.
INLINE unsigned scale_levels(unsigned levels, const Scaling &scaling) {
    constexpr unsigned NOTHING = 0x80008000;
    const unsigned last = twice(scaling.terms[TERMS - 1]);
    const unsigned addends = HAS_OFFSETS       ? last
                             : HAS_WIDE_SCALES ? multiply_add(levels, last, NOTHING)
                                               : NOTHING;
    return multiply_add(levels, twice(scaling.terms[0]), addends);
}

#ifdef CODEBOOK_BYTES

// The codebook stays in registers. Three bits of a code pick a byte from each half of the codebook,
// and the fourth picks one of the two.
INLINE void look_up_levels(unsigned codes, unsigned (&pairs)[4]) {
    constexpr unsigned BYTES[] = {CODEBOOK_BYTES};
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const unsigned entries = (codes & 0x77777777) >> 16 * i;
        const unsigned halves = ((codes >> 1 & 0x44444444) | 0x32103210) >> 16 * i;
        const unsigned low = pick_bytes(pick_bytes(BYTES[0], BYTES[1], entries),
                                        pick_bytes(BYTES[2], BYTES[3], entries), halves);
        const unsigned high = pick_bytes(pick_bytes(BYTES[4], BYTES[5], entries),
                                         pick_bytes(BYTES[6], BYTES[7], entries), halves);
        pairs[2 * i] = pick_bytes(low, high, HAS_HIGH_CODE_FIRST ? 0x4051 : 0x5140);
        pairs[2 * i + 1] = pick_bytes(low, high, HAS_HIGH_CODE_FIRST ? 0x6273 : 0x7362);
    }
}

constexpr bool GROUPS_ARE_INTERLEAVED = false;

INLINE void find_levels_of_group(const PackedRun &run, int group, unsigned (&levels)[4]) {
    look_up_levels(run.words[group], levels);
}

INLINE void find_levels_of_pairs(const PackedRun &run, int pair, unsigned (&levels)[4]) {
    const unsigned choices = 0x40 + 0x11 * pair;
    look_up_levels(pick_bytes(pick_bytes(run.words[0], run.words[1], choices),
                              pick_bytes(run.words[2], run.words[3], choices), 0x5410),
                   levels);
}

#else

// The low bits of the half 1024, and of the bfloat16 128, count units: a code that is put there
// needs no conversion. These two are LOW and HIGH bits up in their halves.
template <int LOW, int HIGH> INLINE unsigned levels_at(unsigned bits, const Scaling &scaling) {
    constexpr bool IS_HALF = OPERAND == OPERAND_F16;
    constexpr unsigned COUNTERS = IS_HALF ? 0x64006400 : 0x43004300;
    constexpr unsigned ONES = IS_HALF ? 0x3c003c00 : 0x3f803f80;
    constexpr int START = IS_HALF ? 1024 : 128;
    constexpr int ZERO = CODE_SIGN + FIXED_ZERO;
    unsigned biases = pack_operands(-(START >> LOW) - ZERO, -(START >> HIGH) - ZERO);
    if constexpr (HAS_ZEROS)
        biases = multiply_add(twice(scaling.terms[1]), ONES, biases);
    bits = mask_and_flip(bits, CODE_MASK << LOW | CODE_MASK << (16 + HIGH),
                         COUNTERS | CODE_SIGN << LOW | CODE_SIGN << (16 + HIGH));
    constexpr unsigned UNITS = ONES - (LOW << 10 | HIGH << 26);
    return multiply_add(bits, UNITS == ONES ? ONES : in_register(UNITS), biases);
}

// A bfloat16 has too few bits for a byte's high code, which a product moves to the other half.
INLINE unsigned levels_of_pair(const PackedRun &run, int group, int pair) {
    const Scaling &scaling = run.scaling_of(group);
#if CODE_BITS == 8
    return levels_at<0, 0>(
        pick_bytes(run.words[2 * group], run.words[2 * group + 1], 0x0100 + 0x0202 * pair),
        scaling);
#else
    const unsigned word = CODE_BITS == 4 ? run.words[group] : run.words[group / 2] >> pair % 2 * 4;
    const unsigned byte = CODE_BITS == 4 ? pair : group % 2 * 2 + pair / 2;
    if constexpr (OPERAND == OPERAND_F16)
        return levels_at<0, CODE_BITS>(pick_bytes(word, 0, 0x0101 * byte), scaling);
    else
        return levels_at<0, 0>(pick_bytes(word, 0, 0x4440 + byte) * (1 + (0x10000 >> CODE_BITS)),
                               scaling);
#endif
}

// It is quicker to let a group of 4-bit codes come out in the order 0, 4, 1, 5, 2, 6, 3, 7.
constexpr bool GROUPS_ARE_INTERLEAVED = CODE_BITS == 4;

INLINE void find_levels_of_group(const PackedRun &run, int group, unsigned (&levels)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if constexpr (!GROUPS_ARE_INTERLEAVED)
            levels[i] = levels_of_pair(run, group, i);
        else if (OPERAND == OPERAND_F16 && i % 2 == 1)
            levels[i] = levels_at<4, 4>(run.words[group] >> 4 * (i - 1), run.scaling_of(group));
        else
            levels[i] = levels_at<0, 0>(run.words[group] >> 4 * i, run.scaling_of(group));
    }
}

INLINE void find_levels_of_pairs(const PackedRun &run, int pair, unsigned (&levels)[4]) {
    if constexpr (CODES_ARE_SHUFFLED) {
        find_levels_of_group(run, pair, levels);
    } else {
#pragma unroll
        for (int group = 0; group < 4; group++)
            levels[group] = levels_of_pair(run, group, pair);
    }
}

#endif

// Chunk number `chunk` of the run's weights, in the order of its codes.
INLINE uint4 decode_chunk(const PackedRun &run, int chunk) {
    unsigned pairs[4];
    find_levels_of_group(run, chunk, pairs);
#pragma unroll
    for (int i = 0; i < 4; i++)
        pairs[i] = scale_levels(pairs[i], run.scaling_of(chunk));
    return bit_cast<uint4>(Words{{pairs[0], pairs[1], pairs[2], pairs[3]}});
}

// One pair of each group, as the tensor cores want them of the lanes that share a line.
INLINE void decode_pairs(const PackedRun &run, int pair, unsigned (&weights)[4]) {
    find_levels_of_pairs(run, pair, weights);
#pragma unroll
    for (int group = 0; group < 4; group++)
        weights[group] = scale_levels(weights[group], run.scaling_of(group));
}

#else

// ---- In float32, which takes any format. A whole warp must decode together. ----

constexpr bool GROUPS_ARE_INTERLEAVED = false;

#ifdef CODEBOOK_ENTRIES

__device__ constexpr unsigned ENTRIES[] = {CODEBOOK_ENTRIES};

// Each lane holds an entry, and a shuffle looks only at the low bits of its number.
template <int SHIFT> INLINE float level_at(unsigned bits) {
    const unsigned own = ENTRIES[threadIdx.x & CODE_MASK];
    return __shfl_sync(WHOLE_WARP, bit_cast<float>(own), bits >> SHIFT) - FIXED_ZERO;
}

#else

// In 2^(23 - SHIFT), bit SHIFT counts units.
template <int SHIFT> INLINE float level_at(unsigned bits) {
    bits = mask_and_flip(bits, CODE_MASK << SHIFT, (150 - SHIFT) << 23 | CODE_SIGN << SHIFT);
    return bit_cast<float>(bits) - (float)((1 << (23 - SHIFT)) + (int)CODE_SIGN + FIXED_ZERO);
}

#endif

// Less their zero.
INLINE float2 levels_of_pair(const PackedRun &run, int group, int pair) {
#if CODE_BITS == 8
    const unsigned bits =
        pick_bytes(run.words[2 * group], run.words[2 * group + 1], 0x10 + 0x22 * pair);
#else
    const unsigned bits = CODES_ARE_SHUFFLED
                              ? run.words[pair] >> 4 * group
                              : run.words[group * CODE_BITS / 4] >>
                                    (group * 8 * CODE_BITS % 32 + pair * 2 * CODE_BITS);
#endif
    float low = level_at<0>(bits);
    float high = level_at<(CODES_ARE_SHUFFLED ? 16 : CODE_BITS)>(bits);
    if constexpr (HAS_ZEROS) {
        low += run.scaling_of(group).terms[1];
        high += run.scaling_of(group).terms[1];
    }
    return HAS_HIGH_CODE_FIRST ? make_float2(high, low) : make_float2(low, high);
}

INLINE float scale_level(float level, const Scaling &scaling) {
    const float weight = __fmul_rn(level, scaling.terms[0]);
    return HAS_OFFSETS ? weight + scaling.terms[TERMS - 1] : weight;
}

INLINE float2 decode_pair(const PackedRun &run, int group, int pair) {
    const float2 levels = levels_of_pair(run, group, pair);
    const Scaling &scaling = run.scaling_of(group);
    return make_float2(scale_level(levels.x, scaling), scale_level(levels.y, scaling));
}

INLINE uint4 decode_chunk(const PackedRun &run, int chunk) {
    float weights[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i += 2) {
        const int code = chunk * CHUNK + i;
        const float2 pair = decode_pair(run, code / 8, code % 8 / 2);
        weights[i] = pair.x;
        weights[i + 1] = pair.y;
    }
    uint4 operands;
    store_chunk((char *)&operands, weights);
    return operands;
}

INLINE void decode_pairs(const PackedRun &run, int pair, unsigned (&weights)[4]) {
#pragma unroll
    for (int group = 0; group < 4; group++) {
        const float2 values = decode_pair(run, group, pair);
        weights[group] = pack_operands(values.x, values.y);
    }
}

#endif
