// Fetches a tile's right operand into the ring.

class RightProducer {
    const Kernel &kernel;
    const Place &place;

  public:
    INLINE RightProducer(const Kernel &kernel, const Place &place) : kernel(kernel), place(place) {
    }

    INLINE void fetch(int k_tile, int stage) const {
        fetch_k_tile<&Kernel::right, RIGHT_LANES, TILE_COLUMNS, RIGHT_LINES_ARE_ADJACENT,
                     COLUMN_RUN>(kernel, right_k_tile(stage), place.batch, place.column,
                                 kernel.columns(), first_chunk_of(place.first_k_tile + k_tile));
    }
};

// The first row of tiles asks the L2 cache for the weights from k-tile `first` on.
template <auto METHOD = &Kernel::right>
INLINE void prefetch_weights(const Kernel &kernel, const Place &place, int first) {
    if constexpr (RIGHT_IS_CONSTANT && RIGHT_LANES == DIRECT) {
        const int lines = place.row == 0 ? (place.k_tile_count - first) * TILE_COLUMNS : 0;
#pragma unroll 1
        for (int item = producer(); item < lines; item += PRODUCERS) {
            const index_t column = place.column + (unsigned)item % TILE_COLUMNS;
            const index_t k_tile = place.first_k_tile + first + (unsigned)item / TILE_COLUMNS;
            bool is_present;
            const void *from =
                (kernel.*METHOD)(place.batch, column, first_chunk_of(k_tile), is_present);
            if (is_present && column < kernel.columns())
                prefetch(from);
        }
    }
}

// Weights do not depend on the kernel before this one, so up to `most` k-tiles of them load while
// it still runs. Returns how many did.
template <class Test>
INLINE int fetch_weights_early(const Place &place, RightProducer &right, int most,
                               Test has_inputs) {
    int k_tile = 0;
    if constexpr (RIGHT_IS_CONSTANT) {
#pragma unroll 1
        for (; k_tile < min(most, place.k_tile_count) && !has_inputs(); k_tile++)
            right.fetch(k_tile, k_tile);
    }
    return k_tile;
}

// Fetches into the empty ring whatever of a k-tile did not load early.
INLINE void complete_k_tile(const Kernel &kernel, const Place &place, RightProducer &right,
                            int k_tile, bool has_weights) {
    fetch_left(kernel, place, k_tile, k_tile);
    if (!RIGHT_IS_CONSTANT || !has_weights)
        right.fetch(k_tile, k_tile);
}
