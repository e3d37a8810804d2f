// A GEMV's weights, where bulk copies bring them into a ring in shared memory. Unlike loads, those
// need no room in the first-level cache, and so can be many. Each slot holds a round, and has a
// warp of its own to fill it, since that must wait for the scalings.

#if !HAS_CODES
constexpr int RUN_BYTES = CHUNK_BYTES;
#endif

constexpr int ROUND_RUNS = 4 * WARPS_DEEP * ROUND_STEPS;
constexpr int ROUND_BYTES = ROUND_RUNS * RUN_BYTES; // of a column
constexpr int COLUMN_BYTES = DEPTH / (RUN_CHUNKS * CHUNK) * RUN_BYTES;

// Columns are padded, so that those which are read together lie in different banks.
struct alignas(16) Slot {
    char weights[BLOCK_COLUMNS][ROUND_BYTES + (RUN_BYTES > CHUNK_BYTES ? 16 : 4 * RUN_BYTES)];
#if HAS_CODES
    Scaling scalings[BLOCK_COLUMNS][ROUND_RUNS * RUN_CODES / SCALING_DEPTH + 8];
#endif
};

struct RoundRing {
    Slot slots[SLOTS];
    Ring<SLOTS> barriers;
};

INLINE RoundRing &ring() {
    return *(RoundRing *)(&shared() + 1);
}

// The L2 cache lets the weights go first, and so keeps the other kernels' code and activations.
INLINE void copy_once(char *to, const char *from, int bytes, unsigned long long &barrier) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], policy; }" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(&barrier))
                 : "memory");
}

#if HAS_CODES

INLINE const char *column_start(const Kernel &kernel, index_t column) {
    return kernel.codes(kernel.own_batch(), column);
}

// A surplus block repeats the last, and meets zeros.
INLINE void fetch_scalings(const Kernel &kernel, index_t first_column, int round, Slot &slot) {
    constexpr int GROUP_BYTES = SCALING_LANES * sizeof(Scaling);
    constexpr int ALIGNMENT = GROUP_BYTES % 16 == 0 ? 16 : GROUP_BYTES & -GROUP_BYTES;
    constexpr unsigned GROUPS = ROUND_RUNS * RUN_CODES / SCALING_DEPTH / SCALING_LANES;
    constexpr int LAST_GROUP = (DEPTH - 1) / SCALING_DEPTH / SCALING_LANES;
    struct alignas(ALIGNMENT) Group {
        Scaling at[SCALING_LANES];
    };
#pragma unroll(SCALING_LANES <4 ? 16 : GROUP_BYTES> 16 ? 4 : 8)
    for (unsigned first = 0; first < BLOCK_COLUMNS * GROUPS; first += WARP) {
        const unsigned item = min(first + threadIdx.x % WARP, BLOCK_COLUMNS * GROUPS - 1);
        Group group;
        load_scalings(kernel, kernel.own_batch(), column_at(kernel, first_column, item / GROUPS),
                      min((int)(round * GROUPS + item % GROUPS), LAST_GROUP), group.at);
        ((Group *)slot.scalings[item / GROUPS])[item % GROUPS] = group;
    }
}

INLINE Run read_run(const Slot &slot, int line, unsigned run, bool) {
    constexpr int BYTES = RUN_BYTES < CHUNK_BYTES ? RUN_BYTES : CHUNK_BYTES;
    Run result;
#pragma unroll
    for (int byte = 0; byte < RUN_BYTES; byte += BYTES) {
        const Words words =
            load_words<Path::PLAIN, BYTES>(slot.weights[line] + run * RUN_BYTES + byte);
        memcpy(result.words + byte / 4, &words, BYTES);
    }
#pragma unroll
    for (int i = 0; i < RUN_BLOCKS; i++)
        result.scalings[i] = slot.scalings[line][run * RUN_CODES / SCALING_DEPTH + i];
    return result;
}

#else

INLINE const char *column_start(const Kernel &kernel, index_t column) {
    bool is_present;
    return (const char *)kernel.right(kernel.own_batch(), column, 0, is_present);
}

INLINE void fetch_scalings(const Kernel &, index_t, int, Slot &) {
}

INLINE Run read_run(const Slot &slot, int line, unsigned run, bool exists) {
    return exists ? Run{((const uint4 *)slot.weights[line])[run]} : Run{};
}

#endif

// The block's rounds are numbered through all its turns.
INLINE void fill_slot(const Kernel &kernel, index_t start, int number) {
    const int lane = threadIdx.x % WARP;
    Slot &slot = ring().slots[number];
    unsigned long long &full = ring().barriers.full[number];
#pragma unroll 1
    for (Cursor<SLOTS> cursor = {number};; number += SLOTS, cursor.parity ^= 1) {
        const i64 first_column = start + (i64)(number / ROUNDS) * gridDim.x * BLOCK_COLUMNS;
        const int round = number % ROUNDS;
        const int bytes = min(ROUND_BYTES, COLUMN_BYTES - round * ROUND_BYTES);
        if (first_column >= kernel.columns())
            return;
        ring().barriers.wait_until_free(cursor);
        if (lane == 0)
            arrive_expecting(full, BLOCK_COLUMNS * bytes);
        __syncwarp();
#pragma unroll 1
        for (int line = lane; line < BLOCK_COLUMNS; line += WARP)
            copy_once(slot.weights[line],
                      column_start(kernel, column_at(kernel, first_column, line)) +
                          round * ROUND_BYTES,
                      bytes, full);
        fetch_scalings(kernel, first_column, round, slot);
        __syncwarp();
        if (lane == 0)
            arrive(full);
    }
}

class Weights {
    Cursor<SLOTS> cursor;

  public:
    // Returns whether the thread is one that multiplies; the others have then done their work.
    INLINE bool start(const Kernel &kernel, index_t first_column) {
        if (threadIdx.x == 0) {
            ring().barriers.make(2, WARPS);
            asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        }
        __syncthreads();
        if (warp_number() >= WARPS)
            fill_slot(kernel, first_column, warp_number() - WARPS);
        return warp_number() < WARPS;
    }

    INLINE void start_turn(const Kernel &, index_t) {
    }

    // Calls `when_ending` as it starts on the last two rounds.
    template <class Ending>
    INLINE void multiply_turn(const Kernel &kernel, index_t, Sums &sums, Ending when_ending) {
        const unsigned lane = threadIdx.x % WARP;
#pragma unroll(ROUNDS <= 2 ? 2 : 1)
        for (int round = 0; round < ROUNDS; round++) {
            Step steps[ROUND_STEPS];
            ring().barriers.wait_until_full(cursor);
            if (round == max(ROUNDS - 2, 0))
                when_ending();
#pragma unroll
            for (int i = 0; i < 2 * TILES * ROUND_STEPS; i++) {
                const unsigned run = 4 * step_in_depth(0, i / (2 * TILES)) + lane % 4;
                steps[i / (2 * TILES)][i % (2 * TILES)] =
                    read_run(ring().slots[cursor.slot], lane_column(i % (2 * TILES)), run,
                             COLUMN_BYTES % ROUND_BYTES == 0 ||
                                 (round * ROUND_RUNS + run) * RUN_BYTES < COLUMN_BYTES);
            }
#pragma unroll
            for (int step = 0; step < ROUND_STEPS && has_step(round, step); step++)
                multiply_runs(kernel, steps[step], step_in_depth(round, step), sums);
            __syncwarp();
            ring().barriers.release(cursor.slot);
            cursor.advance();
        }
    }
};
