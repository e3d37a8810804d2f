// A team of TEAM threads shares a row. It is a power of two within a warp, or the whole block.
// Where ROWS_ARE_ADJACENT, neighbouring threads take neighbouring rows instead: see column.cuh.

constexpr int BLOCK_ROWS = THREADS / TEAM;
constexpr int TEAM_WARPS = (TEAM + WARP - 1) / WARP;

INLINE int team_in_block() {
    return BLOCK_ROWS == 1 ? 0 : ROWS_ARE_ADJACENT ? threadIdx.x % BLOCK_ROWS : threadIdx.x / TEAM;
}

INLINE int team_member() {
    return ROWS_ARE_ADJACENT ? threadIdx.x / BLOCK_ROWS : threadIdx.x % TEAM;
}

// Folds the values of threads that are STRIDE apart, among WIDTH.
template <Fold FOLD, int WIDTH, int STRIDE = 1, class T> INLINE T fold_in_warp(T value) {
#pragma unroll
    for (int distance = WIDTH / 2; distance >= STRIDE; distance /= 2)
        value = combine<FOLD>(value, (T)__shfl_xor_sync(WHOLE_WARP, (Shuffled<T>)value, distance));
    return value;
}

template <Fold FOLD, int COUNT, int STRIDE, class T> INLINE T fold_parts(const T *parts) {
    if constexpr (COUNT == 1)
        return parts[0];
    else
        return combine<FOLD>(
            fold_parts<FOLD, COUNT / 2, STRIDE>(parts),
            fold_parts<FOLD, COUNT - COUNT / 2, STRIDE>(parts + COUNT / 2 * STRIDE));
}

// Every member gets the fold of all members' values. Each NUMBER has shared memory of its own,
// which spares a block one barrier.
template <Fold FOLD, int NUMBER, class T> INLINE T fold_team(T value) {
    if constexpr (TEAM == 1) {
        return value;
    } else if constexpr (TEAM <= WARP) {
        return fold_in_warp<FOLD, TEAM>(value);
    } else {
        __shared__ __align__(16) T parts[TEAM_WARPS];
        value = fold_in_warp<FOLD, WARP>(value);
        if (threadIdx.x % WARP == 0)
            parts[threadIdx.x / WARP] = value;
        __syncthreads();
        return fold_parts<FOLD, TEAM_WARPS, 1>(parts);
    }
}

// Folds one member's share of the groups, in runs, so that a long sum stays accurate.
template <Fold FOLD, class T, class Part>
INLINE T fold_share(index_t member, index_t groups, T identity, Part part) {
    constexpr int RUN = 64 * TEAM;
    T total = identity;
    for (index_t start = member; start < groups; start += RUN) {
        const index_t end = min(start + RUN, groups);
        T subtotal = identity;
#pragma unroll 4
        for (index_t group = start; group < end; group += TEAM)
            subtotal = combine<FOLD>(subtotal, part(group));
        total = combine<FOLD>(total, subtotal);
    }
    return total;
}
