// A GEMV's weights, where they go straight from memory to registers and are decoded there ahead.

#if HAS_CODES

constexpr bool DECODES_WEIGHTS = true;

// A surplus run repeats the last, and meets zeros.
INLINE Run load_run(const Kernel &kernel, index_t column, int run, bool exists) {
    constexpr int BYTES = RUN_BYTES < CHUNK_BYTES ? RUN_BYTES : CHUNK_BYTES;
    PackedRun packed;
    run = exists ? run : DEPTH / RUN_CODES - 1;
    load_scalings(kernel, kernel.own_batch(), column,
                  (unsigned)run * RUN_CODES / (SCALING_DEPTH * RUN_BLOCKS), packed.scalings);
    const char *codes = kernel.codes(kernel.own_batch(), column) + run * RUN_BYTES;
#pragma unroll
    for (int byte = 0; byte < RUN_BYTES; byte += BYTES) {
        const Words words = load_words<Path::CONSTANT, BYTES>(codes + byte);
        memcpy(packed.words + byte / 4, &words, BYTES);
    }
    Run result;
#pragma unroll
    for (int chunk = 0; chunk < RUN_CHUNKS; chunk++)
        result.chunks[chunk] = decode_chunk(packed, chunk);
    return result;
}

#else

constexpr bool DECODES_WEIGHTS = RIGHT_LANES != DIRECT;

template <auto METHOD = &Kernel::right>
INLINE Run load_run(const Kernel &kernel, index_t column, int run, bool exists) {
    Run result = {};
    if constexpr (RIGHT_LANES == DIRECT) {
        bool is_present;
        const void *from = (kernel.*METHOD)(kernel.own_batch(), column, run, is_present);
        if (exists && is_present)
            result.chunks[0] = bit_cast<uint4>(load_words<Path::EARLY, CHUNK_BYTES>(from));
    } else {
        fetch_chunk<METHOD, RIGHT_LANES>(kernel, (char *)result.chunks, kernel.own_batch(), column,
                                         run, DEPTH, exists);
    }
    return result;
}

#endif

class Weights {
    Step steps[ROUND_STEPS];

    INLINE void load_round(const Kernel &kernel, index_t first_column, int round) {
        constexpr bool FILLS_ROUNDS =
            ROUNDS * WARPS_DEEP * ROUND_STEPS * STEP_CHUNKS * CHUNK == DEPTH;
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int half = 0; half < 2 * TILES; half++) {
            const index_t column = column_at(kernel, first_column, lane_column(half));
#pragma unroll
            for (int step = 0; step < ROUND_STEPS; step++) {
                const int run = 4 * step_in_depth(round, step) + lane % 4;
                steps[step][half] =
                    load_run(kernel, column, run, FILLS_ROUNDS || run * RUN_CHUNKS * CHUNK < DEPTH);
            }
        }
    }

    INLINE void multiply_round(const Kernel &kernel, int round, Sums &sums) const {
#pragma unroll
        for (int step = 0; step < ROUND_STEPS && has_step(round, step); step++)
            multiply_runs(kernel, steps[step], step_in_depth(round, step), sums);
    }

    // The assembler moves the wait for the inputs ahead of read-only loads and of arithmetic,
    // unless it depends on them. Weights that need no decoding may arrive along with the inputs.
    INLINE void finish_decoding() const {
#if GPU_ARCH >= 90
        if constexpr (DECODES_WEIGHTS) {
            const unsigned *words = (const unsigned *)steps;
            unsigned digest = 0;
#pragma unroll
            for (int i = 0; i < sizeof steps / sizeof(unsigned); i++)
                digest ^= words[i];
            asm volatile("{ .reg .pred odd; setp.eq.u32 odd, %0, 0x9e3779b9;\n"
                         "@!odd bra DECODED; nanosleep.u32 0; DECODED: }" ::"r"(digest)
                         : "memory");
        }
#endif
    }

  public:
    // Returns whether the thread is one that multiplies.
    INLINE bool start(const Kernel &kernel, index_t first_column) {
        load_round(kernel, first_column, 0);
        finish_decoding();
        return true;
    }

    INLINE void start_turn(const Kernel &kernel, index_t first_column) {
        load_round(kernel, first_column, 0);
    }

    template <class Ending>
    INLINE void multiply_turn(const Kernel &kernel, index_t first_column, Sums &sums, Ending) {
        multiply_round(kernel, 0, sums);
#pragma unroll 1
        for (int round = 1; round < ROUNDS; round++) {
            load_round(kernel, first_column, round);
            multiply_round(kernel, round, sums);
        }
    }
};
