// Sorts each row with one block, by a bitonic network whose comparators all point the same way.
// So a row of any length needs no padding: a comparator that reaches past the end does nothing.
// Ties go by column, which makes the order stable.
//
// Steps that stay within a tile run in shared memory. The others work on the result itself.

constexpr int TILE = 2 * THREADS;

typedef Word<Value> Key;

struct Entry {
    Key key;
    index_t column;
};

// An unsigned number that has the order asked for. NaN is the greatest, and -0 equals 0.
template <class T> INLINE Key key_of(T value) {
    constexpr Key TOP = (Key)1 << (8 * sizeof(Key) - 1);
    Key key;
    if constexpr (IS_FLOAT<T>) {
        const Key bits = value == 0 ? 0 : bit_cast<Key>(value);
        key = value != value ? ~(Key)0 : bits & TOP ? ~bits : bits | TOP;
    } else {
        key = IS_SIGNED<T> ? (Key)value ^ TOP : (Key)value;
    }
    return DESCENDING ? ~key : key;
}

INLINE Entry entry_of(const Kernel &kernel, index_t row, index_t column) {
    return {key_of(kernel.value(row, column)), column};
}

INLINE bool precedes(const Entry &left, const Entry &right) {
    return left.key < right.key || (left.key == right.key && left.column < right.column);
}

// The places that comparator number `pair` joins. The first step of a merge mirrors its two
// halves; the later ones join places that are `distance` apart.
struct Comparator {
    index_t low;
    index_t high;

    INLINE Comparator(index_t pair, index_t distance, bool mirrors) {
        low = 2 * pair - (pair & (distance - 1));
        high = low ^ (mirrors ? 2 * distance - 1 : distance);
    }
};

INLINE void merge_in_tile(Entry *tile, int length, int widest, bool mirrors) {
    for (int distance = widest; distance > 0; distance /= 2) {
        const Comparator places(threadIdx.x, distance, mirrors && distance == widest);
        if (places.high < length && precedes(tile[places.high], tile[places.low])) {
            const Entry low = tile[places.low];
            tile[places.low] = tile[places.high];
            tile[places.high] = low;
        }
        __syncthreads();
    }
}

// Sorts each tile from scratch, or takes each through the last steps of a wider merge.
INLINE void sweep_tiles(const Kernel &kernel, index_t row, bool is_first) {
    __shared__ Entry tile[TILE];
    for (index_t start = 0; start < kernel.columns(); start += TILE) {
        const int length = (int)min(kernel.columns() - start, (index_t)TILE);
        for (int i = threadIdx.x; i < length; i += THREADS)
            tile[i] = entry_of(kernel, row, is_first ? start + i : kernel.placed(row, start + i));
        __syncthreads();
        if (is_first) {
            for (int half = 1; half < length; half *= 2)
                merge_in_tile(tile, length, half, true);
        } else {
            merge_in_tile(tile, length, TILE / 2, false);
        }
        for (int i = threadIdx.x; i < length; i += THREADS)
            kernel.finish(row, start + i, tile[i].column);
        __syncthreads();
    }
}

INLINE void step_across_tiles(const Kernel &kernel, index_t row, index_t distance, bool mirrors) {
    for (index_t pair = threadIdx.x;; pair += THREADS) {
        const Comparator places(pair, distance, mirrors);
        if (places.low >= kernel.columns())
            break;
        if (places.high >= kernel.columns())
            continue;
        const Entry low = entry_of(kernel, row, kernel.placed(row, places.low));
        const Entry high = entry_of(kernel, row, kernel.placed(row, places.high));
        if (precedes(high, low)) {
            kernel.finish(row, places.low, high.column);
            kernel.finish(row, places.high, low.column);
        }
    }
    __syncthreads();
}

ENTRY(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    wait_for_inputs();
    for_each_block(kernel.rows(), [&](index_t row) {
        sweep_tiles(kernel, row, true);
        for (index_t half = TILE; half < kernel.columns(); half *= 2) {
            for (index_t distance = half; distance >= TILE; distance /= 2)
                step_across_tiles(kernel, row, distance, distance == half);
            sweep_tiles(kernel, row, false);
        }
    });
}
