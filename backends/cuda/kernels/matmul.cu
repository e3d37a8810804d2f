// Matmul, and so convolution, with a block for each tile of the result, or a cluster of them.

KERNEL_ENTRY(BLOCKS_PER_SM)(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
#if WEIGHTS_ARE_NIBBLES
    kernel.prefetch_weights();
#endif
    Place place;
    if (!find_place(kernel, blockIdx.x, place)) {
        wait_for_inputs();
        return;
    }
    wait_for_cluster();

    // A small tile leaves registers in which to hold side inputs while the product runs.
    constexpr bool FETCHES_EARLY = TILE_ROWS * TILE_COLUMNS <= 64 * 64;
    Finisher finisher(kernel, place, threadIdx.x);
    const auto meanwhile = [&] {
        if constexpr (FETCHES_EARLY)
            finisher.fetch_round(0);
    };
    Fragments sums = {};
    multiply(kernel, place, meanwhile, sums);

    // A block that is alone puts its sums where the ring was.
    if constexpr (SUMS_OFFSET == 0)
        __syncthreads();
    if (THREADS == MULTIPLIERS || warp_number() < MULTIPLIERS / 32)
        send_sums(kernel, place, sums);
    if constexpr (!FETCHES_EARLY)
        finisher.fetch_round(0);
    wait_for_sums();
    finisher.finish();
}
