// An epilogue straight from a warp group's registers. The right operand's lines are in the order of
// line_for_runs(), so a lane has a run of neighbouring columns in each span of each of its rows.

constexpr int SPAN_COLUMNS = 4 * COLUMN_RUN;
constexpr int SPANS = TILE_COLUMNS / SPAN_COLUMNS;
constexpr int RUN_GROUPS = COLUMN_RUN / RESULT_LANES;
constexpr int OWN_ROWS = 2 * GROUP_BLOCKS;

// Side inputs are fetched as early as there are registers for them. Those that are the same in
// every row, such as a bias, take their registers only once.
constexpr int SIDE_ROWS = ROW_SIDE_INPUTS > 0 ? OWN_ROWS : 1;
constexpr int SPAN_SIDES = RUN_GROUPS * (SIDE_INPUTS + (SIDE_ROWS - 1) * ROW_SIDE_INPUTS);

INLINE constexpr int spans_in(int registers, int least) {
    const int spans = SPAN_SIDES > 0 ? registers / SPAN_SIDES : SPANS;
    return spans < least ? least : spans < SPANS ? spans : SPANS;
}

constexpr bool HAS_SHORT_SUMS = HAS_CORRECTIONS || HAS_FLOAT8;
constexpr int EARLY_SPANS = spans_in(SIDE_REGISTERS, !HAS_SHORT_SUMS && !HAS_BYTES);

// Each span that is stored frees its registers, as does the end of a product by short sums.
INLINE constexpr int spans_fetched_before(int span) {
    const int freed = (HAS_SHORT_SUMS ? (HAS_FLOAT8 ? TILE_COLUMNS : PART_COLUMNS) / 2 + 16 : 0) +
                      span * (OWN_ROWS * COLUMN_RUN + SPAN_SIDES);
    return span < 0 ? EARLY_SPANS : spans_in(SIDE_REGISTERS + freed, span + 1);
}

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
    float sides[SPANS][RUN_GROUPS][SIDE_ROWS][SIDE_INPUTS > 0 ? SIDE_INPUTS : 1];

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

    // Calls `work` with the number of the merged matmul that has the tile, or with -1. A branch
    // round each group would keep the compiler from overlapping them.
    template <int PART = 0, class Work> INLINE void in_own_part(Work work) const {
        if constexpr (PART + 1 >= TILE_PARTS)
            work(Number<TILE_PARTS - 1>{});
        else if (kernel.is_in_part(place.column, PART))
            work(Number<PART>{});
        else
            in_own_part<PART + 1>(work);
    }

    template <int FIRST, int END> INLINE void fetch_spans(int part) {
#pragma unroll
        for (int i = FIRST * RUN_GROUPS * SIDE_ROWS; i < END * RUN_GROUPS * SIDE_ROWS; i++) {
            const int row = i % SIDE_ROWS;
            const int group = i / SIDE_ROWS % RUN_GROUPS;
            const int span = i / SIDE_ROWS / RUN_GROUPS;
            kernel.fetch_side_inputs(place.batch, rows[row], safe_group(span, group),
                                     sides[span][group][row], part);
        }
    }

    INLINE void finish_run(const Fragments &sums, int row, int span, int part) const {
        sum_t run[COLUMN_RUN];
#pragma unroll
        for (int i = 0; i < COLUMN_RUN; i++)
            run[i] = own_pair(sums, row, (span * COLUMN_RUN + i) / 2).at[i % 2];
#pragma unroll
        for (int group = 0; group < RUN_GROUPS; group++) {
            if (has_group(group_at(span, group)))
                kernel.store_results(place.batch, rows[row], group_at(span, group),
                                     run + group * RESULT_LANES,
                                     sides[span][group][row % SIDE_ROWS], part);
        }
    }

    template <int SPAN> INLINE void finish_from(const Fragments &sums, int part) {
        fetch_spans<spans_fetched_before(SPAN - 1), spans_fetched_before(SPAN)>(part);
#pragma unroll
        for (int row = 0; row < OWN_ROWS; row++) {
            if (TILES_FILL_ROWS || row_exists[row])
                finish_run(sums, row, SPAN, part);
        }
        if constexpr (SPAN + 1 < SPANS)
            finish_from<SPAN + 1>(sums, part);
    }

    // Half of the code, for an epilogue that would not fit the instruction cache. The lower rows of
    // each fragment move up after the first turn.
    INLINE void finish_halves(Fragments &sums, int part) {
        fetch_spans<EARLY_SPANS, SPANS>(part);
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
#pragma unroll
            for (int i = 0; i < GROUP_BLOCKS; i++) {
                if (TILES_FILL_ROWS || row_exists[2 * i]) {
#pragma unroll
                    for (int span = 0; span < SPANS; span++)
                        finish_run(sums, 2 * i, span, part);
                }
                rows[2 * i] = rows[2 * i + 1];
                row_exists[2 * i] = row_exists[2 * i + 1];
#pragma unroll
                for (int j = 0; j < TILE_COLUMNS / 4; j++)
                    sums[i][j / 2][j % 2] = sums[i][j / 2][2 + j % 2];
            }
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
            for (int i = EARLY_SPANS * SIDE_ROWS; i < SPANS * SIDE_ROWS; i++)
                kernel.prefetch_side_inputs(place.batch, rows[i % SIDE_ROWS],
                                            safe_group(i / SIDE_ROWS, 0));
            in_own_part([&](auto part) { fetch_spans<0, EARLY_SPANS>(part.VALUE); });
        }
    }

    INLINE void finish(Fragments &sums) {
        in_own_part([&](auto part) {
            if constexpr (IS_ROLLED && ROW_SIDE_INPUTS == 0 && spans_fetched_before(0) == SPANS)
                finish_halves(sums, part.VALUE);
            else
                finish_from<0>(sums, part.VALUE);
        });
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
            sum_t run[COLUMN_RUN] = {};
            float inputs[RUN_GROUPS][SIDE_INPUTS > 0 ? SIDE_INPUTS : 1];
#pragma unroll
            for (int group = 0; group < RUN_GROUPS; group++)
                kernel.fetch_side_inputs(place.batch, row, safe_group(span, group), inputs[group]);
#pragma unroll
            for (int i = 0; i < SPLIT_K * COLUMN_RUN / 2; i++) {
                const int pair = i % (COLUMN_RUN / 2);
                const Sums2 part = OtherBlock(i / (COLUMN_RUN / 2))
                                       .read(shared_pair(own_row, span * COLUMN_RUN / 2 + pair));
                run[2 * pair] = add(run[2 * pair], part.at[0]);
                run[2 * pair + 1] = add(run[2 * pair + 1], part.at[1]);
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
