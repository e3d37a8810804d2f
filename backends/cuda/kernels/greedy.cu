// A greedy choice, as in non-maximum suppression. A block takes a row's candidates 32 at a time,
// one in each lane. Its warps share the comparisons with those that were chosen earlier.

constexpr int WARPS = THREADS / WARP;
static_assert(WARPS == WARP, "each warp also finds the conflicts of one candidate");

// `foes` are the earlier lanes that this one has a conflict with. Lane k is settled after k rounds
// at the latest, and as a rule all are after two or three.
INLINE u32 choose_among(u32 unbeaten, u32 foes) {
    u32 chosen = unbeaten;
    for (u32 before = 0; chosen != before;) {
        before = chosen;
        chosen = unbeaten & __ballot_sync(WHOLE_WARP, (foes & before) == 0);
    }
    return chosen;
}

INLINE void choose_in_row(const Kernel &kernel, index_t row) {
    __shared__ u32 beaten[WARPS];
    __shared__ u32 foes[WARP];
    const int lane = threadIdx.x % WARP;
    const int warp = threadIdx.x / WARP;
    const index_t last = kernel.columns() - 1;
    const index_t limit = kernel.limit(row);
    index_t count = 0;
    for (index_t start = 0; start <= last && count < limit; start += WARP) {
        const index_t own = min(start + lane, last);
        const u32 candidates =
            __ballot_sync(WHOLE_WARP, start + lane <= last && kernel.is_candidate(row, own));
        if (candidates == 0)
            break;
        const bool is_foe = lane < warp && kernel.conflicts(row, min(start + warp, last), own);
        bool is_beaten = false;
#pragma unroll 4
        for (index_t place = warp; place < count; place += WARPS)
            is_beaten |= kernel.conflicts(row, own, kernel.chosen(row, place));
        const u32 found_foes = __ballot_sync(WHOLE_WARP, is_foe);
        const u32 found_beaten = __ballot_sync(WHOLE_WARP, is_beaten);
        if (lane == 0) {
            foes[warp] = found_foes;
            beaten[warp] = found_beaten;
        }
        __syncthreads();
        u32 all_beaten = beaten[lane];
#pragma unroll
        for (int distance = WARP / 2; distance > 0; distance /= 2)
            all_beaten |= __shfl_xor_sync(WHOLE_WARP, all_beaten, distance);
        const u32 chosen = choose_among(candidates & ~all_beaten, foes[lane]);
        const index_t place = count + __popc(chosen & ((1u << lane) - 1));
        if (warp == 0 && (chosen >> lane & 1) && place < limit)
            kernel.finish(row, place, (i32)own);
        count = min(count + __popc(chosen), limit);
        __syncthreads();
    }
    for (index_t place = count + threadIdx.x; place <= last; place += THREADS)
        kernel.finish(row, place, -1);
}

ENTRY(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    wait_for_inputs();
    for_each_block(kernel.rows(), [&](index_t row) { choose_in_row(kernel, row); });
}
