// A greedy choice, as in non-maximum suppression. BLOCKS blocks take a row's candidates a chunk at
// a time. Each of a block's GROUPS groups of warps has the whole chunk, one candidate in each
// thread, and compares it with a share of those chosen earlier. Then each block's first warp makes
// the same choice and stores it, so that the block reads the list from its own cache.

constexpr int WORDS = 4; // of a chunk, with a bit for each candidate
constexpr int CHUNK = WORDS * WARP;
constexpr int GROUPS = THREADS / CHUNK;
typedef u16 Foes; // a bit for each of the chunk's candidates that a group compares with the others
static_assert(THREADS == WARP * WARP && GROUPS * 8 * sizeof(Foes) == CHUNK);

struct SharedMemory {
    alignas(16) Foes foes[CHUNK][GROUPS];

    // Which are beaten, as each warp of each block has found, with the chunk's number above.
    // Readers wait for that: a barrier of the cluster would empty their cache.
    u64 findings[2][BLOCKS][WARP];
};

// To the block with this lane's number.
INLINE void send(u64 *to, u64 finding) {
#if BLOCKS > 1
    unsigned remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(remote)
        : "r"((unsigned)__cvta_generic_to_shared(to)), "r"(threadIdx.x % WARP));
    asm volatile("st.relaxed.cluster.shared::cluster.u64 [%0], %1;" ::"r"(remote), "l"(finding)
                 : "memory");
#else
    *to = finding;
#endif
}

INLINE void report_beaten(SharedMemory &memory, u32 stamp, bool is_beaten) {
    const u64 finding = (u64)stamp << 32 | __ballot_sync(WHOLE_WARP, is_beaten);
    if (threadIdx.x % WARP < BLOCKS)
        send(&memory.findings[stamp % 2][blockIdx.x % BLOCKS][threadIdx.x / WARP], finding);
}

// Lane k of the first warp gets word k % WORDS of the candidates that nothing has beaten.
INLINE u32 find_unbeaten(SharedMemory &memory, u32 stamp) {
    u32 beaten = 0;
    for (bool have_come = false; !have_come;) {
        beaten = 0;
        have_come = true;
#pragma unroll
        for (int block = 0; block < BLOCKS; block++) {
            const u64 finding = *(volatile u64 *)&memory.findings[stamp % 2][block][threadIdx.x];
            beaten |= (u32)finding;
            have_come &= finding >> 32 == stamp;
        }
    }
#pragma unroll
    for (int distance = WARP / 2; distance >= WORDS; distance /= 2)
        beaten |= __shfl_xor_sync(WHOLE_WARP, beaten, distance);
    return ~beaten;
}

// `foes` are the earlier lanes that this one has a conflict with. Lane k is settled after k rounds
// at the latest, and as a rule all are after two or three.
INLINE u32 choose_among(u32 unbeaten, u32 foes) {
    u32 chosen = unbeaten;
    for (u32 before = 0; chosen != before;) {
        before = chosen;
        chosen = unbeaten & __ballot_sync(WHOLE_WARP, (foes & before) == 0);
    }
    return chosen;
}

// Adds the chunk's choices to the `count` in the list, and returns how many it then has.
INLINE index_t choose_in_chunk(const Kernel &kernel, const SharedMemory &memory, index_t row,
                               index_t start, u32 unbeaten, index_t count, index_t limit) {
    const int lane = threadIdx.x % WARP;
    u32 chosen[WORDS];
#pragma unroll
    for (int word = 0; word < WORDS; word++) {
        const uint4 read = *(const uint4 *)memory.foes[word * WARP + lane];
        const u32 foes[WORDS] = {read.x, read.y, read.z, read.w};
        u32 victors = 0;
#pragma unroll
        for (int earlier = 0; earlier < word; earlier++)
            victors |= foes[earlier] & chosen[earlier];
        chosen[word] = choose_among(__shfl_sync(WHOLE_WARP, unbeaten, word) &
                                        __ballot_sync(WHOLE_WARP, victors == 0),
                                    foes[word]);
        const index_t place = count + __popc(chosen[word] & ((1u << lane) - 1));
        if ((chosen[word] >> lane & 1) && place < limit)
            kernel.finish(row, place, (i32)(start + word * WARP + lane));
        count = min(count + __popc(chosen[word]), limit);
    }
    return count;
}

INLINE void choose_in_row(const Kernel &kernel, SharedMemory &memory, index_t row, u32 &stamp) {
    __shared__ index_t total;
    const int member = threadIdx.x % CHUNK;
    const int group = threadIdx.x / CHUNK;
    const index_t last = kernel.columns() - 1;
    const index_t limit = kernel.limit(row);
    index_t count = 0;
    for (index_t start = 0; start <= last && count < limit; start += CHUNK) {
        const index_t own = min(start + member, last);
        const bool is_candidate = start + member <= last && kernel.is_candidate(row, own);
        u32 foes = 0;
        const int first = group * (CHUNK / GROUPS);
#pragma unroll 4
        for (int i = 0; i < CHUNK / GROUPS && first + i < member; i++)
            foes |= (u32)kernel.conflicts(row, own, min(start + first + i, last)) << i;
        memory.foes[member][group] = (Foes)foes;
        bool is_beaten = !is_candidate;
#pragma unroll 4
        for (index_t place = blockIdx.x % BLOCKS * GROUPS + group; place < count;
             place += BLOCKS * GROUPS)
            is_beaten |= kernel.conflicts(row, own, kernel.chosen(row, place));
        report_beaten(memory, ++stamp, is_beaten);
        __syncthreads();
        if (threadIdx.x < WARP)
            total = choose_in_chunk(kernel, memory, row, start, find_unbeaten(memory, stamp), count,
                                    limit);
        const bool has_ended = __syncthreads_or(!is_candidate);
        count = total;
        if (has_ended)
            break;
    }
    for (index_t place = count + blockIdx.x % BLOCKS * THREADS + threadIdx.x; place <= last;
         place += BLOCKS * THREADS)
        kernel.finish(row, place, -1);
}

ENTRY(const Arguments arguments) {
    __shared__ SharedMemory memory;
    launch_dependents();
    const Kernel kernel(arguments);
#if BLOCKS > 1
    if (threadIdx.x < 2 * BLOCKS * WARP)
        ((u64 *)memory.findings)[threadIdx.x] = 0;
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
    wait_for_inputs();
    u32 stamp = 0;
    for (index_t row = blockIdx.x / BLOCKS; row < kernel.rows(); row += gridDim.x / BLOCKS)
        choose_in_row(kernel, memory, row, stamp);
}
