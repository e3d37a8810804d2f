// Matmul, and so convolution, with a block for each tile of the result, or a cluster of them.

INLINE void send_sums(const Kernel &kernel, const Place &place, const Fragments &sums) {
    const unsigned lane = threadIdx.x % 32;
    const unsigned first_row = warp_row() + lane / 4;
    const unsigned first_column = warp_column() + 2 * (lane % 4);
#pragma unroll
    for (int i = 0; i < WARP_ROWS / 8; i++) {
        send_row(kernel, place, place.part, first_row + 8 * i, [&](auto send) {
#pragma unroll
            for (int j = 0; j < WARP_COLUMNS / 8; j++)
                send(first_column + 8 * j,
                     Sums2{{sums[i / 2][j][2 * (i % 2)], sums[i / 2][j][2 * (i % 2) + 1]}});
        });
    }
}

KERNEL_ENTRY(BLOCKS_PER_SM)(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    kernel.prefetch_constants();
    Place place;
    if (!find_place(kernel, blockIdx.x, place)) {
        wait_for_inputs();
        return;
    }
    expect_sums(kernel, place);
    arrive_in_cluster();

    // Side inputs are held while the product runs, where there are registers to spare.
    constexpr bool FETCHES_EARLY =
        TILE_ROWS * TILE_COLUMNS <= 64 * 64 || (BLOCKS_PER_SM == 1 && THREADS <= 384);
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
