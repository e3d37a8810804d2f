// Matmul, and so convolution, with a block for each tile of the result, or a cluster of them.

KERNEL_ENTRY(BLOCKS_PER_SM)(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
#if WEIGHTS_ARE_INT4
    kernel.prefetch_weights();
#else
    kernel.prefetch_constants();
#endif
    Place place;
    if (!find_place(kernel, blockIdx.x, place)) {
        wait_for_inputs();
        return;
    }
    expect_sums(kernel, place);
    arrive_in_cluster();

    // Side inputs are held while the product runs, where there are registers to spare.
    constexpr bool FETCHES_EARLY = TILE_ROWS * TILE_COLUMNS <= 64 * 64 ||
                                   (BLOCKS_PER_SM == 1 && THREADS <= 384 && !WEIGHTS_ARE_INT4);
    Epilogue epilogue(kernel, place, threadIdx.x);
    const auto meanwhile = [&] {
        if constexpr (FETCHES_EARLY)
            epilogue.fetch_round(0);
    };
    Fragments sums = {};
    multiply(kernel, place, meanwhile, sums);

    // No block may send before all are expecting it.
    wait_in_cluster();

    // A block that is alone puts its sums where the ring was.
    if constexpr (SUMS_OFFSET == 0)
        __syncthreads();
    if (THREADS == MULTIPLIERS || warp_number() < MULTIPLIERS / 32)
        send_sums(kernel, place, sums);
    if constexpr (!FETCHES_EARLY)
        epilogue.fetch_round(0);
    wait_for_sums();

    // A block that ends while its sums are on their way makes the launch fail.
    arrive_in_cluster();
    epilogue.finish();
    wait_in_cluster();
}
