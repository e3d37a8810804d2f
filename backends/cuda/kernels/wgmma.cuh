// Hopper's asynchronous product of 64 rows, by a group of four warps, straight from tiles whose
// 128-byte lines are swizzled. Each warp gets 16 of the rows, in the fragments of warp_product().

#if OPERAND == OPERAND_TF32
#define WGMMA(shape) "wgmma.mma_async.sync.aligned." shape "k8.f32.tf32.tf32 "
#define ACCUMULATE "1, 1, 1;"
#elif OPERAND == OPERAND_BF16
#define WGMMA(shape) "wgmma.mma_async.sync.aligned." shape "k16.f32.bf16.bf16 "
#define ACCUMULATE "1, 1, 1, 0, 0;"
#else
#define WGMMA(shape) "wgmma.mma_async.sync.aligned." shape "k16.f32.f16.f16 "
#define ACCUMULATE "1, 1, 1, 0, 0;"
#endif

#define FRAGMENT(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define FOUR_FRAGMENTS(i) FRAGMENT(i), FRAGMENT(i + 1), FRAGMENT(i + 2), FRAGMENT(i + 3)

// `chunk` counts from the start of shared memory.
INLINE unsigned long long describe_tile(unsigned chunk) {
    constexpr unsigned long long SWIZZLE_128_BYTES = 1ull << 62;
    constexpr unsigned long long EIGHT_LINES_APART = (1024ull / CHUNK_BYTES) << 32;
    return SWIZZLE_128_BYTES | EIGHT_LINES_APART | chunk;
}

INLINE unsigned chunk_number(const char *start) {
    return (shared_address(start) & 0x3ffff) / CHUNK_BYTES;
}

INLINE void start_product_32(float (*sums)[4], unsigned left, unsigned right) {
    asm volatile(
        WGMMA("m64n32") "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
                        "%16, %17, " ACCUMULATE
        : FOUR_FRAGMENTS(0)
        : "l"(describe_tile(left)), "l"(describe_tile(right)));
}

INLINE void start_product_64(float (*sums)[4], unsigned left, unsigned right) {
    asm volatile(
        WGMMA("m64n64") "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
                        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, "
                        "%30, %31}, "
                        "%32, %33, " ACCUMULATE
        : FOUR_FRAGMENTS(0), FOUR_FRAGMENTS(4)
        : "l"(describe_tile(left)), "l"(describe_tile(right)));
}

INLINE void start_product_96(float (*sums)[4], unsigned left, unsigned right) {
    asm volatile(
        WGMMA("m64n96") "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
                        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, "
                        "%30, %31, "
                        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, "
                        "%46, %47}, "
                        "%48, %49, " ACCUMULATE
        : FOUR_FRAGMENTS(0), FOUR_FRAGMENTS(4), FOUR_FRAGMENTS(8)
        : "l"(describe_tile(left)), "l"(describe_tile(right)));
}

INLINE void start_product_128(float (*sums)[4], unsigned left, unsigned right) {
    asm volatile(
        WGMMA("m64n128") "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
                         "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, "
                         "%30, %31, "
                         "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, "
                         "%46, %47, "
                         "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, "
                         "%62, %63}, "
                         "%64, %65, " ACCUMULATE
        : FOUR_FRAGMENTS(0), FOUR_FRAGMENTS(4), FOUR_FRAGMENTS(8), FOUR_FRAGMENTS(12)
        : "l"(describe_tile(left)), "l"(describe_tile(right)));
}

#if OPERAND <= OPERAND_BF16
// The left operand is in registers, and the right is 16 lines of 64 columns.
INLINE void start_product_down_lines(float (*sums)[4], const unsigned (&left)[4], unsigned right) {
    asm volatile(
        WGMMA("m64n64") "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
                        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, "
                        "%30, %31}, "
                        "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
        : FOUR_FRAGMENTS(0), FOUR_FRAGMENTS(4)
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(describe_tile(right)));
}
#endif

INLINE void begin_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

INLINE void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Orders the writes to shared memory that this thread has seen before the tensor cores' reads.
INLINE void publish_tiles() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <int ACROSS>
INLINE void start_group_product(const char *left, const char *right, float (&sums)[ACROSS][4]) {
    const unsigned rows = chunk_number(left);
    const unsigned columns = chunk_number(right);
    begin_products();
#pragma unroll
    for (int chunk = 0; chunk < 8; chunk += 2) {
        if constexpr (ACROSS == 4) {
            start_product_32(sums, rows + chunk, columns + chunk);
        } else if constexpr (ACROSS == 8) {
            start_product_64(sums, rows + chunk, columns + chunk);
        } else if constexpr (ACROSS == 12) {
            start_product_96(sums, rows + chunk, columns + chunk);
        } else {
            // A descriptor counts chunks, and a fragment's eight lines hold 64 of them.
#pragma unroll
            for (int j = 0; j < ACROSS; j += 16)
                start_product_128(sums + j, rows + chunk, columns + chunk + 64 * j);
        }
    }
    commit_products();
}

template <int STILL_RUNNING> INLINE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

// Stops the compiler from moving a use of the sums across this point, among running products.
template <int ACROSS> INLINE void pin_sums(float (&sums)[ACROSS][4]) {
#pragma unroll
    for (int j = 0; j < ACROSS; j++)
        asm volatile("" : FRAGMENT(j)::"memory");
}
