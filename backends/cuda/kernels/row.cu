// Reductions, norms and Softmax: a team for each row. The generated `run_row` waits for the inputs
// once it has asked for its weights. A team past the end repeats the last row and stores nothing,
// since its threads must still take part in shuffles and barriers.

ENTRY(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    const index_t rows = kernel.rows();
    for_each_block(ceil_div(rows, BLOCK_ROWS), [&](index_t block) {
        const index_t row = block * BLOCK_ROWS + team_in_block();
        const bool is_live = BLOCK_ROWS == 1 || row < rows;
        kernel.run_row(is_live ? row : rows - 1, team_member(), is_live);
        if constexpr (sizeof(index_t) == 8)
            __syncthreads(); // the next row reuses the shared memory
    });
    wait_for_inputs();
}
