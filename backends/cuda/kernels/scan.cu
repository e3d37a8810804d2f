// Running folds. A team of TEAM threads (one, a warp or the block) walks along a row; each thread
// takes ITEMS neighbouring columns at a time.

constexpr int ITEMS = 4;
constexpr int BLOCK_ROWS = THREADS / TEAM;

INLINE Value from_earlier_lane(Value value, int distance) {
    return (Value)__shfl_up_sync(WHOLE_WARP, (Shuffled<Value>)value, distance);
}

// Returns the fold of `carry` and the earlier members' values, and folds all values into `carry`.
INLINE Value scan_team(Value value, Value identity, Value &carry) {
    Value before = carry;
    if constexpr (TEAM == 1) {
        carry = combine<FOLD>(carry, value);
        return before;
    }
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const Value earlier = from_earlier_lane(value, distance);
        if (lane >= distance)
            value = combine<FOLD>(earlier, value);
    }
    Value total = (Value)__shfl_sync(WHOLE_WARP, (Shuffled<Value>)value, WARP - 1);
    if constexpr (TEAM > WARP) {
        __shared__ Value totals[THREADS / WARP];
        const int warp = threadIdx.x / WARP;
        __syncthreads();
        if (lane == 0)
            totals[warp] = total;
        __syncthreads();
        total = identity;
        for (int other = 0; other < THREADS / WARP; other++) {
            if (other == warp)
                before = combine<FOLD>(before, total);
            total = combine<FOLD>(total, totals[other]);
        }
    }
    carry = combine<FOLD>(carry, total);
    const Value earlier = from_earlier_lane(value, 1);
    return lane == 0 ? before : combine<FOLD>(before, earlier);
}

INLINE void scan_row(const Kernel &kernel, index_t row) {
    const index_t columns = kernel.columns();
    const Value identity = kernel.identity();
    Value carry = identity;
    for (index_t start = 0; start < columns; start += TEAM * ITEMS) {
        const index_t first = start + threadIdx.x % TEAM * ITEMS;
        Value running[ITEMS];
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            const Value value = first + i < columns ? kernel.value(row, first + i) : identity;
            running[i] = i == 0 ? value : combine<FOLD>(running[i - 1], value);
        }
        const Value before = scan_team(running[ITEMS - 1], identity, carry);
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            if (first + i < columns)
                kernel.finish(row, first + i, combine<FOLD>(before, running[i]));
        }
    }
}

ENTRY(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    wait_for_inputs();
    for_each_block(ceil_div(kernel.rows(), BLOCK_ROWS), [&](index_t block) {
        const index_t row = block * BLOCK_ROWS + threadIdx.x / TEAM;
        if (row < kernel.rows())
            scan_row(kernel, row);
    });
}
