// What a mixed GEMM keeps in shared memory, and how a lane decodes its part of it.
//
// A *stage* of the weights is a line of codes for each of the tile's columns, and is as deep as
// several k-tiles of the left operand. The k-tiles, the codes and their scalings each have a ring.
//
// The weights are the tensor cores' 16-row operand, and the tile's rows their narrow one. A warp
// has STRIPS *strips* of 16 columns, and in each a lane has two neighbours. WARPS_DEEP warps with
// the same columns take the k-tiles in turn.

constexpr int STAGE_DEPTH = LINE_BYTES * 8 / CODE_BITS;
constexpr int STAGE_K_TILES = STAGE_DEPTH / LINE_ELEMENTS;
constexpr int STAGE_TURNS = STAGE_K_TILES / WARPS_DEEP;
constexpr int STAGE_BLOCKS = STAGE_DEPTH / SCALING_DEPTH;
constexpr int K_TILE_RUNS = LINE_ELEMENTS / RUN_CODES;
constexpr int STRIPS = TILE_COLUMNS / WARPS_ACROSS / 16;
constexpr int MULTIPLIERS = WARP * WARPS_ACROSS * WARPS_DEEP;
constexpr int MULTIPLIERS_BARRIER = 1;

constexpr bool REFILLS_TERMS = TERM_STAGES * SPLIT_K * STAGE_DEPTH < DEPTH;

constexpr int LEFT_BYTES = TILE_ROWS * LINE_BYTES;
constexpr int CODE_BYTES = TILE_COLUMNS * LINE_BYTES;
constexpr int CODES_OFFSET = LEFT_STAGES * LEFT_BYTES;
constexpr int TERMS_OFFSET = CODES_OFFSET + STAGES * CODE_BYTES;

typedef float Fragments[STRIPS][TILE_ROWS / 8][4];

INLINE char *left_k_tile(int slot) {
    return tile_memory + slot * LEFT_BYTES;
}

INLINE char *stage_codes(int slot) {
    return tile_memory + CODES_OFFSET + slot * CODE_BYTES;
}

// The terms are [TERM_STAGES][STAGE_BLOCKS][TERMS][TILE_COLUMNS].
INLINE term_t *stage_terms(int slot, unsigned block, unsigned column) {
    return (term_t *)(tile_memory + TERMS_OFFSET) +
           (slot * STAGE_BLOCKS + block) * TERMS * TILE_COLUMNS + column;
}

INLINE int warp_depth() {
    return WARPS_DEEP == 1 ? 0 : (unsigned)warp_number() / WARPS_ACROSS;
}

// The first of a pair in the warp's first strip. Lane l has pair l / 4.
INLINE unsigned pair_column(unsigned pair) {
    return threadIdx.x / WARP % WARPS_ACROSS * 16 * STRIPS + 2 * pair;
}

// The last four pairs of a strip swap sides, so that the lines read together lie in different
// banks.
INLINE unsigned swap_sides(unsigned column) {
    return column ^ column / 8 % 2;
}

INLINE int count_stages(const Place &place) {
    return ceil_div(place.k_tile_count, STAGE_K_TILES);
}

INLINE int first_stage(const Place &place) {
    return plain_div<index_t>(place.first_k_tile, STAGE_K_TILES);
}

// A surplus column repeats the last.
INLINE index_t column_at(const Kernel &kernel, const Place &place, int line) {
    return min(place.column + line, kernel.columns() - 1);
}

// Each of TEAM threads does its share of COUNT stages. Two neighbours take the same column, and so
// read a whole sector. A surplus block repeats the last: the left operand has zeros there.
template <int TEAM, int COUNT>
INLINE void fetch_scalings(const Kernel &kernel, const Place &place, int first, int first_slot,
                           unsigned member) {
    constexpr int GROUPS = STAGE_BLOCKS / SCALING_LANES;
    constexpr int LAST_GROUP = (DEPTH - 1) / SCALING_DEPTH / SCALING_LANES;
    constexpr int TOGETHER = COUNT % 2 == 0 ? 2 : 1;
    constexpr unsigned ITEMS = COUNT * TILE_COLUMNS;
#pragma unroll(STAGE_BLOCKS *TERMS * sizeof(term_t) > 16 ? 2 : COUNT > 1 ? 8 : 4)
    for (unsigned start = 0; start < ITEMS; start += TEAM) {
        const unsigned item = ITEMS % TEAM == 0 ? start + member : min(start + member, ITEMS - 1);
        const int line = item / TOGETHER % TILE_COLUMNS;
        const int stage = item / TOGETHER / TILE_COLUMNS * TOGETHER + item % TOGETHER;
        Scaling scalings[STAGE_BLOCKS];
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
            load_scalings(kernel, place.batch, column_at(kernel, place, line),
                          min((first_stage(place) + first + stage) * GROUPS + group, LAST_GROUP),
                          scalings + group * SCALING_LANES);
#pragma unroll
        for (int i = 0; i < STAGE_BLOCKS * TERMS; i++)
            stage_terms(first_slot + stage, 0, swap_sides(line))[i * TILE_COLUMNS] =
                scalings[i / TERMS].terms[i % TERMS];
    }
}

// Reads a lane's columns of a stage, from some depth on.
class StageReader {
    struct alignas(2 * sizeof(term_t)) TermPair {
        term_t at[2];
    };

    unsigned codes;
    const term_t *terms;

    // The bits of a depth and of a further one are apart, so both pass through the swizzle.
    INLINE const char *codes_at(int strip, int side, int byte) const {
        return stage_codes(0) + (codes ^ byte ^ side * (LINE_BYTES + CHUNK_BYTES)) +
               16 * strip * LINE_BYTES;
    }

  public:
    INLINE StageReader(int slot, int term_slot, unsigned depth) {
        const unsigned lane = threadIdx.x % WARP;
        const unsigned line = swap_sides(CODES_ARE_SHUFFLED ? pair_column(lane % 8) + lane / 8 % 2
                                                            : pair_column(lane / 4));
        codes = slot * CODE_BYTES + line * LINE_BYTES +
                (line % 8 * CHUNK_BYTES ^ depth * CODE_BITS / 8);
        terms = stage_terms(term_slot, depth / SCALING_DEPTH, pair_column(lane / 4));
    }

    INLINE StageReader further(int depth) const {
        StageReader moved = *this;
        moved.codes ^= depth * CODE_BITS / 8;
        moved.terms += depth / SCALING_DEPTH * TERMS * TILE_COLUMNS;
        return moved;
    }

    // Of shuffled codes a lane gets only its own word, as the run's first.
    static INLINE int own_pair() {
        return CODES_ARE_SHUFFLED ? 0 : threadIdx.x % 4;
    }

    INLINE void read(int strip, int depth, PackedRun (&runs)[2]) const {
        constexpr int BYTES = RUN_BYTES < CHUNK_BYTES ? RUN_BYTES : CHUNK_BYTES;
        if constexpr (CODES_ARE_SHUFFLED) {
            load_matrices(shared_address(codes_at(strip, 0, depth * CODE_BITS / 8)),
                          runs[0].words[0], runs[1].words[0]);
        } else {
#pragma unroll
            for (int i = 0; i < 2 * RUN_BYTES / BYTES; i++) {
                const int byte = i / 2 * BYTES;
                const Words words = load_words<Path::PLAIN, BYTES>(
                    codes_at(strip, i % 2, depth * CODE_BITS / 8 + byte));
                memcpy(runs[i % 2].words + byte / 4, &words, BYTES);
            }
        }
#pragma unroll
        for (int i = 0; i < RUN_BLOCKS * TERMS; i++) {
            const TermPair pair =
                *(const TermPair *)(terms + 16 * strip +
                                    (depth / SCALING_DEPTH * TERMS + i) * TILE_COLUMNS);
            runs[0].scalings[i / TERMS].terms[i % TERMS] = pair.at[0];
            runs[1].scalings[i / TERMS].terms[i % TERMS] = pair.at[1];
        }
    }

    // A run of a strip, as the 16-bit operands of two products.
    INLINE void decode(int strip, int depth, unsigned (*operands)[4]) const {
        PackedRun runs[2];
        read(strip, depth, runs);
#pragma unroll
        for (int side = 0; side < 2; side++) {
            unsigned pairs[4];
            decode_pairs(runs[side], own_pair(), pairs);
#pragma unroll
            for (int group = 0; group < 4; group++)
                operands[group / 2][group % 2 * 2 + side] = pairs[group];
        }
    }
};
