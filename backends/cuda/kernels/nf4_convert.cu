// NF4 and FP4; see backends/nf4_convert.h. The generator sets Element, index_t, BLOCK, HAS_SIGN_BIT
// and STEP, the function below that the kernel runs.
//
// A warp takes a tile of CHUNKS * 32 chunks, each 8 elements or 4 bytes of codes. Tables of up to
// 32 entries are spread over the lanes, and read by shuffles.

constexpr int CHUNK = 8;
constexpr int BLOCK_CHUNKS = BLOCK / CHUNK;
constexpr int TILE = CHUNKS * WARP * CHUNK;
constexpr int PER_ACCESS = 128 / Element::BITS;
constexpr int NESTED_BLOCKS = 256;

// As in blockwise.c.
struct Arguments {
    Element *values;
    u8 *codes;
    float *absmax;
    u8 *absmax_codes; // null without nested statistics
    float *nested_absmax;
    float *nested_offset;
    alignas(8) index_t count; // each of these four is written as 64 bits, the low ones first
    alignas(8) index_t block_count;
    alignas(8) index_t group_count;
    alignas(8) index_t aligned_count; // the elements that wide accesses may reach: all or none
    alignas(8) float book[16];
    float cell_limits[WARP];
    u32 cell_codes[WARP]; // at or below the limit, and in the next 4 bits above it
    float nested_book[256];
};

template <bool VALUE> struct Flag { static constexpr bool IS_SET = VALUE; };

INLINE int lane() {
    return threadIdx.x % WARP;
}

template <class Work> INLINE void for_each_warp(index_t count, Work work) {
    constexpr int WARPS = THREADS / WARP;
    const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / WARP, 0); // known to be uniform
    for (index_t item = (index_t)blockIdx.x * WARPS + warp; item < count;
         item += (index_t)gridDim.x * WARPS)
        work(item);
}

// Calls `work(first element of the lane's first chunk, whether wide accesses are safe)`.
template <class Work> INLINE void for_each_tile(const Arguments &job, Work work) {
    for_each_warp(ceil_div(job.count, TILE), [&](index_t tile) {
        const index_t first = tile * TILE + lane() * CHUNK;
        if ((tile + 1) * TILE <= job.aligned_count)
            work(first, Flag<true>());
        else
            work(first, Flag<false>());
    });
}

template <int WIDTH> INLINE float greatest_of_lanes(float value) {
#pragma unroll
    for (int distance = WIDTH / 2; distance > 0; distance /= 2)
        value = maximum(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
    return value;
}

INLINE float normalizer(float absmax) {
    return absmax >= 0x1p-126f ? 1.0f / absmax : 0.0f;
}

INLINE float normalized(float value, float scale) {
    const float product = __fmul_rn(value, scale);
    return product != product ? 0.0f : product;
}

INLINE constexpr int shift_of(int element) {
    return 8 * (element / 2) + (element % 2 ? 0 : 4);
}

// ---- Quantising ----

template <bool IS_WIDE>
INLINE void load_chunk(const Arguments &job, index_t first, float (&values)[CHUNK]) {
#pragma unroll
    for (int i = 0; i < CHUNK; i += IS_WIDE ? PER_ACCESS : 1) {
        if constexpr (IS_WIDE) {
            const auto loaded = load<PER_ACCESS, Path::CONSTANT>(job.values, first + i);
#pragma unroll
            for (int j = 0; j < PER_ACCESS; j++)
                values[i + j] = loaded.at[j];
        } else {
            values[i] = first + i < job.count ? load<1>(job.values, first + i).at[0] : 0.0f;
        }
    }
}

// The range from -1 to 1 is cut into cells so narrow that each holds at most one limit. The sum
// leaves the cell's number in the lowest bits, which are all that a shuffle looks at.
INLINE u32 code_of(float number, float cell_limit, u32 cell_codes) {
    const float key = HAS_SIGN_BIT ? fabsf(number) : number;
    const int cell = bit_cast<int>(__fmaf_rn(key, CELL_SCALE, 0x1p23f + CELL_SCALE));
    const u32 codes = __shfl_sync(WHOLE_WARP, cell_codes, cell);
    const u32 code = key > __shfl_sync(WHOLE_WARP, cell_limit, cell) ? codes >> 4 : codes & 15;
    return HAS_SIGN_BIT && number < 0.0f ? code + 8 : code;
}

template <bool IS_WIDE> INLINE void store_codes(const Arguments &job, index_t first, u32 codes) {
    if constexpr (IS_WIDE) {
        *(u32 *)(job.codes + (Word<index_t>)first / 2) = codes;
    } else {
        for (int i = 0; i < CHUNK && first + i < job.count; i += 2)
            job.codes[(first + i) / 2] = (u8)(codes >> 4 * i);
    }
}

INLINE void quantize(const Arguments &job) {
    constexpr int TEAM = BLOCK_CHUNKS < WARP ? BLOCK_CHUNKS : WARP;
    constexpr int RUN = BLOCK_CHUNKS / TEAM; // a lane's chunks of one block
    const float cell_limit = job.cell_limits[lane()];
    const u32 cell_codes = job.cell_codes[lane()];
    for_each_tile(job, [&](index_t tile_first, auto is_wide) {
        constexpr bool IS_WIDE = decltype(is_wide)::IS_SET;
        float values[CHUNKS][CHUNK];
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++)
            load_chunk<IS_WIDE>(job, tile_first + chunk * WARP * CHUNK, values[chunk]);
#pragma unroll
        for (int start = 0; start < CHUNKS; start += RUN) {
            const index_t first = tile_first + start * WARP * CHUNK;
            float absmax = 0.0f;
#pragma unroll
            for (int i = 0; i < RUN * CHUNK; i++)
                absmax = maximum(absmax, fabsf(values[start + i / CHUNK][i % CHUNK]));
            absmax = greatest_of_lanes<TEAM>(absmax);
            if (lane() % TEAM == 0 && (IS_WIDE || first < job.count))
                job.absmax[(Word<index_t>)first / BLOCK] = absmax;
            const float scale = normalizer(absmax);
#pragma unroll
            for (int chunk = 0; chunk < RUN; chunk++) {
                u32 codes = 0;
#pragma unroll
                for (int i = 0; i < CHUNK; i++)
                    codes +=
                        code_of(normalized(values[start + chunk][i], scale), cell_limit, cell_codes)
                        << shift_of(i);
                store_codes<IS_WIDE>(job, first + chunk * WARP * CHUNK, codes);
            }
        }
    });
}

// ---- Dequantising ----

INLINE float absmax_of(const Arguments &job, Word<index_t> block) {
    if (!job.absmax_codes)
        return __ldg(job.absmax + block);
    return __fmul_rn(job.nested_book[__ldg(job.absmax_codes + block)],
                     __ldg(job.nested_absmax + block / NESTED_BLOCKS)) +
           __ldg(job.nested_offset);
}

template <bool IS_WIDE> INLINE u32 load_codes(const Arguments &job, index_t first) {
    if constexpr (IS_WIDE)
        return __ldg((const u32 *)(job.codes + (Word<index_t>)first / 2));
    u32 codes = 0;
    for (int i = 0; i < CHUNK && first + i < job.count; i += 2)
        codes |= (u32)job.codes[(first + i) / 2] << 4 * i;
    return codes;
}

template <int WIDTH, bool IS_WIDE>
INLINE void store_chunk(const Arguments &job, index_t first, u32 codes, float absmax, float entry) {
#pragma unroll
    for (int i = 0; i < CHUNK; i += WIDTH) {
        float values[WIDTH];
#pragma unroll
        for (int j = 0; j < WIDTH; j++)
            values[j] = __fmul_rn(__shfl_sync(WHOLE_WARP, entry, codes >> shift_of(i + j)), absmax);
        if (IS_WIDE || first + i < job.count)
            store<WIDTH>(job.values, first + i, values);
    }
}

// Both halves of the warp hold the book, so a code needs no mask.
INLINE void dequantize(const Arguments &job) {
    const float entry = job.book[lane() % 16];
    for_each_tile(job, [&](index_t tile_first, auto is_wide) {
        constexpr bool IS_WIDE = decltype(is_wide)::IS_SET;
        u32 codes[CHUNKS];
        float absmax[CHUNKS];
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            const index_t first = tile_first + chunk * WARP * CHUNK;
            codes[chunk] = load_codes<IS_WIDE>(job, first);
            absmax[chunk] =
                IS_WIDE || first < job.count ? absmax_of(job, (Word<index_t>)first / BLOCK) : 0.0f;
        }
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++)
            store_chunk<IS_WIDE ? PER_ACCESS : 1, IS_WIDE>(job, tile_first + chunk * WARP * CHUNK,
                                                           codes[chunk], absmax[chunk], entry);
    });
}

// ---- Nested statistics: a warp for each group. Its share of the sum waits in nested_absmax. ----

template <class Work>
INLINE void for_each_block_of(const Arguments &job, index_t group, Work work) {
#pragma unroll
    for (int i = 0; i < NESTED_BLOCKS; i += WARP) {
        const index_t block = group * NESTED_BLOCKS + i + lane();
        if (block < job.block_count)
            work(block);
    }
}

INLINE void sum_groups(const Arguments &job) {
    for_each_warp(job.group_count, [&](index_t group) {
        double sum = 0.0;
        for_each_block_of(job, group, [&](index_t block) { sum += job.absmax[block]; });
#pragma unroll
        for (int distance = WARP / 2; distance > 0; distance /= 2)
            sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
        if (lane() == 0)
            job.nested_absmax[group] = (float)(sum / NESTED_BLOCKS);
    });
}

INLINE void find_offset(const Arguments &job) {
    __shared__ double sums[THREADS];
    double sum = 0.0;
#pragma unroll 8
    for (index_t group = threadIdx.x; group < job.group_count; group += THREADS)
        sum += job.nested_absmax[group];
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x > 0)
        return;
    for (int i = 1; i < THREADS; i++)
        sum += sums[i];
    *job.nested_offset = (float)(sum * NESTED_BLOCKS / (double)job.block_count);
}

INLINE void nest_groups(const Arguments &job) {
    __shared__ float limits[255];
    for (int code = threadIdx.x; code < 255; code += THREADS)
        limits[code] = (job.nested_book[code] + job.nested_book[code + 1]) / 2;
    __syncthreads();
    const float offset = *job.nested_offset;
    for_each_warp(job.group_count, [&](index_t group) {
        float widest = 0.0f;
        for_each_block_of(job, group, [&](index_t block) {
            widest = fmaxf(widest, fabsf(job.absmax[block] - offset));
        });
        widest = greatest_of_lanes<WARP>(widest);
        if (lane() == 0)
            job.nested_absmax[group] = widest;
        const float scale = normalizer(widest);
        for_each_block_of(job, group, [&](index_t block) {
            const float number = normalized(job.absmax[block] - offset, scale);
            int code = 0;
#pragma unroll
            for (int step = 128; step > 0; step /= 2)
                code += number > limits[code + step - 1] ? step : 0;
            job.absmax_codes[block] = (u8)code;
        });
    });
}

ENTRY(const __grid_constant__ Arguments job) {
    STEP(job);
}
