// A block holds a row in registers, and finds the last entry to keep one bit at a time (radix
// select). Up to SLOTS entries then go through a bitonic network in shared memory. Its comparators
// all point the same way, so it needs no padding: one that reaches past the end does nothing.

constexpr int WARPS = THREADS / WARP;

struct __align__(2 * sizeof(Key)) Entry {
    Key key;
    int place;
};

INLINE bool precedes(const Entry &left, const Entry &right) {
    return left.key < right.key || (left.key == right.key && left.place < right.place);
}

INLINE int sum_of_warp(int value) {
#if GPU_ARCH >= 80
    return __reduce_add_sync(WHOLE_WARP, value);
#else
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(WHOLE_WARP, value, distance);
    return value;
#endif
}

// Counts the block's items for which a test holds. Two arrays take turns, which spares a barrier.
struct Counter {
    int turn = 0;

    template <class Test> INLINE int count(Test holds) {
        __shared__ int counts[2][WARPS];
        const int lane = threadIdx.x % WARP;
        int own = 0;
#pragma unroll
        for (int item = 0; item < ITEMS; item++)
            own += holds(item);
        own = sum_of_warp(own);
        turn ^= 1;
        if (lane == 0)
            counts[turn][threadIdx.x / WARP] = own;
        __syncthreads();
        return sum_of_warp(lane < WARPS ? counts[turn][lane] : 0);
    }
};

// An entry that exactly `kept` of the row precede. Places decide only where its key is shared.
INLINE Entry find_bound(const Key (&keys)[ITEMS], int length, int kept) {
    Counter counter;
    Entry bound = {LAST_KEY, length};
    int count = length;
    for (Key low = 0; count != kept && low < bound.key;) {
        const Key middle = low + (bound.key - low) / 2;
        const int found = counter.count([&](int item) { return keys[item] <= middle; });
        if (found < kept) {
            low = middle + 1;
        } else {
            bound.key = middle;
            count = found;
        }
    }
    for (int low = 0; count != kept;) {
        const Entry middle = {bound.key, (low + bound.place) / 2};
        const int found = counter.count([&](int item) {
            return precedes({keys[item], place_of(threadIdx.x, item)}, middle);
        });
        if (found < kept) {
            low = middle.place + 1;
        } else {
            bound = middle;
            count = found;
        }
    }
    return bound;
}

// The first step of a merge mirrors its two halves; the later ones join slots `distance` apart.
// Up to a distance of WARP, each warp stays among slots of its own.
INLINE void sort_slots(Entry *slots, int count) {
    for (int half = 1; half < count; half *= 2) {
        for (int distance = half; distance > 0; distance /= 2) {
            if (distance >= WARP)
                __syncthreads();
            else
                __syncwarp();
#pragma unroll
            for (int first = 0; first < SLOTS / 2; first += THREADS) {
                const int pair = first + threadIdx.x;
                const int low = 2 * pair - (pair & (distance - 1));
                const int high = low ^ (distance == half ? 2 * distance - 1 : distance);
                if (high < count) {
                    const Entry left = slots[low];
                    const Entry right = slots[high];
                    if (precedes(right, left)) {
                        slots[low] = right;
                        slots[high] = left;
                    }
                }
            }
        }
    }
}

INLINE void sort_row(const Kernel &kernel, index_t row) {
    __shared__ Entry slots[SLOTS];
    __shared__ int filled;
    const int length = (int)kernel.groups() * LANES;
    const int kept = (int)kernel.columns();
    Key keys[ITEMS];
    load_keys(kernel, row, threadIdx.x, keys);
    if (threadIdx.x == 0)
        filled = 0;
    const Entry bound = find_bound(keys, length, kept);
#pragma unroll
    for (int item = 0; item < ITEMS; item++) {
        const Entry entry = {keys[item], place_of(threadIdx.x, item)};
        if (precedes(entry, bound))
            slots[kept == length ? entry.place : atomicAdd(&filled, 1)] = entry;
    }
    __syncthreads();
    sort_slots(slots, kept);
    __syncthreads();
    for (int column = threadIdx.x; column < kept; column += THREADS)
        kernel.finish(row, column, slots[column].place);
    if constexpr (sizeof(index_t) == 8)
        __syncthreads(); // the next row reuses the shared memory
}

ENTRY(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    wait_for_inputs();
    for_each_block(kernel.rows(), [&](index_t row) { sort_row(kernel, row); });
}
