// A large matmul on Hopper: one block for each SM works through many tiles. Its warps form a
// pipeline of producers, multipliers and epilogue threads, so a tile's epilogue overlaps the next
// product.

template <class Work> INLINE void for_each_tile(const Kernel &kernel, Work work) {
    Place place;
#pragma unroll 1
    for (index_t tile = blockIdx.x; find_place(kernel, tile, place); tile += gridDim.x)
        work(place, tile == (index_t)blockIdx.x);
}

INLINE void run_producer(const Kernel &kernel) {
    RingCursor cursor = {};
    for_each_tile(kernel, [&](const Place &place, bool is_first) {
        fetch_k_tiles(kernel, place, is_first, cursor);
    });
}

INLINE void run_multiplier(const Kernel &kernel) {
    RingCursor cursor = {};
    int parity = 1;
    for_each_tile(kernel, [&](const Place &place, bool) {
        Fragments sums = {};
        multiply_k_tiles(place, cursor, sums);
        wait_for_phase(barriers().sums_free, parity);
        send_sums(kernel, place, sums);
        arrive(barriers().sums_full);
        parity ^= 1;
    });
}

INLINE void run_epilogue(const Kernel &kernel) {
    int parity = 0;
    wait_for_inputs();
    for_each_tile(kernel, [&](const Place &place, bool) {
        Epilogue epilogue(kernel, place, threadIdx.x - MULTIPLIERS);
        epilogue.fetch_round(0);
        wait_for_phase(barriers().sums_full, parity);
        epilogue.finish();
        arrive(barriers().sums_free);
        parity ^= 1;
    });
}

KERNEL_ENTRY(1)(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
#if WEIGHTS_ARE_INT4
    kernel.prefetch_weights();
#endif
    make_barriers();
    const int first_thread = 32 * warp_number();
    if (first_thread < MULTIPLIERS)
        run_multiplier(kernel);
    else if (first_thread < MULTIPLIERS + EPILOGUE_THREADS)
        run_epilogue(kernel);
    else
        run_producer(kernel);
}
