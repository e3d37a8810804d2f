// A matmul's main loop in which every warp both fetches and multiplies, one k-tile to a barrier.

INLINE void multiply_stage(int stage, Fragments &sums) {
    warp_product<LINE_CHUNKS>(SwizzledTile{left_k_tile(stage) + warp_row() * LINE_BYTES},
                              SwizzledTile{right_k_tile(stage) + warp_column() * LINE_BYTES}, sums);
}

#if GPU_ARCH < 80

// Copies wait, so there is one stage, and the SM's other blocks multiply while this one fetches.
template <class Meanwhile>
INLINE void multiply(const Kernel &kernel, const Place &place, Meanwhile meanwhile,
                     Fragments &sums) {
    RightProducer right(kernel, place);
    meanwhile();
#pragma unroll 1
    for (int k_tile = 0; k_tile < place.k_tile_count; k_tile++) {
        fetch_left(kernel, place, k_tile, 0);
        right.fetch(k_tile, 0);
        __syncthreads();
        multiply_stage(0, sums);
        __syncthreads();
    }
}

#else

constexpr int K_TILES_AHEAD = STAGES - 1;

// Calls `meanwhile` once its first fetches are under way.
template <class Meanwhile>
INLINE void multiply(const Kernel &kernel, const Place &place, Meanwhile meanwhile,
                     Fragments &sums) {
    RightProducer right(kernel, place);
    fetch_weights_early(place, right, K_TILES_AHEAD, [] { return false; });
    prefetch_weights(kernel, place, K_TILES_AHEAD);
    wait_for_inputs();
#pragma unroll 1
    for (int k_tile = 0; k_tile < K_TILES_AHEAD; k_tile++) {
        if (k_tile < place.k_tile_count)
            complete_k_tile(kernel, place, right, k_tile, true);
        commit_copies();
    }
    meanwhile();

    int stage = 0;
    int free_stage = K_TILES_AHEAD;
#pragma unroll 1
    for (int k_tile = 0; k_tile < place.k_tile_count; k_tile++) {
        wait_for_copies<K_TILES_AHEAD - 1>();
        __syncthreads();
        if (k_tile + K_TILES_AHEAD < place.k_tile_count) {
            fetch_left(kernel, place, k_tile + K_TILES_AHEAD, free_stage);
            right.fetch(k_tile + K_TILES_AHEAD, free_stage);
        }
        commit_copies();
        multiply_stage(stage, sums);
        free_stage = stage;
        stage = next_stage(stage);
    }
}

#endif
