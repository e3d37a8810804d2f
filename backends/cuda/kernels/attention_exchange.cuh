// Merges the results that the SPLIT_K blocks of a cluster have for different keys. Each block
// finishes its share of every query's channels. The sums come with their own barrier, since a
// meeting of the cluster would also wait for each store to memory.

// Channels travel in pairs, and are stored in groups.
constexpr int GROUP_CHANNELS = RESULT_LANES < 2 ? 2 : RESULT_LANES;
constexpr int ALL_GROUPS = (WIDTH + GROUP_CHANNELS - 1) / GROUP_CHANNELS;
constexpr int OWN_GROUPS = (ALL_GROUPS + SPLIT_K - 1) / SPLIT_K;
constexpr int OWN_PAIRS = OWN_GROUPS * GROUP_CHANNELS / 2;

// What one block has for one query and another's channels.
struct Share {
    Sums2 weighted[OWN_PAIRS];
    Sums2 greatest_and_total;
};

struct Exchange {
    Share shares[TILE_QUERIES][SPLIT_K];
    unsigned long long arrival;
};

static_assert(EXCHANGE_OFFSET + sizeof(Exchange) <= NEWEST_OFFSET);

INLINE Exchange &exchange() {
    return *(Exchange *)(tile_memory + EXCHANGE_OFFSET);
}

// A block may be sent to only once it has started, and has its barrier.
INLINE void expect_partials(int query_count) {
    if (threadIdx.x == 0) {
        make_barrier(exchange().arrival, 1);
        arrive_expecting(exchange().arrival, query_count * SPLIT_K * sizeof(Share));
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    arrive_in_cluster();
    wait_in_cluster();
}

// Pairs past the last channel repeat it.
INLINE void exchange_partials(int query_count) {
    constexpr int PAIRS = SPLIT_K * OWN_PAIRS;
    for (unsigned item = threadIdx.x; item < query_count * PAIRS; item += THREADS) {
        const int query = item / PAIRS;
        const int pair = item % PAIRS;
        const Merged<2> merged =
            merge<KEY_WARPS, 2>(&partial(0, query), TILE_QUERIES, min(2 * pair, PADDED_WIDTH - 2));
        const OtherBlock owner(pair / OWN_PAIRS);
        Share &to = exchange().shares[query][blockIdx.z];
        owner.send(&to.weighted[pair % OWN_PAIRS], {{merged.weighted[0], merged.weighted[1]}},
                   exchange().arrival);
        if (pair % OWN_PAIRS == 0)
            owner.send(&to.greatest_and_total, {{merged.greatest, merged.total}},
                       exchange().arrival);
    }
    wait_for_phase(exchange().arrival, 0);
}

// A thread merges one channel, in the order of the blocks, and a group's first gathers its others.
INLINE void store_own_groups(const Kernel &kernel, const Work &work, int query_count) {
    constexpr int CHANNELS = 2 * OWN_PAIRS;
    static_assert(WARP % RESULT_LANES == 0);
    const int count = query_count * CHANNELS;
    for (int first = threadIdx.x / WARP * WARP; first < count; first += THREADS) {
        const int item = first + threadIdx.x % WARP;
        const int query = min(item / CHANNELS, query_count - 1);
        const int own = item % CHANNELS;
        const int channel = blockIdx.z * CHANNELS + own;
        const bool stores = item < count && channel < WIDTH && own % RESULT_LANES == 0;
        float sides[SIDE_INPUTS > 0 ? SIDE_INPUTS : 1];
        if (stores)
            kernel.fetch_side_inputs(work.batch, work.first_query + query, channel / RESULT_LANES,
                                     sides);
        const Share *shares = exchange().shares[query];
        float greatest = -infinity<float>();
#pragma unroll
        for (int block = 0; block < SPLIT_K; block++)
            greatest = fmaxf(greatest, shares[block].greatest_and_total.at[0]);
        float total = 0.0f;
        float weighted = 0.0f;
#pragma unroll
        for (int block = 0; block < SPLIT_K; block++) {
            const float rescale = weigh(shares[block].greatest_and_total.at[0], greatest);
            total = __fmaf_rn(rescale, shares[block].greatest_and_total.at[1], total);
            weighted = __fmaf_rn(rescale, shares[block].weighted[own / 2].at[own % 2], weighted);
        }
        weighted *= EMPTY_ROWS_ARE_ZERO && !(total > 0.0f) ? 0.0f : 1.0f / total;
        float group[RESULT_LANES];
#pragma unroll
        for (int lane = 0; lane < RESULT_LANES; lane++)
            group[lane] = __shfl_down_sync(WHOLE_WARP, weighted, lane);
        if (stores)
            kernel.store_results(work.batch, work.first_query + query, channel / RESULT_LANES,
                                 group, sides);
    }
}
