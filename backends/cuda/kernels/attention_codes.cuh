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

// With 0x64 above it a byte is the half 1024 + byte, so these are two codes of 0.
constexpr u32 ZERO_PAIR = (0x6400 + (1 << (CODE_BITS - 1))) * 0x10001;

// Weights take on the values' scales. This much more keeps them clear of underflow, and a scale is
// small enough to bear it.
constexpr float WEIGHT_GAIN = 1 << (CODE_BITS - 2);

// Code number `pair` of each half, above ZERO_PAIR.
INLINE u32 biased_pair(u32 word, int pair) {
    constexpr u32 MASK = ((1 << CODE_BITS) - 1) * 0x10001;
    u32 halves;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" // (a & b) ^ c
        : "=r"(halves)
        : "r"(word >> CODE_BITS * pair), "n"(MASK), "n"(ZERO_PAIR));
    return halves;
}

INLINE u32 unpack_pair(u32 word, int pair) {
    u32 halves;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(biased_pair(word, pair)), "r"(ZERO_PAIR));
    return halves;
}

INLINE void shuffle_queries(QueryTile from, QueryTile to) {
    for (int item = threadIdx.x; item < 8 * QUERY_HALVES * DEPTH; item += THREADS)
        ((u16 *)to.at(item / DEPTH, 0))[item % DEPTH] =
            ((const u16 *)from.at(item / DEPTH, 0))[coded_channel(item % DEPTH)];
}

// What the bias of the codes adds to any score of this lane's two queries.
struct ScoreBias {
    float at[4] = {};

    INLINE ScoreBias(QueryTile queries) {
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int chunk = 0; chunk < QueryTile::CHUNKS; chunk += 2)
            multiply_fragment(at, load_operands(queries.at(lane % 16, chunk + lane / 16)).whole,
                              ZERO_PAIR, ZERO_PAIR);
    }
};

// Lane `first_lane + n` has the scale of line n. This gives each score that of its own line.
INLINE void scale_by_line(Scores &scores, float scale, int first_lane) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int line = i / 2 * 8 + 2 * (threadIdx.x % 4) + i % 2;
        const float own = __shfl_sync(WHOLE_WARP, scale, first_lane + line);
#pragma unroll
        for (int half = 0; half < QUERY_HALVES; half++)
            scores[0][i / 2][2 * half + i % 2] *= own;
    }
}

INLINE void compute_coded_scores(QueryTile shuffled_queries, const ScoreBias &bias, KeyCodes keys,
                                 Scores &scores) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < 8; i++)
        scores[0][i / 4][i % 4] = -bias.at[i & 2];
#pragma unroll
    for (int chunk = 0; chunk < KeyCodes::CHUNKS; chunk += 2) {
        u32 words[4];
        load_matrices(shared_address(keys.at(lane % 16, lane / 16) + chunk * CHUNK_BYTES), words);
#pragma unroll
        for (int step = 0; step < 2 * HALF_CODES; step += 2) {
            const Operands queries = load_operands(shuffled_queries.at(lane % 16, lane / 16) +
                                                   (chunk * HALF_CODES + step) * CHUNK_BYTES);
#pragma unroll
            for (int j = 0; j < 2; j++) {
                const u32 word = words[step / HALF_CODES * 2 + j];
                multiply_fragment(scores[0][j], queries.whole, biased_pair(word, step % HALF_CODES),
                                  biased_pair(word, step % HALF_CODES + 1));
            }
        }
    }
}

INLINE void add_coded_values(const Scores &weights, ValueCodes values, Running &running) {
    const int lane = threadIdx.x % WARP;
    const Operands left = pack_weights(weights[0][0], weights[0][1]);
#pragma unroll
    for (int chunk = 0; chunk < ValueCodes::CHUNKS; chunk += 2) {
        u32 words[4];
        load_matrices_transposed(values.at(lane % 16, lane / 16) + chunk * CHUNK_BYTES, words);
#pragma unroll
        for (int i = 0; i < 2 * HALF_CODES; i++)
            multiply_fragment(running.weighted[chunk * HALF_CODES + i], left.whole,
                              unpack_pair(words[i / HALF_CODES * 2], i % HALF_CODES),
                              unpack_pair(words[i / HALF_CODES * 2 + 1], i % HALF_CODES));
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
