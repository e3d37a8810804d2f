// Attention's two products on float16 lines that lie in shared memory as codes of CODE_BITS bits.
// Each word is unpacked in the register that the tensor cores read. That shuffles the channels, so
// the queries are shuffled alike before, and the sums are put back in order at the end.

constexpr int HALF_CODES = 16 / CODE_BITS; // in half of a word
constexpr int CHUNK_CODES = 8 * HALF_CODES;

typedef PaddedTile<DEPTH / HALF_CODES> KeyCodes;
typedef PaddedTile<WIDTH / HALF_CODES> ValueCodes;

// The channel that the tensor cores see in this place.
INLINE int coded_channel(int place) {
    const int within = place % CHUNK_CODES;
    return place - within + within % 8 * HALF_CODES + within / 8;
}

// Code number `pair` of each half. With 0x64 above it, a byte is the half 1024 + byte.
INLINE u32 unpack_pair(u32 word, int pair, u32 scales) {
    constexpr u32 MASK = ((1 << CODE_BITS) - 1) * 0x10001;
    constexpr u32 ZEROS = (0x6400 + (1 << (CODE_BITS - 1))) * 0x10001;
    u32 halves;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" // (a & b) ^ c
        : "=r"(halves)
        : "r"(word >> CODE_BITS * pair), "n"(MASK), "n"(ZEROS));
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(ZEROS));
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(scales));
    return halves;
}

INLINE void shuffle_queries(QueryTile from, QueryTile to) {
    for (int item = threadIdx.x; item < TILE_QUERIES * DEPTH; item += THREADS)
        ((u16 *)to.at(item / DEPTH, 0))[item % DEPTH] =
            ((const u16 *)from.at(item / DEPTH, 0))[coded_channel(item % DEPTH)];
}

// Lane `first_lane + n` has the scale of line n in the low half of `scale`.
INLINE void compute_coded_scores(QueryTile shuffled_queries, KeyCodes keys, u32 scale,
                                 int first_lane, Scores &scores) {
    const int lane = threadIdx.x % WARP;
    u32 scales[2];
#pragma unroll
    for (int j = 0; j < 2; j++)
        scales[j] = __shfl_sync(WHOLE_WARP, scale, first_lane + 8 * j + lane / 4) * 0x10001;
#pragma unroll
    for (int chunk = 0; chunk < KeyCodes::CHUNKS; chunk += 2) {
        u32 words[4];
        load_matrices(keys.at(lane % 16, chunk + lane / 16), words);
#pragma unroll
        for (int step = 0; step < 2 * HALF_CODES; step += 2) {
            const Operands queries = load_operands(
                shuffled_queries.at(lane % 16, chunk * HALF_CODES + step + lane / 16));
#pragma unroll
            for (int j = 0; j < 2; j++) {
                const u32 word = words[step / HALF_CODES * 2 + j];
                multiply_fragment(scores[0][j], queries.whole,
                                  unpack_pair(word, step % HALF_CODES, scales[j]),
                                  unpack_pair(word, step % HALF_CODES + 1, scales[j]));
            }
        }
    }
}

INLINE void add_coded_values(const Scores &weights, ValueCodes values, u32 scale, int first_lane,
                             Running &running) {
    const int lane = threadIdx.x % WARP;
    const Operands left = pack_weights(weights[0][0], weights[0][1]);
    const u32 with_next = scale | __shfl_down_sync(WHOLE_WARP, scale, 1) << 16;
    const u32 low = __shfl_sync(WHOLE_WARP, with_next, first_lane + 2 * (lane % 4));
    const u32 high = __shfl_sync(WHOLE_WARP, with_next, first_lane + 2 * (lane % 4) + 8);
#pragma unroll
    for (int chunk = 0; chunk < ValueCodes::CHUNKS; chunk += 2) {
        u32 words[4];
        load_matrices_transposed(values.at(lane % 16, chunk + lane / 16), words);
#pragma unroll
        for (int i = 0; i < 2 * HALF_CODES; i++)
            multiply_fragment(running.weighted[chunk * HALF_CODES + i], left.whole,
                              unpack_pair(words[i / HALF_CODES * 2], i % HALF_CODES, low),
                              unpack_pair(words[i / HALF_CODES * 2 + 1], i % HALF_CODES, high));
    }
}

// Exact values, into sums whose channels are shuffled.
INLINE void add_shuffled_values(const Scores &weights, ValueTile values, Running &running) {
    const int lane = threadIdx.x % WARP;
    const Operands left = pack_weights(weights[0][0], weights[0][1]);
#pragma unroll
    for (int j = 0; j < WIDTH / 8; j++) {
        const int channel = coded_channel(8 * j) + lane / 4 * HALF_CODES;
        u32 right[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const ValueTile lines = values.from(8 * i + 2 * (lane % 4));
            right[i] = ((const u16 *)lines.at(0, 0))[channel] |
                       (u32)((const u16 *)lines.at(1, 0))[channel] << 16;
        }
        multiply_fragment(running.weighted[j], left.whole, right[0], right[1]);
    }
}
