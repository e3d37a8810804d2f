// Attention's two products, by each warp on its own.

// The spare chunk keeps eight lines in different banks.
template <int ELEMENTS> struct PaddedTile {
    static constexpr int CHUNKS = ELEMENTS / CHUNK;
    static constexpr int PITCH = (CHUNKS + 1) * CHUNK_BYTES;
    char *start;

    INLINE char *at(int line, int chunk) const {
        return start + line * PITCH + chunk * CHUNK_BYTES;
    }

    INLINE PaddedTile from(int line) const {
        return PaddedTile{at(line, 0)};
    }
};

typedef PaddedTile<PADDED_DEPTH> QueryTile;
typedef PaddedTile<PADDED_DEPTH> KeyTile;
typedef PaddedTile<PADDED_WIDTH> ValueTile;

INLINE void compute_scores(QueryTile queries, int warp_query, KeyTile keys, Scores &scores) {
    warp_product<KeyTile::CHUNKS>(queries.from(warp_query), keys, scores);
}

#if OPERAND <= OPERAND_BF16

// Two fragments of sums are laid out just as one left operand of the tensor cores.
INLINE Operands pack_weights(const float (&low)[4], const float (&high)[4]) {
    return Operands{{pack_operands(low[0], low[1]), pack_operands(low[2], low[3]),
                     pack_operands(high[0], high[1]), pack_operands(high[2], high[3])}};
}

INLINE void add_values(const Scores &weights, ValueTile values, Running &running) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < WARP_KEYS / 8; j += 2) {
        const Operands left = pack_weights(weights[0][j], weights[0][j + 1]);
#pragma unroll
        for (int chunk = 0; chunk < ValueTile::CHUNKS; chunk += 2) {
            unsigned right[4];
            load_matrices_transposed(values.at(8 * j + lane % 16, chunk + lane / 16), right);
            multiply_fragment(running.weighted[chunk], left.whole, right[0], right[1]);
            multiply_fragment(running.weighted[chunk + 1], left.whole, right[2], right[3]);
        }
    }
}

#elif OPERAND == OPERAND_F32

// The four lanes of a query hand each other their keys' weights.
INLINE void add_values(const Scores &weights, ValueTile values, Running &running) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < WARP_KEYS / 8; j++) {
#pragma unroll 1
        for (int owner = 0; owner < 4; owner++) {
#pragma unroll
            for (int key = 0; key < 2; key++) {
                const float upper = __shfl_sync(WHOLE_WARP, weights[0][j][key], owner, 4);
                const float lower = __shfl_sync(WHOLE_WARP, weights[0][j][2 + key], owner, 4);
                const float2 *line = (const float2 *)values.at(8 * j + 2 * owner + key, 0);
#pragma unroll
                for (int across = 0; across < PADDED_WIDTH / 8; across++) {
                    const float2 value = line[4 * across + lane % 4];
                    float(&sums)[4] = running.weighted[across];
                    sums[0] = multiply_add(upper, value.x, sums[0]);
                    sums[1] = multiply_add(upper, value.y, sums[1]);
                    sums[2] = multiply_add(lower, value.x, sums[2]);
                    sums[3] = multiply_add(lower, value.y, sums[3]);
                }
            }
        }
    }
}

#else

// A lane holds keys 2t and 2t + 1 where the tensor cores expect t and t + 4. The order of a sum is
// free, so the values are simply read in the same order.
INLINE void add_values(const Scores &weights, ValueTile values, Running &running) {
    const int lane = threadIdx.x % 32;
    float part[PADDED_WIDTH / 8][4] = {};
#pragma unroll
    for (int j = 0; j < WARP_KEYS / 8; j++) {
        const float(&held)[4] = weights[0][j];
        const float *even = (const float *)values.at(8 * j + 2 * (lane % 4), 0) + lane / 4;
        const float *odd = (const float *)values.at(8 * j + 2 * (lane % 4) + 1, 0) + lane / 4;
        const Operands left = make_operands(held[0], held[2], held[1], held[3]);
#pragma unroll
        for (int across = 0; across < PADDED_WIDTH / 8; across += 2) {
            const Operands right = make_operands(even[8 * across], odd[8 * across],
                                                 even[8 * across + 8], odd[8 * across + 8]);
            multiply_operands(part[across], left, right, 0);
            multiply_operands(part[across + 1], left, right, 2);
        }
    }
#pragma unroll
    for (int i = 0; i < PADDED_WIDTH / 2; i++)
        running.weighted[i / 4][i % 4] += part[i / 4][i % 4];
}

#endif
