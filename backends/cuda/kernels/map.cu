// Maps and scatters: a thread for each group of neighbouring columns.

ENTRY(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    const index_t groups = kernel.groups();
    wait_for_inputs();
    for_each_block(ceil_div(groups, THREADS), [&](index_t block) {
        const index_t group = block * THREADS + threadIdx.x;
        if (group < groups)
            kernel.store_group(group);
    });
}
