// Column reductions. Rows are neighbours in memory, so a thread takes LANES of them with each load,
// neighbouring threads take the next ones, and a team's members are BLOCK_ROWS threads apart.

template <class T> struct RowValues { T at[LANES]; };

template <class T> INLINE RowValues<T> for_all_rows(T value) {
    RowValues<T> values;
#pragma unroll
    for (int lane = 0; lane < LANES; lane++)
        values.at[lane] = value;
    return values;
}

template <Fold FOLD, class T> INLINE RowValues<T> combine(RowValues<T> left, RowValues<T> right) {
#pragma unroll
    for (int lane = 0; lane < LANES; lane++)
        left.at[lane] = combine<FOLD>(left.at[lane], right.at[lane]);
    return left;
}

// Every member gets the fold of all members' values: first within each warp, and then by one thread
// for each row. Shared memory has the totals, and after them each warp's parts.
template <Fold FOLD, class T> INLINE RowValues<T> fold_columns(RowValues<T> values) {
    if constexpr (TEAM > 1) {
        constexpr int WIDTH = BLOCK_ROWS * LANES;
        extern __shared__ u64 team_memory[];
        T *totals = (T *)team_memory;
        T *parts = (T *)(team_memory + WIDTH);
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) {
            const T part = fold_in_warp<FOLD, WARP, BLOCK_ROWS>(values.at[lane]);
            if (threadIdx.x % WARP < BLOCK_ROWS)
                parts[threadIdx.x / WARP * WIDTH + lane * BLOCK_ROWS + team_in_block()] = part;
        }
        __syncthreads();
#pragma unroll 1
        for (int row = threadIdx.x; row < WIDTH; row += THREADS)
            totals[row] = fold_parts<FOLD, THREADS / WARP, WIDTH>(parts + row);
        __syncthreads();
#pragma unroll
        for (int lane = 0; lane < LANES; lane++)
            values.at[lane] = totals[lane * BLOCK_ROWS + team_in_block()];
    }
    return values;
}
