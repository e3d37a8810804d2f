// Attention of at most 16 queries on a long or coded cache, whose time is that of reading the
// cache. The warps of SPLIT_K blocks take turns along the keys. Each block leaves its result in the
// scratch memory, and the last to do so merges them all.

constexpr int ROW_GROUPS = WIDTH / RESULT_LANES;

// A counter for each batch, which is zero between launches, and then the blocks' results.
struct Exchange {
    u32 *arrivals;
    Partial *partials;

    INLINE Exchange(const Arguments &arguments, index_t batch) {
        char *scratch = (char *)arguments.buffers[SCRATCH_SLOT];
        arrivals = (u32 *)scratch + batch;
        partials = (Partial *)(scratch + COUNTER_BYTES) + batch * SPLIT_K * QUERY_COUNT;
    }
};

INLINE QueryTile shuffled_query_tile() {
    return query_tile().from(TILE_QUERIES);
}

// What the scores of a slot's keys read. They are fetched a slot ahead, so as not to follow copies.
struct SlotInputs {
    ScoreInputs halves[CODE_BITS ? 2 : 1];

    INLINE SlotInputs(const Kernel &kernel, index_t batch, Slot slot) {
        const index_t first_key = (index_t)slot.label().first_key;
#pragma unroll
        for (int half = 0; half < (CODE_BITS ? 2 : 1); half++)
            fetch_score_inputs(kernel, batch, 0, first_key + half * WARP_KEYS, halves[half]);
    }
};

// Turns the scores of the 16 keys from `first_key` on into weights; those not in `lines` get none.
INLINE void weigh_lines(const Kernel &kernel, index_t batch, index_t first_key, u32 lines,
                        const ScoreInputs &inputs, Scores &scores, Running &running) {
    finish_scores(kernel, batch, 0, first_key, inputs, scores);
    const u32 own_lines = lines >> 2 * (threadIdx.x % 4);
#pragma unroll
    for (int i = 0; i < 8 && CODE_BITS; i++)
        if (!(own_lines >> (i / 4 * 8 + i % 2) & 1))
            scores[0][i / 4][i % 4] = -infinity<float>();
    weigh_scores(scores, running);
}

INLINE void attend_to_exact(const Kernel &kernel, index_t batch, Slot slot, SlotLabel label,
                            const ScoreInputs &inputs, Running &running) {
    const index_t first_key = (index_t)label.first_key;
#if IS_DECODE
    place_newest(slot.keys(), kernel.newest_key(batch) - first_key, newest_key_line());
    place_newest(slot.values(), kernel.newest_value(batch) - first_key, newest_value_line());
#endif
    Scores scores = {};
    compute_scores(query_tile(), 0, slot.keys(), scores);
    weigh_lines(kernel, batch, first_key, label.lines, inputs, scores, running);
#if CODE_BITS
    scale_by_line(scores, WEIGHT_GAIN, 0);
    add_shuffled_values(scores, slot.values(), running);
#else
    add_values(scores, slot.values(), running);
#endif
}

#if CODE_BITS
INLINE void attend_to_codes(const Kernel &kernel, index_t batch, Slot slot, SlotLabel label,
                            const SlotInputs &inputs, const ScoreBias &bias, Running &running) {
    const float key_scale = slot.scales()[0].own();
    const float value_scale = slot.scales()[1].own() * WEIGHT_GAIN;
    Scores scores[2];
#pragma unroll
    for (int half = 0; half < 2; half++)
        compute_coded_scores(shuffled_query_tile(), bias, slot.key_codes().from(half * WARP_KEYS),
                             scores[half]);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int first = half * WARP_KEYS;
        scale_by_line(scores[half], key_scale, first);
        weigh_lines(kernel, batch, (index_t)label.first_key + first, label.lines >> first,
                    inputs.halves[half], scores[half], running);
        scale_by_line(scores[half], value_scale, first);
        add_coded_values(scores[half], slot.value_codes().from(first), running);
    }
}
#endif

// Of the keys that any query sees. Starting at the first keeps spans inside pages.
INLINE Span first_span(const Kernel &kernel, index_t batch) {
    index_t start = kernel.key_start(batch, 0);
    index_t end = kernel.key_limit(batch, 0);
#pragma unroll
    for (int query = 1; query < QUERY_COUNT; query++) {
        start = min(start, kernel.key_start(batch, query));
        end = max(end, kernel.key_limit(batch, query));
    }
    return Span(kernel, batch, start + (index_t)(warp_number() * SPLIT_K + blockIdx.z) * WARP, end);
}

INLINE Span fill_ring(const Kernel &kernel, index_t batch) {
    Span span = first_span(kernel, batch);
#pragma unroll 1
    for (int stage = 0; stage < STAGES; stage++)
        fill_slot(kernel, batch, span, Slot(warp_number(), stage));
    return span;
}

// Waits for the inputs, and leaves the queries ready and the ring filling.
INLINE Span begin(const Kernel &kernel, const Work &work) {
#if IS_DECODE
    const Span span = fill_ring(kernel, work.batch);
    kernel.prefetch_constants();
    clear_fused_appends();
    wait_for_inputs();
    if constexpr (!MAKES_QUERIES)
        fetch_queries(kernel, work);
    make_fused_appends(kernel, work.batch);
    if constexpr (!MAKES_QUERIES)
        wait_for_copies<0>();
#else
    wait_for_inputs();
    fetch_queries(kernel, work);
    const Span span = fill_ring(kernel, work.batch);
    wait_for_copies<STAGES>();
#endif
    __syncthreads();
#if CODE_BITS
    shuffle_queries(query_tile(), shuffled_query_tile());
    __syncthreads();
#endif
    return span;
}

// Returns whether this block was the last, in which case shared memory has all blocks' results.
INLINE bool exchange_partials(const Exchange &exchange) {
    constexpr int PAIRS = PADDED_WIDTH / 2;
    for (int item = threadIdx.x; item < QUERY_COUNT * PAIRS; item += THREADS) {
        const int query = item / PAIRS;
        const int first = item % PAIRS * 2;
        const Merged<2> merged = merge<KEY_WARPS, 2>(&partial(0, query), TILE_QUERIES, first);
        Partial &to = exchange.partials[query * SPLIT_K + blockIdx.z];
        *(Sums2 *)&to.weighted[first] = Sums2{{merged.weighted[0], merged.weighted[1]}};
        if (first == 0)
            *(Sums4 *)&to.greatest = Sums4{{merged.greatest, merged.total}};
    }
    __syncthreads();
    u32 earlier = 0;
    if (threadIdx.x == 0)
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(earlier)
                     : "l"(exchange.arrivals), "r"(SPLIT_K - 1)
                     : "memory");
    if (!__syncthreads_or(earlier == SPLIT_K - 1))
        return false;
    for (int offset = threadIdx.x * CHUNK_BYTES; offset < SPLIT_K * QUERY_COUNT * sizeof(Partial);
         offset += THREADS * CHUNK_BYTES)
        copy_chunk(tile_memory + offset, (const char *)exchange.partials + offset, true);
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
    return true;
}

INLINE void store_queries(const Kernel &kernel, index_t batch) {
    for (int item = threadIdx.x; item < QUERY_COUNT * ROW_GROUPS; item += THREADS) {
        const int query = item / ROW_GROUPS;
        const int group = item % ROW_GROUPS;
        if constexpr (SPLIT_K > 1)
            store_merged<SPLIT_K>(kernel, batch, query, group, &partial(0, query * SPLIT_K), 1);
        else
            store_merged<KEY_WARPS>(kernel, batch, query, group, &partial(0, query), TILE_QUERIES);
    }
}

KERNEL_ENTRY(1)(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    const Work work = {(index_t)blockIdx.x};
    if (work.batch >= kernel.batches()) {
        wait_for_inputs();
        return;
    }
    Span span = begin(kernel, work);
    Running running = {{-infinity<float>(), -infinity<float>()}};
#if CODE_BITS
    const ScoreBias bias(shuffled_query_tile());
#endif
    const int warp = warp_number();
    SlotInputs inputs(kernel, work.batch, Slot(warp, 0));
#pragma unroll 1
    for (int stage = 0;;) {
        wait_for_copies<STAGES - 1>();
        __syncwarp();
        const Slot slot(warp, stage);
        const SlotLabel label = slot.label();
        if (__all_sync(WHOLE_WARP, label.lines == 0)) // a vote tells the compiler that lanes agree
            break;
#if CODE_BITS
        if (__all_sync(WHOLE_WARP, label.is_coded))
            attend_to_codes(kernel, work.batch, slot, label, inputs, bias, running);
        else
#endif
            attend_to_exact(kernel, work.batch, slot, label, inputs.halves[0], running);
        __syncwarp();
        stage = (stage + 1) % STAGES;
        inputs = SlotInputs(kernel, work.batch, Slot(warp, stage));
        fill_slot(kernel, work.batch, span, slot);
    }
    __syncthreads();
    share_partials(running, warp, 0);
    __syncthreads();
    if (SPLIT_K == 1 || exchange_partials(Exchange(arguments, work.batch)))
        store_queries(kernel, work.batch);
}
