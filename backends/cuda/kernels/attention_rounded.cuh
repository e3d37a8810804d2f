// Attention whose weights are a function of the finished softmax, as where they are quantised. Each
// warp sees all keys. If those are more than a tile, a first pass finds the softmax's totals.

static_assert(KEY_WARPS == 1 && SPLIT_K == 1);

// Expects the first two tiles of keys to have been asked for, and asks for them again.
INLINE void find_totals(const Kernel &kernel, const Work &work, int warp_query, Running &softmax) {
    const index_t first_query = work.first_query + warp_query;
    int stage = 0;
#pragma unroll 1
    for (index_t first_key = 0; first_key < work.end_key; first_key += TILE_KEYS) {
        ScoreInputs inputs;
        fetch_score_inputs(kernel, work.batch, first_query, first_key, inputs);
        wait_for_copies<0>();
        __syncthreads();
        if (first_key > 0)
            fetch_keys(kernel, work, first_key + TILE_KEYS, stage ^ 1);
        Scores scores = {};
        compute_scores(query_tile(), warp_query, key_tile(stage), scores);
        finish_scores(kernel, work.batch, first_query, first_key, inputs, scores);
        weigh_scores(scores, softmax);
        stage ^= 1;
    }
    __syncthreads();
    fetch_keys(kernel, work, 0, 0);
    fetch_keys(kernel, work, TILE_KEYS, 1);
}

// Surplus keys have values of 0, so their weights do not matter.
INLINE void round_weights(const Kernel &kernel, Scores &scores, Running &softmax) {
    if constexpr (HAS_ONE_TILE)
        weigh_scores(scores, softmax);
#pragma unroll
    for (int half = 0; half < QUERY_HALVES; half++) {
        float total = softmax.total[half];
        total += __shfl_xor_sync(WHOLE_WARP, total, 1);
        total += __shfl_xor_sync(WHOLE_WARP, total, 2);
        const float inverse = EMPTY_ROWS_ARE_ZERO && !(total > 0.0f) ? 0.0f : 1.0f / total;
#pragma unroll
        for (int i = 0; i < WARP_KEYS / 4; i++) {
            float &score = scores[0][i / 2][2 * half + i % 2];
            score = HAS_ONE_TILE ? score : weigh(score, softmax.greatest[half]);
            score = kernel.weight(score * inverse);
        }
    }
}
