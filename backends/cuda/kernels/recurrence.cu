// A block for each row. The barrier lets a step read what the earlier ones have stored.

ENTRY(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    wait_for_inputs();
    for_each_block(kernel.rows(), [&](index_t row) {
        for (index_t step = 0; step < kernel.steps(); step++) {
            for (index_t column = threadIdx.x; column < kernel.columns(); column += THREADS)
                kernel.store_column(row, step, column);
            __syncthreads();
        }
    });
}
