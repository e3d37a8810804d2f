// One step of attention: a warp's 16 queries meet WARP_KEYS keys, under an online softmax.

constexpr int TILE_QUERIES = 16 * QUERY_WARPS;
constexpr int TILE_KEYS = WARP_KEYS * KEY_WARPS;
constexpr int PADDED_DEPTH = (DEPTH + 15) / 16 * 16;
constexpr int PADDED_WIDTH = (WIDTH + 15) / 16 * 16;
constexpr float LOG2_E = 1.4426950408889634f;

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

typedef PaddedTile<PADDED_DEPTH> KeyTile;
typedef PaddedTile<PADDED_WIDTH> ValueTile;

constexpr int STAGE_BYTES = TILE_KEYS * (KeyTile::PITCH + ValueTile::PITCH);

INLINE KeyTile query_tile() {
    return KeyTile{tile_memory};
}

INLINE KeyTile key_tile(int stage) {
    return KeyTile{query_tile().at(TILE_QUERIES, 0) + stage * STAGE_BYTES};
}

INLINE ValueTile value_tile(int stage) {
    return ValueTile{key_tile(stage).at(TILE_KEYS, 0)};
}

// A block's queries, and its share of the keys.
struct Work {
    index_t batch;
    index_t first_query;
    index_t first_key;
    index_t end_key;
};

typedef float Scores[1][WARP_KEYS / 8][4];

// A lane's share of its two queries. `total` is not yet summed over the four lanes of a row.
struct Running {
    float greatest[2];
    float total[2];
    float weighted[PADDED_WIDTH / 8][4];
};

template <auto METHOD, int LANES, int LINES, class Tile>
INLINE void fetch_tile(const Kernel &kernel, Tile tile, index_t batch, index_t first_line,
                       index_t line_count, int length) {
    constexpr int CHUNKS = LINES * Tile::CHUNKS;
    constexpr int UNROLLED = LANES == DIRECT ? 16 : 2;
#pragma unroll UNROLLED
    for (int first = 0; first < CHUNKS; first += THREADS) {
        const unsigned item = first + threadIdx.x;
        const int line = item / Tile::CHUNKS;
        const int chunk = item % Tile::CHUNKS;
        if (CHUNKS % THREADS == 0 || item < CHUNKS)
            fetch_chunk<METHOD, LANES>(kernel, tile.at(line, chunk), batch, first_line + line,
                                       chunk, length, first_line + line < line_count);
    }
}

INLINE void fetch_keys(const Kernel &kernel, const Work &work, index_t first_key, int stage) {
    if (first_key < work.end_key) {
        fetch_tile<&Kernel::keys, KEYS_LANES, TILE_KEYS>(kernel, key_tile(stage), work.batch,
                                                         first_key, work.end_key, DEPTH);
        fetch_tile<&Kernel::values, VALUES_LANES, TILE_KEYS>(kernel, value_tile(stage), work.batch,
                                                             first_key, work.end_key, WIDTH);
    }
    commit_copies();
}

// exp(score - greatest), and 0 where both are -inf. Subtracting first keeps -3.4e38 finite.
INLINE float weigh(float score, float greatest) {
    const float shift = greatest == -infinity<float>() ? 0.0f : greatest;
    float weight;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(weight) : "f"((score - shift) * LOG2_E));
    return weight;
}

struct ScoreInputs {
    float at[WARP_KEYS / 8][4][SCORE_INPUTS > 0 ? SCORE_INPUTS : 1];
};

// Calls `visit(j, i, query, key, exists)` for each of this lane's scores. Surplus queries and keys
// repeat the last, so that nothing is read out of bounds.
template <bool HAS_SURPLUS_KEYS, class Visit>
INLINE void visit_scores(const Kernel &kernel, index_t first_query, index_t first_key,
                         Visit visit) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < WARP_KEYS / 8; j++) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const index_t query = min(first_query + lane / 4 + 8 * (i / 2), kernel.rows() - 1);
            const index_t key = first_key + 8 * j + 2 * (lane % 4) + i % 2;
            const bool exists = !HAS_SURPLUS_KEYS || key < kernel.key_count();
            visit(j, i, query, exists ? key : kernel.key_count() - 1, exists);
        }
    }
}

template <class Visit>
INLINE void for_each_score(const Kernel &kernel, index_t first_query, index_t first_key,
                           Visit visit) {
    if (first_key + WARP_KEYS <= kernel.key_count())
        visit_scores<false>(kernel, first_query, first_key, visit);
    else
        visit_scores<true>(kernel, first_query, first_key, visit);
}

INLINE void fetch_score_inputs(const Kernel &kernel, index_t batch, index_t first_query,
                               index_t first_key, ScoreInputs &inputs) {
    for_each_score(kernel, first_query, first_key,
                   [&](int j, int i, index_t query, index_t key, bool) {
                       kernel.fetch_score_inputs(batch, query, key, inputs.at[j][i]);
                   });
}

INLINE void finish_scores(const Kernel &kernel, index_t batch, index_t first_query,
                          index_t first_key, const ScoreInputs &inputs, Scores &scores) {
    for_each_score(kernel, first_query, first_key,
                   [&](int j, int i, index_t query, index_t key, bool exists) {
                       float &score = scores[0][j][i];
                       score = kernel.score(batch, query, key, score, inputs.at[j][i]);
                       score = exists ? score : -infinity<float>();
                   });
}

// Turns scores into weights, and rescales what has been summed under an earlier maximum.
INLINE void weigh_scores(Scores &scores, Running &running) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float greatest = running.greatest[half];
#pragma unroll
        for (int j = 0; j < WARP_KEYS / 8; j++)
            greatest = fmaxf(greatest, fmaxf(scores[0][j][2 * half], scores[0][j][2 * half + 1]));
        greatest = fmaxf(greatest, __shfl_xor_sync(~0u, greatest, 1));
        greatest = fmaxf(greatest, __shfl_xor_sync(~0u, greatest, 2));

        const float rescale = weigh(running.greatest[half], greatest);
        running.greatest[half] = greatest;
        running.total[half] *= rescale;
#pragma unroll
        for (int i = 2 * half; i < 2 * half + 2; i++) {
#pragma unroll
            for (int j = 0; j < PADDED_WIDTH / 8; j++)
                running.weighted[j][i] *= rescale;
#pragma unroll
            for (int j = 0; j < WARP_KEYS / 8; j++) {
                scores[0][j][i] = weigh(scores[0][j][i], greatest);
                running.total[half] += scores[0][j][i];
            }
        }
    }
}

#if OPERAND <= OPERAND_BF16

// Two fragments of sums are laid out just as one left operand of the tensor cores.
INLINE void add_values(const Scores &weights, ValueTile values, Running &running) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < WARP_KEYS / 8; j += 2) {
        const float(&low)[4] = weights[0][j];
        const float(&high)[4] = weights[0][j + 1];
        const unsigned left[4] = {pack_operands(low[0], low[1]), pack_operands(low[2], low[3]),
                                  pack_operands(high[0], high[1]), pack_operands(high[2], high[3])};
#pragma unroll
        for (int chunk = 0; chunk < ValueTile::CHUNKS; chunk += 2) {
            unsigned right[4];
            load_matrices_transposed(values.at(8 * j + lane % 16, chunk + lane / 16), right);
            multiply_fragment(running.weighted[chunk], left, right[0], right[1]);
            multiply_fragment(running.weighted[chunk + 1], left, right[2], right[3]);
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
