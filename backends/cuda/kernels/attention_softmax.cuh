// One step of attention: a warp's 16 queries meet WARP_KEYS keys, under an online softmax.
// QUERY_HALVES is 1 where there are never more than 8 queries.

constexpr int TILE_QUERIES = 16 * QUERY_WARPS;
constexpr int TILE_KEYS = WARP_KEYS * KEY_WARPS;
constexpr float LOG2_E = 1.4426950408889634f;

typedef float Scores[1][WARP_KEYS / 8][4];

// A lane's share of its two queries. `total` is not yet summed over the four lanes of a row.
struct Running {
    float greatest[2];
    float total[2];
    float weighted[PADDED_WIDTH / 8][4];
};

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
    for (int j = 0; j < WARP_KEYS / 8 && QUERY_HALVES == 1; j++)
        scores[0][j][2] = scores[0][j][3] = 0.0f;
#pragma unroll
    for (int half = 0; half < QUERY_HALVES; half++) {
        float greatest = running.greatest[half];
#pragma unroll
        for (int j = 0; j < WARP_KEYS / 8; j++)
            greatest = fmaxf(greatest, fmaxf(scores[0][j][2 * half], scores[0][j][2 * half + 1]));
        greatest = fmaxf(greatest, __shfl_xor_sync(~0u, greatest, 1));
        greatest = fmaxf(greatest, __shfl_xor_sync(~0u, greatest, 2));

        const float rescale = weigh(running.greatest[half], greatest);
        running.greatest[half] = greatest;
        running.total[half] *= rescale;
        if (!STREAMS || __any_sync(~0u, rescale != 1.0f)) {
#pragma unroll
            for (int j = 0; j < PADDED_WIDTH / 4; j++)
                running.weighted[j / 2][2 * half + j % 2] *= rescale;
        }
#pragma unroll
        for (int i = 2 * half; i < 2 * half + 2; i++) {
#pragma unroll
            for (int j = 0; j < WARP_KEYS / 8; j++) {
                scores[0][j][i] = weigh(scores[0][j][i], greatest);
                running.total[half] += scores[0][j][i];
            }
        }
    }
}
