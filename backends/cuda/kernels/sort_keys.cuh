// What the three ways to sort share. They order unsigned keys, and ties by place, so all are
// stable.

typedef Word<Value> Key;

constexpr Key LAST_KEY = ~(Key)0;
constexpr int ITEMS = STEPS * LANES;

// NaN is the greatest value, and -0 equals 0.
template <class T> INLINE Key key_of(T value) {
    constexpr Key TOP = (Key)1 << (8 * sizeof(Key) - 1);
    Key key;
    if constexpr (IS_FLOAT<T>) {
        const Key bits = bit_cast<Key>(value + (T)0);
        key = value != value ? LAST_KEY : bits ^ (-(bits / TOP) | TOP);
    } else {
        key = IS_SIGNED<T> ? (Key)value ^ TOP : (Key)value;
    }
    return DESCENDING ? ~key : key;
}

// A team of TEAM threads holds a row in registers. A member's places rise with its items.
INLINE int place_of(int member, int item) {
    return (item / LANES * TEAM + member) * LANES + item % LANES;
}

// Places past the end get the last key.
INLINE void load_keys(const Kernel &kernel, index_t row, int member, Key (&keys)[ITEMS]) {
    const index_t groups = kernel.groups();
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        const index_t group = step * TEAM + member;
        Value values[LANES];
        kernel.values(row, min(group, groups - 1), values);
#pragma unroll
        for (int i = 0; i < LANES; i++)
            keys[step * LANES + i] = group < groups ? key_of(values[i]) : LAST_KEY;
    }
}
