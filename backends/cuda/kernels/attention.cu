// Attention whose scores never reach memory. With few queries, KEY_WARPS warps share them and take
// different keys, and so do the SPLIT_K blocks of a cluster; their partial results are then merged.

INLINE int count_queries(const Kernel &kernel, const Work &work) {
    return min(kernel.rows() - work.first_query, (index_t)TILE_QUERIES);
}

INLINE void store_queries(const Kernel &kernel, const Work &work) {
#if IS_IN_CLUSTER
    exchange_partials(count_queries(kernel, work));
    store_own_groups(kernel, work, count_queries(kernel, work));
#else
    constexpr int ROW_GROUPS = WIDTH / RESULT_LANES;
    for (unsigned item = threadIdx.x; item / ROW_GROUPS < count_queries(kernel, work);
         item += THREADS) {
        const int query = item / ROW_GROUPS;
        store_merged<KEY_WARPS>(kernel, work.batch, work.first_query + query, item % ROW_GROUPS,
                                &partial(0, query), TILE_QUERIES);
    }
#endif
}

// A cache of keys and values comes from DRAM, and all but its newest rows are already there.
template <auto METHOD, int LANES, int LENGTH>
INLINE void prefetch_lines(const Kernel &kernel, const Work &work) {
    if constexpr (LANES == DIRECT) {
        constexpr int PIECES = (LENGTH / CHUNK + 3) / 4;
        const index_t first = work.first_key + (IS_DECODE ? 2 * TILE_KEYS : 0);
        const int lines = min(work.end_key - first, (index_t)(3 * TILE_KEYS));
#pragma unroll 1
        for (int item = threadIdx.x; item < lines * PIECES; item += THREADS) {
            bool is_present;
            const void *from =
                (kernel.*METHOD)(work.batch, first + item / PIECES, item % PIECES * 4, is_present);
            if (is_present)
                prefetch(from);
        }
    }
}

// Returns false for a block beyond the work that the current sizes leave.
INLINE bool find_work(const Kernel &kernel, Work &work) {
    const index_t tiles_down = ceil_div(kernel.rows(), TILE_QUERIES);
    const index_t tile = blockIdx.x;
    if (tile >= kernel.batches() * tiles_down)
        return false;
    work.batch = tile / tiles_down;

    // Under a causal mask the last queries take longest, so they start first.
    const index_t down = tile - work.batch * tiles_down;
    work.first_query = (LIMITS_KEYS ? tiles_down - 1 - down : down) * TILE_QUERIES;

    // Shares are whole steps, so only the last step of all has surplus keys.
    const index_t share = ceil_div(kernel.key_count(), SPLIT_K * WARP_KEYS) * WARP_KEYS;
    work.first_key = SPLIT_K > 1 ? (index_t)blockIdx.z * share : 0;
    work.end_key = min(work.first_key + share, kernel.key_count());
    return true;
}

// Waits for the inputs, and starts on the queries and the first keys.
INLINE void begin(const Kernel &kernel, const Work &work) {
#if IS_DECODE
#pragma unroll
    for (int stage = 0; stage < 2; stage++) {
#if HAS_PAGES
        PagedFetch early(kernel, work, work.first_key + stage * TILE_KEYS);
        early.start(stage);
        early.finish(stage);
#else
        fetch_keys(kernel, work, work.first_key + stage * TILE_KEYS, stage);
#endif
    }
    kernel.prefetch_constants();
    clear_fused_appends();
#endif
    if constexpr (READS_A_CACHE) {
        prefetch_lines<&Kernel::keys, KEYS_LANES, DEPTH>(kernel, work);
        prefetch_lines<&Kernel::values, VALUES_LANES, WIDTH>(kernel, work);
    }
#if IS_IN_CLUSTER
    expect_partials(count_queries(kernel, work));
#endif
    wait_for_inputs();
#if IS_DECODE
    if constexpr (!MAKES_QUERIES)
        fetch_queries(kernel, work);
    make_fused_appends(kernel, work.batch);
#elif HAS_PAGES
    PagedFetch first(kernel, work, work.first_key);
    first.start(0);
    fetch_queries(kernel, work);
    first.finish(0);
#else
    fetch_queries(kernel, work);
    fetch_keys(kernel, work, work.first_key, 0);
    fetch_keys(kernel, work, work.first_key + TILE_KEYS, 1);
#if USES_WARP_GROUPS
    if constexpr (CREWS > 1) {
        wait_for_copies<2>();
        publish_tiles();
        __syncthreads();
    }
#endif
#endif
}

// From this key on, the mask hides all from each of the block's queries.
INLINE index_t end_of_seen_keys(const Kernel &kernel, const Work &work) {
    index_t end = 0;
#pragma unroll
    for (int first = 0; first < TILE_QUERIES; first += WARP) {
        const index_t query = work.first_query + (first + threadIdx.x % WARP) % TILE_QUERIES;
        end = max(end, kernel.key_limit(work.batch, min(query, kernel.rows() - 1)));
    }
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        end = max(end, __shfl_xor_sync(WHOLE_WARP, end, distance));
    return min(__shfl_sync(WHOLE_WARP, end, 0), work.end_key);
}

ENTRY(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    Work work;
    if (!find_work(kernel, work)) {
        wait_for_inputs();
        return;
    }
    if constexpr (IS_DECODE)
        prefetch_shares(arguments.later_weights);
    begin(kernel, work);
#if IS_DECODE
    const index_t newest_key = kernel.newest_key(work.batch);
    const index_t newest_value = kernel.newest_value(work.batch);
#endif

    if constexpr (LIMITS_KEYS)
        work.end_key = end_of_seen_keys(kernel, work);

    const unsigned warp = warp_number();
    const int warp_query = warp % QUERY_WARPS * 16;
    const int key_warp = warp / QUERY_WARPS;
    const int warp_key = key_warp * WARP_KEYS;
    const index_t first_query = work.first_query + warp_query;
    Running running = {{-infinity<float>(), -infinity<float>()}};
#if HAS_WEIGHT
    Running softmax = running;
    if constexpr (!HAS_ONE_TILE)
        find_totals(kernel, work, warp_query, softmax);
    running.total[0] = running.total[1] = 0.25f; // in each of four lanes
#endif
    int stage = 0;
#pragma unroll 1
    for (index_t first_key = work.first_key; first_key < work.end_key; first_key += TILE_KEYS) {
        ScoreInputs inputs;
        fetch_score_inputs(kernel, work.batch, first_query, first_key + warp_key, inputs);
#if HAS_PAGES
        const bool has_next = IS_DECODE && first_key == work.first_key;
        PagedFetch next(kernel, work, has_next ? work.end_key : first_key + TILE_KEYS);
#endif
        if (!IS_DECODE && !HAS_PAGES && first_key == work.first_key)
            wait_for_copies<1>();
        else
            wait_for_copies<0>();
#if USES_WARP_GROUPS
        publish_tiles();
#endif
        wait_for_crew();
#if HAS_PAGES
        next.start(stage ^ 1);
#else
        if (!HAS_ONE_TILE && first_key > work.first_key)
            fetch_keys(kernel, work, first_key + TILE_KEYS, stage ^ 1);
#endif

        if (first_key + warp_key < work.end_key) {
#if IS_DECODE
            place_newest(key_tile(stage).from(warp_key), newest_key - first_key - warp_key,
                         newest_key_line());
            place_newest(value_tile(stage).from(warp_key), newest_value - first_key - warp_key,
                         newest_value_line());
#endif
            Scores scores = {};
            compute_scores(query_tile(), warp_query, key_tile(stage).from(warp_key), scores);
            finish_scores(kernel, work.batch, first_query, first_key + warp_key, inputs, scores);
#if HAS_WEIGHT
            round_weights(kernel, scores, softmax);
#else
            weigh_scores(scores, running);
#endif
            add_values(scores, value_tile(stage).from(warp_key), running);
        }
        stage ^= 1;
#if HAS_PAGES
        next.finish(stage);
#endif
        if constexpr (HAS_ONE_TILE)
            break;
    }
    wait_for_copies<0>();
    __syncthreads();
    share_partials(running, key_warp, warp_query);
    __syncthreads();
    store_queries(kernel, work);
}
