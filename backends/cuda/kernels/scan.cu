// Running folds. A team of TEAM threads (within a warp, or the block) walks along a row. Each
// member asks for STEPS groups of LANES neighbouring columns at once, so that memory is kept busy.

constexpr int BLOCK_ROWS = THREADS / TEAM;
constexpr int WIDTH = TEAM < WARP ? TEAM : WARP;

INLINE Value from_earlier_lane(Value value, int distance) {
    return (Value)__shfl_up_sync(WHOLE_WARP, (Shuffled<Value>)value, distance, WIDTH);
}

INLINE Value from_lane(Value value, int lane) {
    return (Value)__shfl_sync(WHOLE_WARP, (Shuffled<Value>)value, lane, WIDTH);
}

INLINE Value scan_lanes(Value value) {
#pragma unroll
    for (int distance = 1; distance < WIDTH; distance *= 2) {
        const Value earlier = from_earlier_lane(value, distance);
        if (threadIdx.x % WIDTH >= distance)
            value = combine<FOLD>(earlier, value);
    }
    return value;
}

// Returns the fold of `carry` and the earlier members' values, and folds all values into `carry`.
INLINE Value scan_team(Value value, Value &carry) {
    Value before = carry;
    if constexpr (TEAM == 1) {
        carry = combine<FOLD>(carry, value);
        return before;
    }
    const int lane = threadIdx.x % WIDTH;
    value = scan_lanes(value);
    Value total = from_lane(value, WIDTH - 1);
    if constexpr (TEAM > WARP) {
        constexpr int WARPS = TEAM / WIDTH;
        __shared__ Value totals[WARPS];
        const int warp = threadIdx.x / WARP;
        __syncthreads();
        if (lane == 0)
            totals[warp] = total;
        __syncthreads();
        const Value running = scan_lanes(totals[lane % WARPS]);
        const Value earlier_warps = from_lane(running, max(warp - 1, 0));
        before = warp == 0 ? before : combine<FOLD>(before, earlier_warps);
        total = from_lane(running, WARPS - 1);
    }
    carry = combine<FOLD>(carry, total);
    const Value earlier = from_earlier_lane(value, 1);
    return lane == 0 ? before : combine<FOLD>(before, earlier);
}

// A member past the end repeats the last group, which only those after it would see.
INLINE void scan_row(const Kernel &kernel, index_t row, bool is_live) {
    const index_t groups = kernel.groups();
    const int member = threadIdx.x % TEAM;
    Value carry = kernel.start(row);
#pragma unroll 1
    for (index_t first = 0; first < groups; first += TEAM * STEPS) {
        Value values[STEPS][LANES];
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            kernel.values(row, min(first + step * TEAM + member, groups - 1), values[step]);
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            Value(&running)[LANES] = values[step];
#pragma unroll
            for (int i = 1; i < LANES; i++)
                running[i] = combine<FOLD>(running[i - 1], running[i]);
            const Value before = scan_team(running[LANES - 1], carry);
#pragma unroll
            for (int i = 0; i < LANES; i++)
                running[i] = combine<FOLD>(before, running[i]);
            const index_t group = first + step * TEAM + member;
            if (is_live && group < groups)
                kernel.finish(row, group, running);
        }
    }
}

ENTRY(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    const index_t rows = kernel.rows();
    wait_for_inputs();
    for_each_block(ceil_div(rows, BLOCK_ROWS), [&](index_t block) {
        const index_t row = block * BLOCK_ROWS + (index_t)(threadIdx.x / TEAM);
        scan_row(kernel, min(row, rows - 1), row < rows);
    });
}
