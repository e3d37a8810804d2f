// A matmul of up to 8 rows with constant weights, as in decoding: its time is that of reading the
// weights once. Each block computes the whole left operand into shared memory, norms included.
// In each *turn*, WARPS_DEEP warps then share the depth of 16 * TILES columns. The tensor cores
// take the weights as their 16-row operand.
//
// A lane loads a *run* of neighbouring weights, and the four lanes of a column make a *step*. The
// order of a sum is free, so the left operand is simply read in the same order.
//
// Few weights are decoded before the inputs arrive. Many come through a ring of SLOTS *rounds* in
// shared memory, which fills while the kernel before this one still runs.

KERNEL_ENTRY(BLOCKS_PER_SM)(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    if (kernel.own_batch() >= kernel.batches())
        return;
    const int row = threadIdx.x * RESULT_LANES / BLOCK_COLUMNS;
    const int own_column = threadIdx.x * RESULT_LANES % BLOCK_COLUMNS;
    index_t first_column = (index_t)blockIdx.x * BLOCK_COLUMNS;
    const auto group = [&] { return plain_div<index_t>(first_column + own_column, RESULT_LANES); };
    const auto finishes = [&] {
        return row < kernel.rows() && first_column + own_column < kernel.columns();
    };

    Weights weights;
    kernel.prefetch_constants();
    if (!weights.start(kernel, first_column))
        return;
    if constexpr (SLOTS == 0)
        prefetch_shares(arguments.later_weights);
    wait_for_inputs();

    float sides[SIDE_INPUTS > 0 ? SIDE_INPUTS : 1];
    if (finishes())
        kernel.fetch_side_inputs(kernel.own_batch(), row, group(), sides);
    compute_left(kernel);
    meet_multipliers();

#pragma unroll 1
    for (int turn = 0;; turn ^= 1) {
        Sums sums = {};
        const index_t next_column = first_column + (index_t)gridDim.x * BLOCK_COLUMNS;
        weights.multiply_turn(kernel, first_column, sums, [&] {
            if (next_column >= kernel.columns())
                prefetch_shares(arguments.later_weights, WARPS * WARP - 1);
        });
        share_sums(sums, turn);
        meet_multipliers();
        if (finishes()) {
            float totals[RESULT_LANES] = {};
#pragma unroll
            for (int warp = 0; warp < WARPS_DEEP; warp++) {
#pragma unroll
                for (int lane = 0; lane < RESULT_LANES; lane++)
                    totals[lane] += shared().sums[turn][warp][row][own_column + lane];
            }
            kernel.store_results(kernel.own_batch(), row, group(), totals, sides);
        }

        first_column = next_column;
        if (first_column >= kernel.columns())
            break;
        weights.start_turn(kernel, first_column);
        if (finishes())
            kernel.fetch_side_inputs(kernel.own_batch(), row, group(), sides);
    }
}
