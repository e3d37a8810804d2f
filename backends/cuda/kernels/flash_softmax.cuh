// The online softmax of flash_attention.cu, for a warp's 16 queries and a tile of keys. Keys are in
// the order of line_for_runs(), so that a lane reads the mask or bias of a run of them at once.

constexpr float LOG2_E = 1.4426950408889634f;
constexpr int KEY_RUN = KEY_LANES < 2 ? 2 : KEY_LANES;
constexpr int LANE_KEYS = TILE_KEYS / 4;

// The reference moves only when weights would pass 2^8, which spares most rescaling.
constexpr float MOST_RISE = 8;
constexpr float MOST_SHIFT = 512;

typedef float Scores[TILE_KEYS / 8][4];

// Where a lane's key number `i` is, from the lane's first.
INLINE constexpr int key_offset(int i) {
    return i / KEY_RUN * 4 * KEY_RUN + i % KEY_RUN;
}

INLINE float &score_at(Scores &scores, int half, int i) {
    return scores[i / 2][2 * half + i % 2];
}

// A lane's share of its two queries.
class Softmax {
    const Kernel &kernel;
    index_t batch;
    index_t queries[2];
    index_t starts[2]; // of the keys that each sees
    index_t ends[2];
    bool is_dense; // the same in the whole warp
    float scale;   // from a score to the logarithm of its weight
    float greatest[2] = {-infinity<float>(), -infinity<float>()};
    float totals[2] = {};

    // A surplus group repeats the last, so that nothing is read out of bounds.
    template <auto METHOD, bool HAS_SURPLUS>
    INLINE void compute(Scores &scores, index_t own_key) const {
        const index_t last = plain_div<index_t>(kernel.key_count(), KEY_LANES) - 1;
#pragma unroll
        for (int i = 0; i < 2 * LANE_KEYS; i += KEY_LANES) {
            const int half = i / LANE_KEYS;
            const int first = i % LANE_KEYS;
            const index_t group =
                plain_div<index_t>(own_key, KEY_LANES) + key_offset(first) / KEY_LANES;
            float run[KEY_LANES];
#pragma unroll
            for (int lane = 0; lane < KEY_LANES; lane++)
                run[lane] = score_at(scores, half, first + lane);
            (kernel.*METHOD)(batch, queries[half], HAS_SURPLUS ? min(group, last) : group, run);
#pragma unroll
            for (int lane = 0; lane < KEY_LANES; lane++)
                score_at(scores, half, first + lane) = run[lane];
        }
    }

    INLINE void mask(Scores &scores, index_t own_key) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int from = max(min(starts[half] - own_key, (index_t)TILE_KEYS), (index_t)0);
            const int to = max(min(ends[half] - own_key, (index_t)TILE_KEYS), (index_t)0);
#pragma unroll
            for (int i = 0; i < LANE_KEYS; i++) {
                if ((HAS_KEY_START && key_offset(i) < from) || key_offset(i) >= to)
                    score_at(scores, half, i) = -infinity<float>();
            }
        }
    }

    INLINE float greatest_of(Scores &scores, int half) const {
        float parts[4];
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i++)
            parts[i % 4] =
                i < 4 ? score_at(scores, half, i) : fmaxf(parts[i % 4], score_at(scores, half, i));
        float found = fmaxf(fmaxf(parts[0], parts[1]), fmaxf(parts[2], parts[3]));
        found = fmaxf(found, __shfl_xor_sync(WHOLE_WARP, found, 1));
        return fmaxf(found, __shfl_xor_sync(WHOLE_WARP, found, 2));
    }

    // Whether no score would move the reference. Bits that are not negative order as integers,
    // of which one instruction compares three.
    INLINE bool keeps_reference(Scores &scores, int half) const {
        int parts[2] = {};
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i += 2)
            parts[i / 2 % 2] =
                max(parts[i / 2 % 2], max(__float_as_int(score_at(scores, half, i)),
                                          __float_as_int(score_at(scores, half, i + 1))));
        const float rise = (__int_as_float(max(parts[0], parts[1])) - greatest[half]) * scale;
        return rise <= MOST_RISE && greatest[half] * scale <= MOST_SHIFT;
    }

    // Gives what is to be taken off the scaled scores.
    INLINE void move_reference(Scores &scores, float (&shifts)[2]) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float found = greatest_of(scores, half);
            const float rise = (found - greatest[half]) * scale;
            rescales[half] = rise > MOST_RISE ? near_exp2(-rise) : 1.0f;
            totals[half] *= rescales[half];
            greatest[half] = rise > MOST_RISE ? found : greatest[half];
            shifts[half] = greatest[half] == -infinity<float>() ? 0.0f : greatest[half] * scale;
        }

        // A large shift is too coarsely rounded to be taken off after the scaling, or overflows.
        if (__any_sync(WHOLE_WARP, fmaxf(fabsf(shifts[0]), fabsf(shifts[1])) > MOST_SHIFT)) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const float reference = shifts[half] == 0.0f ? 0.0f : greatest[half];
                shifts[half] = 0.0f;
#pragma unroll
                for (int i = 0; i < LANE_KEYS; i++)
                    score_at(scores, half, i) -= reference;
            }
        }
    }

  public:
    bool has_moved;    // perhaps, in the latest tile
    float rescales[2]; // if so, for what was summed before it

    INLINE Softmax(const Kernel &kernel, index_t batch, index_t first_query)
        : kernel(kernel), batch(batch) {
        is_dense = true;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            queries[half] =
                min(first_query + (int)(threadIdx.x % WARP / 4) + 8 * half, kernel.rows() - 1);
            starts[half] = kernel.key_start(batch, queries[half]);
            ends[half] = kernel.key_limit(batch, queries[half]);
            is_dense &= kernel.is_dense(batch, queries[half]);
        }
        is_dense = IS_ALWAYS_DENSE || __all_sync(WHOLE_WARP, is_dense);
        scale = is_dense ? DENSE_FACTOR * LOG2_E : LOG2_E;
    }

    // Turns a tile's products into weights.
    INLINE void weigh(Scores &scores, index_t first_key) {
        const index_t own_key = first_key + (int)(threadIdx.x % 4) * KEY_RUN;
        const index_t end_key = first_key + TILE_KEYS;
        if (!is_dense)
            compute<&Kernel::scores, true>(scores, own_key);
        else if (DENSE_SCORES_USE_KEYS && end_key > kernel.key_count())
            compute<&Kernel::dense_scores, true>(scores, own_key);
        else
            compute<&Kernel::dense_scores, false>(scores, own_key);
        const bool is_cut = end_key > min(ends[0], ends[1]) ||
                            (HAS_KEY_START && first_key < max(starts[0], starts[1]));
        if (__any_sync(WHOLE_WARP, is_cut))
            mask(scores, own_key);

        float shifts[2] = {greatest[0] * scale, greatest[1] * scale};
        has_moved =
            !__all_sync(WHOLE_WARP, keeps_reference(scores, 0) & keeps_reference(scores, 1));
        if (has_moved)
            move_reference(scores, shifts);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float parts[2] = {totals[half]};
#pragma unroll
            for (int i = 0; i < LANE_KEYS; i++) {
                float &score = score_at(scores, half, i);
                score = near_exp2(__fmaf_rn(score, scale, -shifts[half]));
                parts[i % 2] = i == 1 ? score : parts[i % 2] + score;
            }
            totals[half] = parts[0] + parts[1];
        }
    }

    // What a query's sums are to be multiplied by. Where it is 0, so is the result.
    INLINE float inverse_total(int half) const {
        float total = totals[half];
        total += __shfl_xor_sync(WHOLE_WARP, total, 1);
        total += __shfl_xor_sync(WHOLE_WARP, total, 2);
        return EMPTY_ROWS_ARE_ZERO && !(total > 0.0f) ? 0.0f : 1.0f / total;
    }
};
