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

struct Item {
    Key key = LAST_KEY;
    int number = ITEMS; // whose place is past the end
};

// Finds a member's two least items that are not taken, which mostly last for several rounds.
INLINE void find_least(const Key (&keys)[ITEMS], u32 taken, Item &first, Item &second) {
    first = second = Item();
#pragma unroll
    for (int i = ITEMS - 1; i >= 0; i--) {
        const bool is_left = !(taken >> i & 1);
        const bool is_first = is_left && keys[i] <= first.key;
        const bool is_second = is_left && keys[i] <= second.key;
        second = is_first ? first : is_second ? Item{keys[i], i} : second;
        first = is_first ? Item{keys[i], i} : first;
    }
}

INLINE void select_in_row(const Kernel &kernel, index_t row, bool is_live) {
    const int member = threadIdx.x % TEAM;
    const int kept = (int)kernel.columns();
    Key keys[ITEMS];
    load_keys(kernel, row, member, keys);
    Item first, second;
    find_least(keys, 0, first, second);
    int known = 2; // of those two
    u32 taken = 0;
    u32 own_result = 0;
#pragma unroll 1
    for (int round = 0; round < kept; round++) {
        if (round >= 2 && __any_sync(WHOLE_WARP, known == 0)) {
            find_least(keys, taken, first, second);
            known = 2;
        }
        const bool is_least = first.key == least_of_team(first.key);
        const u32 place = is_least ? place_of(member, first.number) : ~0u;
        const u32 winner = least_of_team(place);
        if (place == winner) {
            taken |= 1u << first.number;
            first = second;
            known--;
        }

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
