// An epilogue straight from a warp group's registers. The right operand's lines are in the order of
// line_for_runs(), so a lane has a run of neighbouring columns in each span of each of its rows.

constexpr int SPAN_COLUMNS = 4 * COLUMN_RUN;
constexpr int SPANS = TILE_COLUMNS / SPAN_COLUMNS;
constexpr int RUN_GROUPS = COLUMN_RUN / RESULT_LANES;
constexpr int OWN_ROWS = 2 * GROUP_BLOCKS;

// The side inputs of a round of spans are fetched together. Those that are the same in every row,
// such as a bias, take their registers only once.
constexpr int SIDE_ROWS = ROW_SIDE_INPUTS > 0 ? OWN_ROWS : 1;
constexpr int SPAN_SIDES = RUN_GROUPS * (SIDE_INPUTS + (SIDE_ROWS - 1) * ROW_SIDE_INPUTS);
constexpr int FITTING_SPANS = SPAN_SIDES > 0 ? SIDE_REGISTERS / SPAN_SIDES : SPANS;
constexpr int ROUND_SPANS = FITTING_SPANS < 1 ? 1 : FITTING_SPANS < SPANS ? FITTING_SPANS : SPANS;

// Blocks that share the depth leave their sums where the ring was, for each other to read.
INLINE Sums2 *shared_pair(int row, int pair) {
    return (Sums2 *)tile_memory + (row * (TILE_COLUMNS / 8) + pair) * MULTIPLIERS + threadIdx.x;
}

INLINE Sums2 own_pair(const Fragments &sums, int row, int pair) {
    return {{sums[row / 2][pair][row % 2 * 2], sums[row / 2][pair][row % 2 * 2 + 1]}};
}

INLINE void share_sums(const Fragments &sums) {
#pragma unroll
    for (int i = 0; i < OWN_ROWS * TILE_COLUMNS / 8; i++)
        *shared_pair(i % OWN_ROWS, i / OWN_ROWS) = own_pair(sums, i % OWN_ROWS, i / OWN_ROWS);
}

class Epilogue {
    const Kernel &kernel;
    const Place &place;
    index_t rows[OWN_ROWS];
    bool row_exists[OWN_ROWS];
    float sides[ROUND_SPANS][RUN_GROUPS][SIDE_ROWS][SIDE_INPUTS > 0 ? SIDE_INPUTS : 1];

    INLINE index_t group_at(int span, int group) const {
        return plain_div<index_t>(place.column, RESULT_LANES) +
               (span * 4 + (int)(threadIdx.x % 4)) * RUN_GROUPS + group;
    }

    INLINE bool has_group(index_t group) const {
        return TILES_FILL_COLUMNS || group * RESULT_LANES < kernel.columns();
    }

    // A surplus group repeats the first, so that the fetches need no branch between them.
    INLINE index_t safe_group(int span, int group) const {
        return has_group(group_at(span, group)) ? group_at(span, group) : 0;
    }

    INLINE void fetch_round(int first_span) {
#pragma unroll
        for (int i = 0; i < ROUND_SPANS * RUN_GROUPS * SIDE_ROWS; i++) {
            const int row = i % SIDE_ROWS;
            const int group = i / SIDE_ROWS % RUN_GROUPS;
            const int span = i / SIDE_ROWS / RUN_GROUPS;
            if (first_span + span < SPANS)
                kernel.fetch_side_inputs(place.batch, rows[row], safe_group(first_span + span, group),
                                         sides[span][group][row]);
        }
    }

  public:
    // Fetches the first side inputs, and asks the L2 cache for the others.
    INLINE Epilogue(const Kernel &kernel, const Place &place) : kernel(kernel), place(place) {
        const unsigned first_row = threadIdx.x % GROUP_THREADS / WARP * 16 + threadIdx.x % WARP / 4;
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++)
            row_exists[i] =
                find_row(kernel, place, first_block() + i / 2, first_row + i % 2 * 8, rows[i]);
        if constexpr (SPLIT_K == 1) {
#pragma unroll
            for (int i = ROUND_SPANS * SIDE_ROWS; i < SPANS * SIDE_ROWS; i++)
                kernel.prefetch_side_inputs(place.batch, rows[i % SIDE_ROWS],
                                            safe_group(i / SIDE_ROWS, 0));
            fetch_round(0);
        }
    }

    INLINE void finish(const Fragments &sums) {
#pragma unroll
        for (int span = 0; span < SPANS; span++) {
            if (span > 0 && span % ROUND_SPANS == 0)
                fetch_round(span);
#pragma unroll
            for (int row = 0; row < OWN_ROWS; row++) {
                float run[COLUMN_RUN];
#pragma unroll
                for (int i = 0; i < COLUMN_RUN; i++)
                    run[i] = own_pair(sums, row, (span * COLUMN_RUN + i) / 2).at[i % 2];
#pragma unroll
                for (int group = 0; group < RUN_GROUPS; group++) {
                    if (row_exists[row] && has_group(group_at(span, group)))
                        kernel.store_results(place.batch, rows[row], group_at(span, group),
                                             run + group * RESULT_LANES,
                                             sides[span % ROUND_SPANS][group][row % SIDE_ROWS]);
                }
            }
        }
    }

    // Each block takes its turn of the runs, and adds their parts in a fixed order.
    INLINE void finish_shared() const {
        const unsigned first_row = threadIdx.x % GROUP_THREADS / WARP * 16 + threadIdx.x % WARP / 4;
#pragma unroll 2
        for (unsigned turn = place.part; turn < SPANS * OWN_ROWS; turn += SPLIT_K) {
            const int own_row = turn % OWN_ROWS;
            const int span = turn / OWN_ROWS;
            index_t row;
            const bool exists = find_row(kernel, place, first_block() + own_row / 2,
                                         first_row + own_row % 2 * 8, row);
            float run[COLUMN_RUN] = {};
            float inputs[RUN_GROUPS][SIDE_INPUTS > 0 ? SIDE_INPUTS : 1];
#pragma unroll
            for (int group = 0; group < RUN_GROUPS; group++)
                kernel.fetch_side_inputs(place.batch, row, safe_group(span, group), inputs[group]);
#pragma unroll
            for (int i = 0; i < SPLIT_K * COLUMN_RUN / 2; i++) {
                const int pair = i % (COLUMN_RUN / 2);
                const Sums2 part = OtherBlock(i / (COLUMN_RUN / 2))
                                       .read(shared_pair(own_row, span * COLUMN_RUN / 2 + pair));
                run[2 * pair] += part.at[0];
                run[2 * pair + 1] += part.at[1];
            }
#pragma unroll
            for (int group = 0; group < RUN_GROUPS; group++) {
                if (exists && has_group(group_at(span, group)))
                    kernel.store_results(place.batch, row, group_at(span, group),
                                         run + group * RESULT_LANES, inputs[group]);
            }
        }
    }
};
