// Merges the results that warps and blocks have for different keys, in a fixed order.

// A result for one query over some of the keys.
struct alignas(16) Partial {
    float weighted[PADDED_WIDTH];
    float greatest;
    float total;
    float padding[6];
};

// The warps' results take the place of the tiles once all keys are done.
INLINE Partial &partial(int key_warp, int query) {
    return ((Partial *)tile_memory)[key_warp * TILE_QUERIES + query];
}

INLINE void share_partials(const Running &running, int key_warp, int first_query) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < QUERY_HALVES; half++) {
        Partial &to = partial(key_warp, first_query + 8 * half + lane / 4);
        float total = running.total[half];
        total += __shfl_xor_sync(~0u, total, 1);
        total += __shfl_xor_sync(~0u, total, 2);
        if (lane % 4 == 0) {
            to.greatest = running.greatest[half];
            to.total = total;
        }
#pragma unroll
        for (int j = 0; j < PADDED_WIDTH / 8; j++) {
            const int first = 8 * j + 2 * (lane % 4);
            const Sums2 sums = {{running.weighted[j][2 * half], running.weighted[j][2 * half + 1]}};
#if CODE_BITS
            to.weighted[coded_channel(first)] = sums.at[0] / WEIGHT_GAIN;
            to.weighted[coded_channel(first + 1)] = sums.at[1] / WEIGHT_GAIN;
#else
            *(Sums2 *)&to.weighted[first] = sums;
#endif
        }
    }
}

template <int LANES> struct Merged {
    float weighted[LANES];
    float greatest;
    float total;
};

// Merges COUNT partial results that lie `stride` apart, for LANES channels from `first` on.
template <int COUNT, int LANES>
INLINE Merged<LANES> merge(const Partial *partials, int stride, int first) {
    constexpr int UNROLLED = COUNT > 8 ? 4 : COUNT; // long code that runs once is slow to fetch
    Merged<LANES> merged = {{}, -infinity<float>(), 0.0f};
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        merged.greatest = fmaxf(merged.greatest, partials[i * stride].greatest);
#pragma unroll UNROLLED
    for (int i = 0; i < COUNT; i++) {
        const Partial &from = partials[i * stride];
        const float rescale = COUNT == 1 ? 1.0f : weigh(from.greatest, merged.greatest);
        float weighted[LANES];
        load_sums<LANES>(from.weighted + first, weighted);
        merged.total = __fmaf_rn(rescale, from.total, merged.total);
#pragma unroll
        for (int lane = 0; lane < LANES; lane++)
            merged.weighted[lane] = __fmaf_rn(rescale, weighted[lane], merged.weighted[lane]);
    }
    return merged;
}

template <int COUNT>
INLINE void store_merged(const Kernel &kernel, index_t batch, index_t query, int group,
                         const Partial *partials, int stride) {
    float sides[SIDE_INPUTS > 0 ? SIDE_INPUTS : 1];
    kernel.fetch_side_inputs(batch, query, group, sides);
    Merged<RESULT_LANES> merged =
        merge<COUNT, RESULT_LANES>(partials, stride, group * RESULT_LANES);
    const bool is_zero = EMPTY_ROWS_ARE_ZERO && !(merged.total > 0.0f);
    const float inverse = is_zero ? 0.0f : 1.0f / merged.total;
#pragma unroll
    for (int lane = 0; lane < RESULT_LANES; lane++)
        merged.weighted[lane] *= inverse;
    kernel.store_results(batch, query, group, merged.weighted, sides);
}
