// A large matmul or convolution on Hopper: one block for each SM works through many tiles. One warp
// group produces, with TMA where an operand is a plain matrix, and two or three consume. Those
// share each tile's rows, or two take tiles in turn ("ping-pong"), so that one's epilogue overlaps
// the other's products.
//
// With MULTICAST 2, a cluster of two blocks takes tiles of the same columns, and each fetches half
// of the right operand for both. With SPLIT_K above 1 a cluster shares the depth of its one tile.
// With STREAM_K any blocks may share a tile's: see stream_k.cuh.

constexpr int CONSUMERS = THREADS - PRODUCERS - CONVERTERS;
constexpr bool IS_PINGPONG = MULTIPLIERS < CONSUMERS;
constexpr bool COPIES_LEFT = !LEFT_HAS_MAP && !READS_PATCHES;
constexpr bool COPIES_K_TILES = COPIES_LEFT || !RIGHT_HAS_MAP;
constexpr bool STORES_K_TILES =
    (COPIES_LEFT && (LEFT_LANES != DIRECT || IS_PADDED)) || RIGHT_LANES != DIRECT;
#if READS_PATCHES
constexpr bool STORES_PATCHES = PATCH_LANES != DIRECT || IS_PADDED;
#endif
constexpr bool HAS_MAPS = LEFT_HAS_MAP || RIGHT_HAS_MAP;
constexpr int SHARE_SPANS = SPANS / MULTICAST;

INLINE int block_in_pair() {
    return blockIdx.x % MULTICAST;
}

// Tiles go down a band of BAND_TILES before they go across, so that those in progress share their
// operands in the L2 cache. Returns false beyond the last.
INLINE bool find_tile(const Kernel &kernel, index_t number, Place &place) {
    const index_t down = ceil_div(count_row_tiles(kernel), MULTICAST);
    const index_t across = ceil_div(kernel.columns(), TILE_COLUMNS);
    if (number >= kernel.batches() * down * across)
        return false;
    if (kernel.goes_backward)
        number = kernel.batches() * down * across - 1 - number;
    place.batch = 0;
    if constexpr (HAS_BATCHES && BATCHES_ARE_ADJACENT) {
        place.batch = plain_mod(number, kernel.batches());
        number = plain_div(number, kernel.batches());
    } else if constexpr (HAS_BATCHES) {
        place.batch = plain_div(number, down * across);
        number -= place.batch * down * across;
    }
    const index_t first = plain_div(number, across * BAND_TILES) * BAND_TILES;
    const index_t height = BAND_TILES == 1 ? 1 : min(down - first, (index_t)BAND_TILES);
    const index_t in_band = number - first * across;
    place.row = ((first + plain_mod(in_band, height)) * MULTICAST + block_in_pair()) * TILE_ROWS;
    place.column = plain_div(in_band, height) * TILE_COLUMNS;
#if READS_PATCHES
    share_depth(place, kernel.planes() * PLANE_PATCHES, PATCH_K_TILES);
#else
    share_depth(place, ceil_div(kernel.depth(), LINE_ELEMENTS));
#endif
    return true;
}

#if STREAM_K

INLINE Shares shares_of(const Kernel &kernel) {
    return Shares(kernel.batches() * ceil_div(count_row_tiles(kernel), MULTICAST) *
                      ceil_div(kernel.columns(), TILE_COLUMNS),
                  ceil_div(kernel.depth(), LINE_ELEMENTS), gridDim.x / MULTICAST);
}

// Calls `work` with the block's whole tiles, and then with the pieces of its share.
template <int STRIDE = 1, class Work>
INLINE void for_each_tile(const Kernel &kernel, int, Work work) {
    const Shares shares = shares_of(kernel);
    const int start = shares.start(blockIdx.x / MULTICAST);
    int end = shares.start(blockIdx.x / MULTICAST + 1);
#pragma unroll 1
    for (index_t number = blockIdx.x / MULTICAST; end > start; number += gridDim.x / MULTICAST) {
        const bool is_whole = number < shares.whole_tiles;
        const int tile = plain_div(end - 1, shares.tile_length);
        Place place;
        find_tile(kernel, is_whole ? number : shares.whole_tiles + tile, place);
        if (!is_whole) {
            place.first_k_tile = max(start - tile * shares.tile_length, 0);
            place.k_tile_count = end - tile * shares.tile_length - place.first_k_tile;
            end -= place.k_tile_count;
        }
        work(place);
    }
}

#else

// Calls `work` with the block's tiles number `first`, `first` + STRIDE and so on.
template <int STRIDE = 1, class Work>
INLINE void for_each_tile(const Kernel &kernel, int first, Work work) {
    const index_t clusters = gridDim.x / MULTICAST;
    Place place;
#pragma unroll 1
    for (index_t number = blockIdx.x / MULTICAST + first * clusters;
         find_tile(kernel, number, place); number += STRIDE * clusters)
        work(place);
}

#endif

INLINE int first_span(const Place &place) {
    return place.batch * RIGHT_BATCH_SPANS + plain_div<index_t>(place.column, SPAN_COLUMNS) +
           block_in_pair() * SHARE_SPANS;
}

INLINE void copy_boxes(const TensorMaps &maps, const Place &place, int k_tile, int stage) {
    unsigned long long &full = barriers().k_tiles.full[stage];
    const int depth = first_chunk_of(place.first_k_tile + k_tile) * CHUNK;
    arrive_expecting(full, LEFT_HAS_MAP * LEFT_BYTES + (RIGHT_HAS_MAP + IS_PRESPLIT) * RIGHT_BYTES);
    if constexpr (LEFT_HAS_MAP)
        copy_rows(left_k_tile(stage), maps.left, depth, place.row,
                  LEFT_HAS_BATCHES ? place.batch : 0, full);
    char *share = right_k_tile(stage) + block_in_pair() * (RIGHT_BYTES / MULTICAST);
    if constexpr (RIGHT_HAS_MAP)
        copy_spans<MULTICAST>(share, maps.right, depth, first_span(place), full);
    if constexpr (IS_PRESPLIT)
        copy_spans<MULTICAST>(share + RIGHT_BYTES, maps.corrections, depth, first_span(place),
                              full);
}

// Weights do not depend on the kernel before this one, so the first are asked for while it runs.
INLINE void prefetch_boxes(const Kernel &kernel, const TensorMaps &maps) {
    Place place;
    if (!RIGHT_HAS_MAP || !RIGHT_IS_CONSTANT || STREAM_K ||
        !find_tile(kernel, blockIdx.x / MULTICAST, place))
        return;
#pragma unroll 1
    for (int k_tile = 0; k_tile < min(STAGES, place.k_tile_count); k_tile++) {
        const int depth = first_chunk_of(place.first_k_tile + k_tile) * CHUNK;
        prefetch_spans(maps.right, depth, first_span(place));
        if constexpr (IS_PRESPLIT)
            prefetch_spans(maps.corrections, depth, first_span(place));
    }
}

INLINE void produce(const Kernel &kernel, const TensorMaps &maps) {
    const bool is_first_warp = warp_number() == (THREADS - PRODUCERS) / WARP;
    if (!COPIES_K_TILES && !READS_PATCHES && !is_first_warp)
        return;
    if (HAS_MAPS && producer() == 0)
        prefetch_boxes(kernel, maps);
    wait_for_inputs();
    Cursor<STAGES> cursor;
    Cursor<PATCH_STAGES> patch;
    for_each_tile(kernel, 0, [&](const Place &place) {
        RightProducer right(kernel, place);
        const auto fetch = [&](int first, int end) {
#pragma unroll 1
            for (int k_tile = first; k_tile < end && (COPIES_K_TILES || is_first_warp); k_tile++) {
                barriers().k_tiles.wait_until_free(cursor);
                if (HAS_MAPS && producer() == 0)
                    copy_boxes(maps, place, k_tile, cursor.slot);
                if constexpr (COPIES_LEFT)
                    fetch_left(kernel, place, k_tile, cursor.slot);
                if constexpr (!RIGHT_HAS_MAP)
                    right.fetch(k_tile, cursor.slot);
                if constexpr (COPIES_K_TILES)
                    arrive_when_fetched<STORES_K_TILES>(barriers().k_tiles.full[cursor.slot]);
                cursor.advance();
                __syncwarp();
            }
        };
#if READS_PATCHES
#pragma unroll 1
        for (int first = 0; first < place.k_tile_count; first += PATCH_K_TILES) {
            barriers().patches.wait_until_free(patch);
            fetch_patch(kernel, place,
                        plain_div<index_t>(place.first_k_tile + first, PATCH_K_TILES), patch.slot);
            arrive_when_fetched<STORES_PATCHES>(barriers().patches.full[patch.slot]);
            patch.advance();
            fetch(first, first + PATCH_K_TILES);
        }
#else
        fetch(0, place.k_tile_count);
#endif
    });

    // The other block's last releases may still be on their way, and must find this one alive.
#pragma unroll 1
    for (int stage = 0; stage < STAGES && MULTICAST > 1 && is_first_warp; stage++) {
        barriers().k_tiles.wait_until_free(cursor);
        cursor.advance();
    }
}

// Both blocks of a pair write to a stage, so both hear that it is free.
INLINE void release_stage(int stage) {
    if constexpr (MULTICAST == 1)
        barriers().k_tiles.release(stage);
    else if (threadIdx.x % WARP < MULTICAST)
        OtherBlock(threadIdx.x % WARP).arrive(barriers().k_tiles.free[stage]);
}

// In ping-pong a group must wait for its turn before it looks at the ring, whose barriers tell only
// odd laps from even ones.
INLINE void consume(const Kernel &kernel, const Arguments &arguments) {
    const int turn = IS_PINGPONG ? warp_number() / 4 : 0;
    Cursor<STAGES> cursor;
    Cursor<PATCH_STAGES> patch;
    bool follows_other = turn == 1;
    start_turns();
    wait_for_inputs();
    for_each_tile<IS_PINGPONG ? 2 : 1>(kernel, turn, [&](const Place &place) {
        Epilogue epilogue(kernel, place);
        Fragments sums = {};
        if (follows_other) {
            cursor.skip(place.k_tile_count);
#if READS_PATCHES
            patch.skip((unsigned)place.k_tile_count / PATCH_K_TILES);
#endif
            meet<CONSUMERS>(FIRST_TURN + turn);
        }
        follows_other = IS_PINGPONG;
        const auto release = [](int stage) { release_stage(stage); };
        const auto end_turn = [&] {
            if constexpr (IS_PINGPONG)
                pass_by<CONSUMERS>(FIRST_TURN + 1 - turn);
        };
#if READS_PATCHES
        multiply_patches(place, cursor, patch, sums, release, end_turn);
#else
        multiply_k_tiles(place.k_tile_count, cursor, sums, release, end_turn);
#endif
#if STREAM_K
        if (!complete_sums((char *)arguments.buffers[SCRATCH_SLOT] + STREAM_OFFSET,
                           shares_of(kernel), place, sums))
            return;
#endif
        if constexpr (SPLIT_K > 1) {
            meet<CONSUMERS>(CONSUMERS_DONE);
            share_sums(sums);
            meet_in_cluster();
            epilogue.finish_shared();
        } else {
            epilogue.finish(sums);
        }
    });
}

// No block may end while another can still reach its shared memory.
INLINE void leave_cluster(const Kernel &kernel, bool has_shared_sums) {
    Place place;
    if (SPLIT_K > 1 && !has_shared_sums && find_tile(kernel, blockIdx.x, place))
        meet_in_cluster();
    arrive_in_cluster();
    wait_in_cluster();
}

KERNEL_ENTRY(1)(const Arguments arguments, const __grid_constant__ TensorMaps maps) {
    launch_dependents();
    if (LEFT_HAS_MAP && producer() == 0)
        prefetch_map(maps.left);
    if (RIGHT_HAS_MAP && producer() == 0)
        prefetch_map(maps.right);
    const Kernel kernel(arguments);
    kernel.prefetch_constants();
    if (threadIdx.x == 0) {
        make_barriers(HAS_MAPS + COPIES_K_TILES * arrivals_of(PRODUCERS, STORES_K_TILES),
                      MULTICAST * MULTIPLIERS / WARP);
#if READS_PATCHES
        barriers().patches.make(arrivals_of(PRODUCERS, STORES_PATCHES), MULTIPLIERS / WARP);
#endif
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    if constexpr (MULTICAST > 1) {
        arrive_in_cluster();
        wait_in_cluster();
    }
    if (warp_number() < CONSUMERS / WARP) {
        claim_registers<CONSUMER_REGISTERS>();
        consume(kernel, arguments);
        leave_cluster(kernel, true);
#if OPERAND == OPERAND_SPLIT_F32
    } else if (CONVERTERS > 0 && warp_number() < (CONSUMERS + CONVERTERS) / WARP) {
        keep_registers<CONVERTER_REGISTERS>();
        Cursor<STAGES> cursor;
        for_each_tile(kernel, 0,
                      [&](const Place &place) { convert_k_tiles(place.k_tile_count, cursor); });
        leave_cluster(kernel, false);
#endif
    } else {
        keep_registers<PRODUCER_REGISTERS>();
        produce(kernel, maps);
        leave_cluster(kernel, false);
    }
}
