// Maps and scatters: a thread for each group of neighbouring columns.

// Where the map transposes, neighbouring threads go down a band of BAND lines, so that both the
// reads and the stores of a warp fill whole sectors of memory.
INLINE index_t group_of(const Kernel &kernel, index_t thread) {
    if constexpr (BAND == 1)
        return thread;
    const index_t line_groups = kernel.line_groups();
    const index_t first_line = plain_div(thread, line_groups) & -BAND;
    if (first_line + BAND > plain_div(kernel.groups(), line_groups))
        return thread;
    const index_t in_band = thread - first_line * line_groups;
    return (first_line + (in_band & (BAND - 1))) * line_groups + plain_div<index_t>(in_band, BAND);
}

// Told how few blocks share an SM, the assembler spends registers on asking for all loads at once.
#if BLOCKS_PER_SM
#define MAP_ENTRY KERNEL_ENTRY(BLOCKS_PER_SM)
#else
#define MAP_ENTRY ENTRY
#endif

MAP_ENTRY(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    const index_t groups = kernel.groups();
    wait_for_inputs();
    for_each_block(ceil_div(groups, THREADS), [&](index_t block) {
        const index_t thread = block * THREADS + threadIdx.x;
        if (thread < groups)
            kernel.store_group(group_of(kernel, thread));
    });
}
