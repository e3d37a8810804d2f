// A matmul by quantised weights, which are decoded in registers on their way to the tensor cores. A
// block has one tile, or a cluster shares its depth. mixed_tiles.cuh has the layouts.

// Tiles go down a band of BAND_TILES before they go across, so that those in progress share their
// operands in the L2 cache. Returns false beyond the last.
INLINE bool find_place(const Kernel &kernel, index_t tile, Place &place) {
    const index_t down = ceil_div(kernel.rows(), TILE_ROWS);
    const index_t across = ceil_div(kernel.columns(), TILE_COLUMNS);
    if (tile >= kernel.batches() * down * across)
        return false;
    place.batch = HAS_BATCHES ? plain_div(tile, down * across) : 0;
    tile -= place.batch * down * across;
    const index_t first = plain_div(tile, across * BAND_TILES) * BAND_TILES;
    const index_t height = BAND_TILES == 1 ? 1 : min(down - first, (index_t)BAND_TILES);
    tile -= first * across;
    place.row = (first + plain_mod(tile, height)) * TILE_ROWS;
    place.column = plain_div(tile, height) * TILE_COLUMNS;

    constexpr int TURNS = (DEPTH - 1) / (LINE_ELEMENTS * WARPS_DEEP) + 1;
    share_depth(place, ceil_div(DEPTH, STAGE_DEPTH), STAGE_K_TILES);
    place.k_tile_count = min(place.k_tile_count, TURNS * WARPS_DEEP - (int)place.first_k_tile);
    return true;
}

INLINE void send_sums(const Kernel &kernel, const Place &place, const Fragments &sums) {
    const int part = place.part * WARPS_DEEP + warp_depth();
    const unsigned column = pair_column(threadIdx.x % WARP / 4);
    const bool is_swapped = swap_sides(column) != column;
#pragma unroll
    for (int i = 0; i < TILE_ROWS / 4; i++) {
        send_row(kernel, place, part, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, [&](auto send) {
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) {
                const float upper = sums[strip][i / 2][i % 2];
                const float lower = sums[strip][i / 2][2 + i % 2];
                send(column + 16 * strip,
                     Sums2{{is_swapped ? lower : upper, is_swapped ? upper : lower}});
            }
        });
    }
}

// The sums take the place of the rings, once all who will get some are done with theirs.
INLINE void finish_tile(const Kernel &kernel, const Place &place, const Fragments &sums) {
    constexpr bool FETCHES_EARLY = STRIPS * TILE_ROWS <= 32;
    Epilogue epilogue(kernel, place, threadIdx.x);
    arrive_in_cluster();
    if constexpr (FETCHES_EARLY)
        epilogue.fetch_round(0);
    wait_in_cluster();
    if constexpr (SPLIT_K == 1)
        meet<MULTIPLIERS>(MULTIPLIERS_BARRIER);
    send_sums(kernel, place, sums);
    if constexpr (!FETCHES_EARLY)
        epilogue.fetch_round(0);
    wait_for_sums();

    // A block that ends while its sums are on their way makes the launch fail.
    arrive_in_cluster();
    epilogue.finish();
    wait_in_cluster();
}

KERNEL_ENTRY(BLOCKS_PER_SM)(const Arguments arguments, const __grid_constant__ TensorMaps maps) {
    launch_dependents();
    const Kernel kernel(arguments);
    kernel.prefetch_constants();
    if constexpr (!PREFETCHES_AT_END)
        prefetch_shares(arguments.later_weights);
    Place place;
    if (!find_place(kernel, blockIdx.x, place)) {
        wait_for_inputs();
        return;
    }
    expect_sums(kernel, place);
    multiply(kernel, arguments, maps, place,
             [&](const Fragments &sums) { finish_tile(kernel, place, sums); });
}
