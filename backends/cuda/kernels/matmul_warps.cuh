// A matmul's main loop in which every warp both fetches and multiplies, one slab to a barrier.

constexpr int SLABS_AHEAD = STAGES - 1;

// Calls `meanwhile` once its first fetches are under way.
template <class Meanwhile>
INLINE void multiply(const Kernel &kernel, const Place &place, Meanwhile meanwhile,
                     Fragments &sums) {
    RightFetcher right(kernel, place);
    fetch_weights_early(place, right, SLABS_AHEAD, [] { return false; });
    prefetch_weights(kernel, place, SLABS_AHEAD);
    wait_for_inputs();
#pragma unroll 1
    for (int slab = 0; slab < SLABS_AHEAD; slab++) {
        if (slab < place.slab_count)
            complete_slab(kernel, place, right, slab, true);
        commit_copies();
    }
    meanwhile();

    const int left_offset = warp_row() * LINE_BYTES;
    const int right_offset = warp_column() * LINE_BYTES;
    int stage = 0;
    int free_stage = SLABS_AHEAD;
#pragma unroll 1
    for (int slab = 0; slab < place.slab_count; slab++) {
        wait_for_copies<SLABS_AHEAD - 1>();
        __syncthreads();
        if (slab + SLABS_AHEAD < place.slab_count) {
            fetch_left(kernel, place, slab + SLABS_AHEAD, free_stage);
            right.fetch(slab + SLABS_AHEAD, free_stage);
        }
        commit_copies();
        warp_product<LINE_CHUNKS>(SwizzledTile{left_slab(stage) + left_offset},
                                  SwizzledTile{right_slab(stage) + right_offset}, sums);
        free_stage = stage;
        stage = next_stage(stage);
    }
}
