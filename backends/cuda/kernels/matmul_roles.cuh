// The main loop on Hopper of a block that has one tile: what each of its warps does.

constexpr bool STORES_K_TILES = LEFT_LANES != DIRECT || RIGHT_LANES != DIRECT || IS_PADDED;

INLINE void announce_k_tile(int stage) {
    arrive_when_fetched<STORES_K_TILES>(barriers().k_tiles.full[stage]);
}

// Waits for the inputs, and fetches into the empty ring. Returns the number of k-tiles.
INLINE int fill_ring(const Kernel &kernel, const Place &place, RightProducer &right,
                     Cursor<STAGES> &cursor) {
    const int count = min(STAGES, place.k_tile_count);

    // A block that starts late must not put all its weights ahead of its first k-tile.
    const int early = fetch_weights_early(place, right, STAGES,
                                          [] { return has_ended(barriers().inputs_ready, 0); });
    if (early == count)
        prefetch_weights(kernel, place, STAGES);
    wait_for_inputs();
#pragma unroll 1
    for (int k_tile = 0; k_tile < count; k_tile++) {
        complete_k_tile(kernel, place, right, k_tile, k_tile < early);
        announce_k_tile(k_tile);
        cursor.advance();
    }
    if (early < count)
        prefetch_weights(kernel, place, STAGES);
    return count;
}

INLINE void fetch_k_tiles(const Kernel &kernel, const Place &place, Cursor<STAGES> &cursor) {
    RightProducer right(kernel, place);
#pragma unroll 1
    for (int k_tile = fill_ring(kernel, place, right, cursor); k_tile < place.k_tile_count;
         k_tile++) {
        barriers().k_tiles.wait_until_free(cursor);
        fetch_left(kernel, place, k_tile, cursor.slot);
        right.fetch(k_tile, cursor.slot);
        announce_k_tile(cursor.slot);
        cursor.advance();
    }
}

// Calls `meanwhile` where a thread has time to spare.
template <class Meanwhile>
INLINE void multiply(const Kernel &kernel, const Place &place, Meanwhile meanwhile,
                     Fragments &sums) {
    Cursor<STAGES> cursor;
    if (threadIdx.x == 0) {
        make_barriers(arrivals_of(PRODUCERS, STORES_K_TILES), MULTIPLIERS / WARP);
        make_barrier(barriers().inputs_ready, 1);
    }
    __syncthreads();
    if (warp_number() >= (MULTIPLIERS + CONVERTERS) / WARP) {
        fetch_k_tiles(kernel, place, cursor);
        meanwhile();
#if OPERAND == OPERAND_SPLIT_F32
    } else if (warp_number() >= MULTIPLIERS / WARP) {
        convert_k_tiles(place.k_tile_count, cursor);
        wait_for_inputs();
        meanwhile();
#endif
    } else {
        start_turns();
        wait_for_inputs();
        if (threadIdx.x == 0)
            arrive(barriers().inputs_ready);
        meanwhile();
        multiply_k_tiles(
            place.k_tile_count, cursor, sums, [](int stage) { barriers().k_tiles.release(stage); },
            [] {});
    }
}
