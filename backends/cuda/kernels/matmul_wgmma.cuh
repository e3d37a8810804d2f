// A matmul's products on Hopper. Some warps only fetch, and the others only start asynchronous
// products; for each stage, one barrier says that it is full and another that it is free again.

constexpr int K_TILE_STEPS = 4; // each takes two chunks of every line
constexpr int GROUP_THREADS = 128;
constexpr int GROUP_BLOCKS = WARP_ROWS / 16; // a warp group's products of 64 rows

// A product that is still running keeps its stage, which only a long ring can afford.
constexpr int PRODUCTS_RUNNING = DEFERS || (STAGES >= 4 && !HAS_CORRECTIONS && !HAS_FLOAT8);

// Numbered barriers.
constexpr int CONSUMERS_DONE = 1;
constexpr int FIRST_TURN = 2;

// Two groups that split float32 take turns, so that one splits while the other multiplies.
constexpr bool TAKES_TURNS = HAS_CORRECTIONS && !DEFERS && MULTIPLIERS == 2 * GROUP_THREADS;

INLINE void start_turns() {
    if (TAKES_TURNS && warp_number() >= 4)
        pass_by<MULTIPLIERS>(FIRST_TURN);
}

struct Barriers {
    Ring<STAGES> k_tiles;
    unsigned long long converted[STAGES];
    Ring<PATCH_STAGES> patches;
    unsigned long long inputs_ready;
};

INLINE Barriers &barriers() {
    return *(Barriers *)(tile_memory + BARRIER_OFFSET);
}

INLINE void make_barriers(int producers, int consumer_warps) {
    barriers().k_tiles.make(producers, consumer_warps);
#pragma unroll
    for (int stage = 0; stage < STAGES && CONVERTERS > 0; stage++)
        make_barrier(barriers().converted[stage], CONVERTERS);
}

// Which of the tile's blocks of 64 rows this warp group's first is.
INLINE int first_block() {
    return (unsigned)warp_number() % WARPS_DOWN / 4 * GROUP_BLOCKS;
}

INLINE void pin_fragments(Fragments &sums) {
#pragma unroll
    for (int block = 0; block < GROUP_BLOCKS; block++)
        pin_sums(sums[block]);
}

// Both forms of multiply_k_tile() add the first `steps` steps of a stage to the sums.
// `left(block, step)` is the chunk at which those rows start, in groups GROUP_BYTES apart.

#if OPERAND != OPERAND_SPLIT_F32

INLINE void wait_for_k_tile(Cursor<STAGES> at) {
    barriers().k_tiles.wait_until_full(at);
}

struct RunningProduct {};

INLINE void end_products(Fragments &sums, RunningProduct &) {
    wait_for_products<0>();
    pin_fragments(sums);
}

template <int GROUP_BYTES, int STEPS, class Left>
INLINE void multiply_k_tile(Left left, int stage, Fragments &sums, RunningProduct &) {
    const unsigned right = chunk_number(right_k_tile(stage));
#if HAS_FLOAT8
    // The tensor cores keep only 14 bits of such a sum, so they are given one k-tile at a time.
#pragma unroll
    for (int block = 0; block < GROUP_BLOCKS; block++) {
        float part[TILE_COLUMNS / 8][4];
        begin_products();
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            wgmma_tiles(part, describe_tile<GROUP_BYTES>(left(block, step)),
                        describe_tile(right + 2 * step), step > 0);
        commit_products();
        wait_for_products<0>();
        pin_sums(part);
#pragma unroll
        for (int i = 0; i < TILE_COLUMNS / 2; i++)
            sums[block][i / 4][i % 4] += part[i / 4][i % 4];
    }
#else
    begin_products();
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
#pragma unroll
        for (int block = 0; block < GROUP_BLOCKS; block++)
            wgmma_tiles(sums[block], describe_tile<GROUP_BYTES>(left(block, step)),
                        describe_tile(right + 2 * step), true);
    }
    commit_products();
    wait_for_products<PRODUCTS_RUNNING>();
#endif
}

#else

// float32 as high + low, where high is a tf32 number. Then
//
//     a * b = high(a) * high(b) + a * low(b) + low(a) * b
//
// to 2^-21, and the last two terms need only bfloat16, in which one product does both. All have
// float32's range, so nothing is scaled. An infinity or NaN takes part in the first term alone.

constexpr unsigned TF32_BITS = 0xffffe000u;

// The tensor cores cut an operand to its high part. Half a unit more makes that a rounding.
template <bool IS_LEFT> constexpr unsigned ROUNDING = IS_LEFT ? 0x1000u : 0;

// A value and its low part, in one order for the left operand and in the other for the right.
template <bool IS_LEFT> INLINE unsigned pack_correction(float whole, float low) {
    unsigned packed;
    asm volatile("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;"
                 : "=r"(packed)
                 : "f"(IS_LEFT ? low : whole), "f"(IS_LEFT ? whole : low));
    return packed;
}

template <bool IS_LEFT, int COUNT>
INLINE void split(unsigned *values, unsigned (&corrections)[COUNT]) {
    float lows[COUNT];
    float probe = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const float whole = bit_cast<float>(values[i]);
        values[i] += ROUNDING<IS_LEFT>;
        lows[i] = whole - bit_cast<float>(values[i] & TF32_BITS);
        corrections[i] = pack_correction<IS_LEFT>(whole, lows[i]);
        if (i % 2 == 1)
            probe = __fmaf_rn(lows[i - 1], lows[i], probe);
    }
    if (__builtin_expect(__all_sync(WHOLE_WARP, fabsf(probe) < infinity<float>()), 1))
        return;

        // Some value may not be finite, or be too large to round.
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        asm volatile("" : "+r"(values[i]));
        const unsigned bits = values[i] - ROUNDING<IS_LEFT>;
        const float whole = bit_cast<float>(bits);
        const unsigned unrounded =
            pack_correction<IS_LEFT>(whole, whole - bit_cast<float>(bits & TF32_BITS));
        if (!(fabsf(whole) < 0x1p127f)) {
            values[i] = bits;
            corrections[i] = fabsf(whole) < infinity<float>() ? unrounded : 0;
        }
    }
}

// The work of the CONVERTERS threads, who come just before the producers.
INLINE void convert_k_tiles(int count, Cursor<STAGES> &cursor) {
    constexpr int CHUNKS = RIGHT_BYTES / CHUNK_BYTES;
    constexpr int AT_ONCE = TILE_COLUMNS % 64 == 0 ? 4 : TILE_COLUMNS % 48 == 0 ? 3 : 2;
#pragma unroll 1
    for (int k_tile = 0; k_tile < count; k_tile++) {
        barriers().k_tiles.wait_until_full(cursor);
        uint4 *own = (uint4 *)right_k_tile(cursor.slot) + threadIdx.x % GROUP_THREADS;
#pragma unroll
        for (int first = 0; first < CHUNKS; first += AT_ONCE * GROUP_THREADS) {
            alignas(16) unsigned values[4 * AT_ONCE];
            alignas(16) unsigned corrections[4 * AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                ((uint4 *)values)[i] = own[first + i * CONVERTERS];
            split<false>(values, corrections);
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                own[CHUNKS + first + i * CONVERTERS] = ((uint4 *)corrections)[i];
        }
        publish_tiles();
        arrive(barriers().converted[cursor.slot]);
        cursor.advance();
    }
}

INLINE void wait_for_k_tile(Cursor<STAGES> at) {
    wait_for_phase(IS_PRESPLIT ? barriers().k_tiles.full[at.slot] : barriers().converted[at.slot],
                   at.parity);
}

// The tensor cores add with rounding toward zero, so they are given only short sums. A group that
// DEFERS leaves each running, and adds it up only once it has split the rows for the next.
struct RunningProduct {
    float part[PART_COLUMNS / 8][4];
};

// Adds the product that comes before number `next` of a k-tile, or ends the k-tile before.
INLINE void add_part(Fragments &sums, RunningProduct &running, int next) {
    constexpr int PARTS = TILE_COLUMNS / PART_COLUMNS;
    const int number = (next + GROUP_BLOCKS * PARTS - 1) % (GROUP_BLOCKS * PARTS);
    wait_for_products<0>();
    pin_sums(running.part);
#pragma unroll
    for (int i = 0; i < PART_COLUMNS / 2; i++)
        sums[number / PARTS][number % PARTS * (PART_COLUMNS / 8) + i / 4][i % 4] +=
            running.part[i / 4][i % 4];
}

INLINE void end_products(Fragments &sums, RunningProduct &running) {
    if constexpr (DEFERS)
        add_part(sums, running, 0);
}

// The registers of a running product must not change, so the next operands move in after it. The
// assembler would drop a plain move and then overwrite them early; it cannot know that this is one.
template <int COUNT> INLINE void move_operands(unsigned *operands) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("xor.b32 %0, %0, %1;" : "+r"(operands[i]) : "r"(blockIdx.y) : "memory");
}

template <int GROUP_BYTES, int STEPS, class Left>
INLINE void multiply_k_tile(Left left, int stage, Fragments &sums, RunningProduct &running) {
    const unsigned right = chunk_number(right_k_tile(stage));
    const unsigned row = threadIdx.x % GROUP_THREADS / WARP * 16 + threadIdx.x % 16;
    const unsigned own =
        row / 8 * (GROUP_BYTES / CHUNK_BYTES) + row % 8 * LINE_CHUNKS + threadIdx.x % WARP / 16;
#pragma unroll
    for (int block = 0; block < GROUP_BLOCKS; block++) {
        unsigned high[STEPS][4];
        unsigned corrections[4 * STEPS];
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const unsigned chunk = left(block, step) + own;
            load_matrices(chunk_address(chunk ^ (chunk / LINE_CHUNKS % 8)), high[step]);
        }
        split<true>(high[0], corrections);
#pragma unroll
        for (int first = 0; first < TILE_COLUMNS; first += PART_COLUMNS) {
            const int number = (block * TILE_COLUMNS + first) / PART_COLUMNS;
            const unsigned lines = right + first * LINE_CHUNKS;
            if constexpr (DEFERS)
                add_part(sums, running, number);
            if (DEFERS && first == 0 && GROUP_BLOCKS == 1) {
                move_operands<4 * STEPS>(high[0]);
                move_operands<4 * STEPS>(corrections);
            }
            if constexpr (TAKES_TURNS)
                meet<MULTIPLIERS>(FIRST_TURN + threadIdx.x / GROUP_THREADS);
            begin_products();
#pragma unroll
            for (int step = 0; step < STEPS; step++)
                wgmma_corrections(running.part, *(unsigned(*)[4]) & corrections[4 * step],
                                  describe_tile(lines + RIGHT_BYTES / CHUNK_BYTES + 2 * step),
                                  step > 0);
#pragma unroll
            for (int step = 0; step < STEPS; step++)
                wgmma_high(running.part, high[step], describe_tile(lines + 2 * step), true);
            commit_products();
            if constexpr (TAKES_TURNS)
                pass_by<MULTIPLIERS>(FIRST_TURN + 1 - threadIdx.x / GROUP_THREADS);
            if constexpr (!DEFERS)
                add_part(sums, running, number + 1);
        }
    }
}

#endif

// Multiplies k-tiles that have both operands. It calls `release` with each stage that it is done
// with, and `when_started` once it has started the last product.
template <class Release, class Started>
INLINE void multiply_k_tiles(int count, Cursor<STAGES> &cursor, Fragments &sums, Release release,
                             Started when_started) {
    const unsigned first_line = first_block() * 64;
    int k_tile = 0;
    int earlier_stage = 0;
    RunningProduct running = {};
    pin_fragments(sums);
#pragma unroll 1
    do {
        wait_for_k_tile(cursor);
        const unsigned rows = chunk_number(left_k_tile(cursor.slot)) + first_line * LINE_CHUNKS;
        multiply_k_tile<8 * LINE_BYTES, K_TILE_STEPS>(
            [&](int block, int step) { return rows + block * 64 * LINE_CHUNKS + 2 * step; },
            cursor.slot, sums, running);
        if (k_tile >= PRODUCTS_RUNNING)
            release(PRODUCTS_RUNNING ? earlier_stage : cursor.slot);
        earlier_stage = cursor.slot;
        cursor.advance();
    } while (++k_tile < count);
    when_started();
    end_products(sums, running);
    if constexpr (PRODUCTS_RUNNING)
        release(earlier_stage);
}
