// A warp's product of two tiles in shared memory, both with depth along their lines.
// Sums are held in 16 x 8 fragments, as the tensor cores hold them: a lane has rows lane / 4 and
// lane / 4 + 8, and in each the columns 2 * (lane % 4) and the next.

INLINE void load_matrices_transposed(const char *line, unsigned (&to)[4]) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(line))
                 : "memory");
}

#if OPERAND <= OPERAND_SPLIT_F32 || HAS_BYTES

#if HAS_BYTES

#if OPERAND == OPERAND_U8
#define BYTE_TYPES "row.col.s32.u8.s8.s32"
#else
#define BYTE_TYPES "row.col.s32.s8.s8.s32"
#endif

// Turing's product has half the rows and half the depth.
INLINE void multiply_fragment(int (&sums)[4], const unsigned (&left)[4], unsigned right_low,
                              unsigned right_high) {
#if GPU_ARCH >= 80
    asm("mma.sync.aligned.m16n8k32." BYTE_TYPES
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
#else
#pragma unroll
    for (int i = 0; i < 4; i++)
        asm("mma.sync.aligned.m8n8k16." BYTE_TYPES " {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])
            : "r"(left[i]), "r"(i < 2 ? right_low : right_high));
#endif
}

#elif GPU_ARCH < 80 && OPERAND == OPERAND_F16

// Turing's product is half as deep.
INLINE void multiply_fragment(float (&sums)[4], const unsigned (&left)[4], unsigned right_low,
                              unsigned right_high) {
#pragma unroll
    for (int half = 0; half < 2; half++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
            " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(left[2 * half]), "r"(left[2 * half + 1]), "r"(half ? right_high : right_low));
}

#elif GPU_ARCH < 80

// Turing's tensor cores have no bfloat16, so each lane collects its rows and columns by shuffles.
INLINE void multiply_fragment(float (&sums)[4], const unsigned (&left)[4], unsigned right_low,
                              unsigned right_high) {
    const int lane = threadIdx.x % WARP;
#pragma unroll 1
    for (int step = 0; step < 8; step++) {
        const bool is_high = step >= 4;
        float2 rows[2];
        float2 columns[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            rows[i] = unpack_bfloat16(
                __shfl_sync(WHOLE_WARP, is_high ? left[2 + i] : left[i], step % 4, 4));
            columns[i] = unpack_bfloat16(__shfl_sync(WHOLE_WARP, is_high ? right_high : right_low,
                                                     4 * (2 * (lane % 4) + i) + step % 4));
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums[i] += rows[i / 2].x * columns[i % 2].x + rows[i / 2].y * columns[i % 2].y;
    }
}

#else

#if OPERAND == OPERAND_F16
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
#elif OPERAND == OPERAND_BF16
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
#else
#define MMA "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
#endif

INLINE void multiply_fragment(float (&sums)[4], const unsigned (&left)[4], unsigned right_low,
                              unsigned right_high) {
    asm(MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}

#endif

// The tensor cores would cut the low bits off, which biases every sum toward zero.
INLINE unsigned round_to_tf32(unsigned bits) {
    unsigned rounded;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
    return rounded;
}

#if OPERAND == OPERAND_SPLIT_F32

// A float32 as the sum of two tf32 numbers. Three products of those leave out only low * low,
// which is under 2^-21 of the whole. An infinity takes part in the main product alone, since
// multiplying it by a low part of zero would give NaN.
struct Operands {
    unsigned whole[4];
    unsigned high[4];
    unsigned low[4];

    INLINE void prepare() {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float value = __uint_as_float(whole[i]);
            const float finite = fabsf(value) < infinity<float>() ? value : 0.0f;
            const float rest = finite - __uint_as_float(__float_as_uint(finite) & 0xffffe000u);
            high[i] = __float_as_uint(finite);
            low[i] = __float_as_uint(rest) + 0x1000u; // rounds, once the low bits are cut off
        }
    }
};

INLINE void multiply_operands(float (&sums)[4], const Operands &rows, const Operands &columns,
                              int first) {
    multiply_fragment(sums, rows.low, columns.high[first], columns.high[first + 1]);
    multiply_fragment(sums, rows.high, columns.low[first], columns.low[first + 1]);
    multiply_fragment(sums, rows.whole, columns.whole[first], columns.whole[first + 1]);
}

#else

struct Operands {
    unsigned whole[4];

    INLINE void prepare() {
        if constexpr (OPERAND == OPERAND_TF32) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                whole[i] = round_to_tf32(whole[i]);
        }
    }
};

INLINE void multiply_operands(sum_t (&sums)[4], const Operands &rows, const Operands &columns,
                              int first) {
    multiply_fragment(sums, rows.whole, columns.whole[first], columns.whole[first + 1]);
}

#endif

INLINE Operands load_operands(const char *line) {
    Operands operands;
    load_matrices(shared_address(line), operands.whole);
    operands.prepare();
    return operands;
}

INLINE Operands make_operands(float first, float second, float third, float fourth) {
    Operands operands = {{__float_as_uint(first), __float_as_uint(second), __float_as_uint(third),
                          __float_as_uint(fourth)}};
    operands.prepare();
    return operands;
}

template <int CHUNKS, int DOWN, int ACROSS, class Tile>
INLINE void multiply_chunks(Tile left, Tile right, sum_t (&sums)[DOWN][ACROSS][4]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
        Operands rows[DOWN];
#pragma unroll
        for (int i = 0; i < DOWN; i++)
            rows[i] = load_operands(left.at(16 * i + lane % 16, chunk + lane / 16));
#pragma unroll
        for (int j = 0; j < ACROSS; j += 2) {
            const Operands columns =
                load_operands(right.at(8 * (j + lane / 16) + lane % 8, chunk + lane / 8 % 2));
#pragma unroll
            for (int i = 0; i < DOWN; i++) {
                multiply_operands(sums[i][j], rows[i], columns, 0);
                multiply_operands(sums[i][j + 1], rows[i], columns, 2);
            }
        }
    }
}

// `Tile::at(line, chunk)` is the address of a chunk.
template <int CHUNKS, int DOWN, int ACROSS, class Tile>
INLINE void warp_product(Tile left, Tile right, sum_t (&sums)[DOWN][ACROSS][4]) {
    if constexpr (OPERAND != OPERAND_SPLIT_F32) {
        multiply_chunks<CHUNKS>(left, right, sums);
    } else {
        // The tensor cores add with rounding toward zero, so they are given only short sums.
        sum_t part[DOWN][ACROSS][4] = {};
        multiply_chunks<CHUNKS>(left, right, part);
#pragma unroll
        for (int i = 0; i < DOWN * ACROSS * 4; i++)
            sums[i / 4 / ACROSS][i / 4 % ACROSS][i % 4] +=
                part[i / 4 / ACROSS][i / 4 % ACROSS][i % 4];
    }
}

#else

INLINE float multiply_add(float left, float right, float sum) {
    return __fmaf_rn(left, right, sum);
}

INLINE int multiply_add(int left, int right, int sum) {
    return (int)((unsigned)left * (unsigned)right + (unsigned)sum);
}

template <int CHUNKS, int DOWN, int ACROSS, class Tile>
INLINE void warp_product(Tile left, Tile right, sum_t (&sums)[DOWN][ACROSS][4]) {
    const int lane = threadIdx.x % 32;
#pragma unroll 2
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        Sums4 rows[2 * DOWN];
#pragma unroll
        for (int i = 0; i < 2 * DOWN; i++)
            rows[i] = *(const Sums4 *)left.at(8 * i + lane / 4, chunk);
#pragma unroll
        for (int j = 0; j < 2 * ACROSS; j++) {
            const int line = 8 * (j / 2) + 2 * (lane % 4) + j % 2;
            const Sums4 column = *(const Sums4 *)right.at(line, chunk);
#pragma unroll
            for (int k = 0; k < 4; k++) {
#pragma unroll
                for (int i = 0; i < 2 * DOWN; i++) {
                    sum_t &sum = sums[i / 2][j / 2][2 * (i % 2) + j % 2];
                    sum = multiply_add(rows[i].at[k], column.at[k], sum);
                }
            }
        }
    }
}

#endif
