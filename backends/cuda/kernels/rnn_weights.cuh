// A block's share of a recurrent layer's weights, and their products with the hidden values.
//
// The depth is dealt out in turns to PARTS parts, which each leave sums in shared memory. In
// float32 a thread has all gates of one unit for its part. On tensor cores a warp has them for 16
// units, as left operands, and samples are the columns. Any order of the depth will do where both
// operands have it, so a lane takes whole chunks.

constexpr int LANE_UNITS = USES_MMA ? 2 : 1;
constexpr int SPAN = USES_MMA ? 4 * CHUNK : CHUNK; // of the depth, in a part's turn

// The samples that are multiplied in one pass over the weights.
constexpr int MOST_IN_PASS = USES_MMA || HELD < CHUNKS ? 8 : 4;
constexpr int PASS = SAMPLES < MOST_IN_PASS ? SAMPLES : MOST_IN_PASS;

struct GateChunks {
    unsigned words[LANE_UNITS][GATES][4];
};

struct PassSums {
    float at[USES_MMA ? 1 : PASS][GATES][USES_MMA ? 4 : 1] = {};
};

class Weights {
    const Kernel &kernel;
    const index_t group;
    const int block_start;
    const int lane = threadIdx.x % WARP;
    int unit; // within the block; a lane's second is 8 further
    int part;
    GateChunks held[HELD > 0 ? HELD : 1];

    INLINE int depth_of(int chunk) const {
        return (chunk * PARTS + part) * SPAN + (USES_MMA ? lane % 4 * CHUNK : 0);
    }

    INLINE GateChunks fetch(int chunk) const {
        GateChunks chunks;
#pragma unroll
        for (int i = 0; i < LANE_UNITS; i++) {
            float values[GATES][CHUNK];
#pragma unroll
            for (int k = 0; k < CHUNK; k += RUN) {
                const int depth = depth_of(chunk) + k;
                float run[GATES][RUN];
                kernel.weights(group, min(block_start + unit + 8 * i, WIDTH - 1),
                               min(depth, WIDTH - RUN) / RUN, run);
#pragma unroll
                for (int j = 0; j < GATES * RUN; j++)
                    values[j / RUN][k + j % RUN] =
                        PARTS * CHUNKS * SPAN == WIDTH || depth < WIDTH ? run[j / RUN][j % RUN] : 0;
            }
#pragma unroll
            for (int j = 0; j < GATES * 4; j++) {
                const float *from = &values[j / 4][j % 4 * CHUNK / 4];
                chunks.words[i][j / 4][j % 4] =
                    USES_MMA ? pack_operands(from[0], from[CHUNK / 8]) : __float_as_uint(from[0]);
            }
        }
        return chunks;
    }

#if OPERAND <= OPERAND_BF16

    INLINE void multiply_chunk(const GateChunks &chunks, int chunk, int first,
                               PassSums &sums) const {
        const uint4 hidden =
            *(const uint4 *)&shared_memory().hidden[first + lane / 4 % PASS][depth_of(chunk)];
#pragma unroll
        for (int i = 0; i < 2 * GATES; i++) {
            const unsigned *low = &chunks.words[0][i % GATES][i / GATES * 2];
            const unsigned *high = &chunks.words[1][i % GATES][i / GATES * 2];
            const unsigned left[4] = {low[0], high[0], low[1], high[1]};
            multiply_fragment(sums.at[0][i % GATES], left, i < GATES ? hidden.x : hidden.z,
                              i < GATES ? hidden.y : hidden.w);
        }
    }

    INLINE void leave(const PassSums &sums, int first) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int sample = lane % 4 * 2 + i % 2;
            Sums4 gates = {};
#pragma unroll
            for (int gate = 0; gate < GATES; gate++)
                gates.at[gate] = sums.at[0][gate][i];
            if (sample < PASS)
                shared_memory().sums[part][first + sample][unit + i / 2 * 8] = gates;
        }
    }

#else

    INLINE void multiply_chunk(const GateChunks &chunks, int chunk, int first,
                               PassSums &sums) const {
#pragma unroll
        for (int sample = 0; sample < PASS; sample++) {
            const Sums4 hidden =
                *(const Sums4 *)&shared_memory().hidden[first + sample][depth_of(chunk)];
#pragma unroll
            for (int i = 0; i < CHUNK * GATES; i++) {
                float &sum = sums.at[sample][i % GATES][0];
                sum = __fmaf_rn(__uint_as_float(chunks.words[0][i % GATES][i / GATES]),
                                hidden.at[i / GATES], sum);
            }
        }
    }

    INLINE void leave(const PassSums &sums, int first) const {
#pragma unroll
        for (int sample = 0; sample < PASS; sample++) {
            Sums4 gates = {};
#pragma unroll
            for (int gate = 0; gate < GATES; gate++)
                gates.at[gate] = sums.at[sample][gate][0];
            shared_memory().sums[part][first + sample][unit] = gates;
        }
    }

#endif

  public:
    INLINE Weights(const Kernel &kernel, index_t group, int block_start)
        : kernel(kernel), group(group), block_start(block_start) {
        const int place = USES_MMA ? threadIdx.x / WARP * 16 + lane / 4 : threadIdx.x;
        unit = place % UNITS;
        part = place / UNITS;
#pragma unroll
        for (int chunk = 0; chunk < HELD; chunk++)
            held[chunk] = fetch(chunk);
    }

    // Of the first `samples`, at least.
    INLINE void multiply(int samples) const {
#pragma unroll 1
        for (int first = 0; first < samples && part < PARTS; first += PASS) {
            PassSums sums;
#pragma unroll
            for (int chunk = 0; chunk < HELD; chunk++)
                multiply_chunk(held[chunk], chunk, first, sums);
#pragma unroll 2
            for (int chunk = HELD; chunk < CHUNKS; chunk++)
                multiply_chunk(fetch(chunk), chunk, first, sums);
            leave(sums, first);
        }
    }
};
