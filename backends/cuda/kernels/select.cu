// The first few places of short rows. In each round a team, which lies within a warp, takes the
// least key that is left.

constexpr int BLOCK_ROWS = THREADS / TEAM;

template <class T> INLINE T least_of_team(T value) {
#if GPU_ARCH >= 80
    if constexpr (TEAM == WARP && sizeof(T) == 4)
        return __reduce_min_sync(WHOLE_WARP, value);
#endif
#pragma unroll
    for (int distance = TEAM / 2; distance > 0; distance /= 2)
        value = min(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
    return value;
}

INLINE void select_in_row(const Kernel &kernel, index_t row, bool is_live) {
    const int member = threadIdx.x % TEAM;
    const int kept = (int)kernel.columns();
    Key keys[ITEMS];
    load_keys(kernel, row, member, keys);
    u32 taken = 0;
    u32 own_result = 0;
#pragma unroll 1
    for (int round = 0; round < kept; round++) {
        Key least = LAST_KEY;
        int item = ITEMS; // whose place is past the end
#pragma unroll
        for (int i = ITEMS - 1; i >= 0; i--) {
            if (!(taken >> i & 1) && keys[i] <= least) {
                least = keys[i];
                item = i;
            }
        }
        const u32 place = least == least_of_team(least) ? place_of(member, item) : ~0u;
        const u32 winner = least_of_team(place);
        taken |= place == winner ? 1u << item : 0;

        // Members keep the results in turn, and store them together.
        own_result = member == round % TEAM ? winner : own_result;
        const int column = round - round % TEAM + member;
        if ((round % TEAM == TEAM - 1 || round == kept - 1) && column <= round && is_live)
            kernel.finish(row, column, own_result);
    }
}

ENTRY(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    const index_t rows = kernel.rows();
    wait_for_inputs();
    for_each_block(ceil_div(rows, BLOCK_ROWS), [&](index_t block) {
        const index_t row = block * BLOCK_ROWS + (index_t)(threadIdx.x / TEAM);
        select_in_row(kernel, min(row, rows - 1), row < rows);
    });
}
