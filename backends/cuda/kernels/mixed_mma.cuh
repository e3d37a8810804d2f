// A warp's product of a k-tile of a mixed GEMM's left operand by its strips of the weights.

#if OPERAND <= OPERAND_BF16

INLINE void multiply_k_tile(const StageReader &reader, SwizzledTile left, Fragments &sums) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int run = 0; run < K_TILE_RUNS; run++) {
        unsigned weights[STRIPS][2][4];
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
            reader.decode(strip, run * RUN_CODES, weights[strip]);
#pragma unroll
        for (int j = 0; j < TILE_ROWS / 8; j++) {
            unsigned rows[4];
            load_matrices(shared_address(left.at(8 * j + lane % 8, 4 * run + lane / 8)), rows);
#pragma unroll
            for (int i = 0; i < 2 * STRIPS; i++)
                multiply_fragment(sums[i % STRIPS][j], weights[i % STRIPS][i / STRIPS],
                                  rows[i / STRIPS * 2], rows[i / STRIPS * 2 + 1]);
        }
    }
}

#else

// Small whole numbers need not be split, and their scale can multiply the sum of a run.
constexpr bool SCALES_SUMS = LEVELS_ARE_WHOLE && RUNS_HAVE_FACTORS;

INLINE void multiply_group(float (&sums)[4], const Operands &weights, const Operands &rows,
                           int first) {
#if OPERAND == OPERAND_SPLIT_F32
    if constexpr (SCALES_SUMS) {
        multiply_fragment(sums, weights.whole, rows.low[first], rows.low[first + 1]);
        multiply_fragment(sums, weights.whole, rows.whole[first], rows.whole[first + 1]);
        return;
    }
#endif
    multiply_operands(sums, weights, rows, first);
}

// A lane has steps 2 t and 2 t + 1 of a group where the tensor cores expect t and t + 4, in both
// operands. They add with rounding toward zero, so they are given only short sums.
INLINE void multiply_k_tile(const StageReader &reader, SwizzledTile left, Fragments &sums) {
    const int lane = threadIdx.x % WARP;
    PackedRun runs[STRIPS][2];
    Operands weights[STRIPS][4];
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++) {
        reader.read(strip, 0, runs[strip]);
#pragma unroll
        for (int group = 0; group < 4; group++) {
            const auto decode = [&](const PackedRun &run) {
                return SCALES_SUMS ? levels_of_pair(run, group, reader.own_pair())
                                   : decode_pair(run, group, reader.own_pair());
            };
            const float2 first = decode(runs[strip][0]);
            const float2 second = decode(runs[strip][1]);
            weights[strip][group] = make_operands(first.x, second.x, first.y, second.y);
        }
    }
#pragma unroll
    for (int j = 0; j < TILE_ROWS / 8; j++) {
        const auto pair_of = [&](int group) {
            return ((const float2 *)left.at(8 * j + lane / 4, 2 * group + lane % 4 / 2))[lane % 2];
        };
        float parts[STRIPS][4] = {};
#pragma unroll
        for (int group = 0; group < 4; group += 2) {
            const float2 first = pair_of(group);
            const float2 second = pair_of(group + 1);
            const Operands rows = make_operands(first.x, first.y, second.x, second.y);
#pragma unroll
            for (int i = 0; i < 2 * STRIPS; i++)
                multiply_group(parts[i % STRIPS], weights[i % STRIPS][group + i / STRIPS], rows,
                               i / STRIPS * 2);
        }
#pragma unroll
        for (int i = 0; i < 4 * STRIPS; i++) {
            const float scale = SCALES_SUMS ? runs[i / 4][i % 4 / 2].scalings[0].terms[0] : 1.0f;
            sums[i / 4][j][i % 4] = __fmaf_rn(parts[i / 4][i % 4], scale, sums[i / 4][j][i % 4]);
        }
    }
}

#endif
