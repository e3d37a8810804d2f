// Moves a tuned kernel's operands into shared memory, 16 bytes (a chunk) at a time.
// The generator sets OPERAND to the type in which they are multiplied.

#define OPERAND_F16 0
#define OPERAND_BF16 1
#define OPERAND_TF32 2
#define OPERAND_SPLIT_F32 3
#define OPERAND_F32 4
#define OPERAND_I32 5
#define OPERAND_U8 6 // times int8
#define OPERAND_I8 7
#define OPERAND_E4M3 8
#define OPERAND_E5M2 9

#define HAS_BYTES (OPERAND == OPERAND_U8 || OPERAND == OPERAND_I8)
#define HAS_FLOAT8 (OPERAND >= OPERAND_E4M3)

#if OPERAND == OPERAND_I32 || HAS_BYTES
typedef int sum_t;
#else
typedef float sum_t;
#endif

constexpr int CHUNK_BYTES = 16;
constexpr int CHUNK = OPERAND <= OPERAND_BF16 ? 8 : OPERAND <= OPERAND_I32 ? 4 : 16;

struct alignas(16) Sums4 {
    sum_t at[4];
};

struct alignas(8) Sums2 {
    sum_t at[2];
};

extern __shared__ __align__(1024) char tile_memory[];

INLINE unsigned shared_address(const void *pointer) {
    return (unsigned)__cvta_generic_to_shared(pointer);
}

// Through a shuffle, so that the compiler knows it to be the same in all lanes.
INLINE int warp_number() {
    return __shfl_sync(~0u, threadIdx.x / 32, 0);
}

#if GPU_ARCH >= 80

// An absent chunk is filled with zeros, and `from` is not read.
INLINE void copy_chunk(char *to, const void *from, bool is_present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(is_present ? CHUNK_BYTES : 0)
                 : "memory");
}

INLINE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int STILL_PENDING> INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
}

#else

// Turing copies through registers, so a copy has ended when it returns.
INLINE void copy_chunk(char *to, const void *from, bool is_present) {
    *(uint4 *)to = is_present ? *(const uint4 *)from : make_uint4(0, 0, 0, 0);
}

INLINE void commit_copies() {
}

template <int STILL_PENDING> INLINE void wait_for_copies() {
}

#endif

// Orders the writes to shared memory that this thread has seen before the tensor cores' reads.
INLINE void publish_tiles() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

INLINE void load_matrices(unsigned line, unsigned (&to)[4]) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(line)
                 : "memory");
}

INLINE void load_matrices(unsigned line, unsigned &first, unsigned &second) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(first), "=r"(second)
                 : "r"(line)
                 : "memory");
}

INLINE unsigned pack_operands(float low, float high) {
    return OPERAND == OPERAND_BF16 ? pack_pair<BF16>(low, high) : pack_pair<F16>(low, high);
}

INLINE float2 unpack_bfloat16(unsigned pair) {
    return make_float2(BF16::decode(pair), BF16::decode(pair >> 16));
}

INLINE void store_chunk(char *to, const sum_t (&values)[CHUNK]) {
#if OPERAND <= OPERAND_BF16
    *(uint4 *)to =
        make_uint4(pack_operands(values[0], values[1]), pack_operands(values[2], values[3]),
                   pack_operands(values[4], values[5]), pack_operands(values[6], values[7]));
#elif HAS_BYTES || HAS_FLOAT8
    typedef Choose<OPERAND == OPERAND_E4M3, F8E4M3FN, F8E5M2>::Type Float8;
    u32 words[4] = {};
#pragma unroll
    for (int i = 0; i < CHUNK; i++)
        words[i / 4] |= (HAS_BYTES ? (u32)values[i] & 0xff : Float8::encode(values[i]))
                        << i % 4 * 8;
    *(uint4 *)to = make_uint4(words[0], words[1], words[2], words[3]);
#else
    *(Sums4 *)to = Sums4{{values[0], values[1], values[2], values[3]}};
#endif
}

// Fetches chunk number `chunk` of a line that has `length` elements, with zeros past its end.
// The operand's generated METHOD computes LANES neighbouring elements; where LANES is DIRECT, it
// gives the address of a chunk that lies in memory just as it is needed. Codes that are masked are
// zero points, and if those may not be 0 the operand IS_PADDED.
constexpr int DIRECT = 0;

template <auto METHOD, int LANES, class Line>
INLINE void fetch_chunk(const Kernel &kernel, char *to, index_t batch, Line line, index_t chunk,
                        index_t length, bool is_wanted) {
    if constexpr (LANES == DIRECT) {
        bool is_present;
        const void *from = (kernel.*METHOD)(batch, line, chunk, is_present);
#if IS_PADDED
        const u32 padding = (u8)kernel.padding() * 0x01010101u;
        if (!is_present)
            *(uint4 *)to = make_uint4(padding, padding, padding, padding);
        else
#endif
            copy_chunk(to, from, is_wanted && is_present && chunk * CHUNK < length);
    } else {
        constexpr int GROUPS = CHUNK / LANES;
        sum_t values[CHUNK] = {};
#pragma unroll
        for (int i = 0; i < GROUPS; i++) {
            const index_t group = chunk * GROUPS + i;
            if (is_wanted && group * LANES < length)
                (kernel.*METHOD)(batch, line, group, values + i * LANES);
        }
        store_chunk(to, values);
    }
}

// In each 8 columns of a product, the tensor cores give a lane two neighbours. If place `place` of
// the right operand's tile holds this line instead of its own, the lane gets a *run* of RUN
// neighbours in each *span* of 4 * RUN columns. It only moves the bits of `place` about.
template <int RUN> INLINE constexpr int line_for_runs(unsigned place) {
    const unsigned within = place % (4 * RUN);
    return RUN == 2 ? place : place - within + within % 8 / 2 * RUN + within / 8 * 2 + within % 2;
}

// Reads COUNT neighbouring sums from shared memory in as few accesses as their alignment allows.
template <int COUNT> INLINE void load_sums(const sum_t *from, sum_t *to) {
    if constexpr (COUNT % 4 == 0) {
#pragma unroll
        for (int i = 0; i < COUNT; i += 4) {
            const Sums4 four = *(const Sums4 *)(from + i);
#pragma unroll
            for (int j = 0; j < 4; j++)
                to[i + j] = four.at[j];
        }
    } else {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            to[i] = from[i];
    }
}
