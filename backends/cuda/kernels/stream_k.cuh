// Stream-K: the last two waves of tiles are laid end to end, and their k-tiles are shared evenly
// among the *workers*, which are blocks or pairs of them. The worker that has a tile's last k-tile
// adds the sums of those before it, in a fixed order.
//
// A worker goes through its share backward. So it first does the piece that another will wait for,
// and it only ever waits for workers with lower numbers, which started no later.

struct Shares {
    index_t whole_tiles; // that come before
    int tile_length;
    int total;
    int workers;

    INLINE Shares(index_t tiles, int length, int clusters) : tile_length(length) {
        whole_tiles = max(plain_div<index_t>(tiles, clusters) - 1, (index_t)0) * clusters;
        total = (tiles - whole_tiles) * length;
        workers = max(min(clusters, total), 1);
    }

    INLINE int start(int worker) const {
        return plain_div(total * min(worker, workers), workers);
    }
};

// The sums that one warp hands on, and whether they are there. The taker lowers the flag again.
class Handover {
    static constexpr int PIECES = WARP_ROWS / 16 * TILE_COLUMNS / 8;
    unsigned *flag;
    float4 *pieces;

  public:
    INLINE Handover(char *scratch, int block) {
        const int warp = block * (MULTIPLIERS / WARP) + warp_number();
        flag = (unsigned *)scratch + warp;
        pieces = (float4 *)(scratch + FLAG_BYTES) + warp * PIECES * WARP + threadIdx.x % WARP;
    }

    INLINE void give(const Fragments &sums) const {
#pragma unroll
        for (int i = 0; i < PIECES; i++) {
            const float(&own)[4] = sums[i / (TILE_COLUMNS / 8)][i % (TILE_COLUMNS / 8)];
            __stcg(pieces + i * WARP, make_float4(own[0], own[1], own[2], own[3]));
        }
        __syncwarp();
        if (threadIdx.x % WARP == 0)
            asm volatile("st.release.gpu.u32 [%0], 1;" ::"l"(flag) : "memory");
    }

    INLINE void add_to(Fragments &sums) const {
        unsigned is_there;
        do
            asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(is_there) : "l"(flag) : "memory");
        while (!__all_sync(WHOLE_WARP, is_there));
#pragma unroll
        for (int i = 0; i < PIECES; i++) {
            float(&own)[4] = sums[i / (TILE_COLUMNS / 8)][i % (TILE_COLUMNS / 8)];
            const float4 given = __ldcg(pieces + i * WARP);
            own[0] += given.x;
            own[1] += given.y;
            own[2] += given.z;
            own[3] += given.w;
        }
        if (threadIdx.x % WARP == 0)
            *(volatile unsigned *)flag = 0;
    }
};

// Says whether the sums are now those of the whole depth. Otherwise they have been handed on.
INLINE bool complete_sums(char *scratch, const Shares &shares, const Place &place,
                          Fragments &sums) {
    if (place.first_k_tile + place.k_tile_count < shares.tile_length) {
        Handover(scratch, blockIdx.x).give(sums);
        return false;
    }
    int block = blockIdx.x;
    const int tile_start = shares.start(block / MULTICAST) - place.first_k_tile;
#pragma unroll 1
    while (shares.start(block / MULTICAST) > tile_start) {
        block -= MULTICAST;
        Handover(scratch, block).add_to(sums);
    }
    return true;
}
