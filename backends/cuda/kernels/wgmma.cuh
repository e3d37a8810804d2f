// Hopper's asynchronous product of 64 rows, by a group of four warps, straight from tiles whose
// 128-byte lines are swizzled. Each warp gets 16 of the rows, in the fragments of warp_product().
// The generator prints the instructions themselves: see ../codegen/wgmma.c.

#define FRAGMENT(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])

// `chunk` counts from the start of shared memory. The swizzle goes by address, so a tile may start
// at any line, and its groups of eight lines may be any GROUP_BYTES apart. A tile that is read down
// its lines is made of panels of 64 columns, PANEL_BYTES apart.
template <int GROUP_BYTES = 1024, int PANEL_BYTES = 0>
INLINE unsigned long long describe_tile(unsigned chunk) {
    constexpr unsigned long long SWIZZLE_128_BYTES = 1ull << 62;
    return SWIZZLE_128_BYTES | (unsigned long long)(GROUP_BYTES / CHUNK_BYTES) << 32 |
           (chunk + (PANEL_BYTES / CHUNK_BYTES << 16));
}

INLINE unsigned chunk_number(const char *start) {
    return (shared_address(start) & 0x3ffff) / CHUNK_BYTES;
}

// In a cluster, an address also says which block it is in.
INLINE unsigned chunk_address(unsigned chunk) {
    return (shared_address(tile_memory) & ~0x3ffff) + chunk * CHUNK_BYTES;
}

INLINE void begin_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

INLINE void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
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

template <int ACROSS> INLINE void pin_sums(int (&sums)[ACROSS][4]) {
#pragma unroll
    for (int j = 0; j < ACROSS; j++)
        asm volatile(""
                     : "+r"(sums[j][0]), "+r"(sums[j][1]), "+r"(sums[j][2]),
                       "+r"(sums[j][3])::"memory");
}

// Moves registers between warp groups, each of which must do so in one branch of its own.
template <int COUNT> INLINE void keep_registers() {
    if constexpr (COUNT > 0)
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> INLINE void claim_registers() {
    if constexpr (COUNT > 0)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
