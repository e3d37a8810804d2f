// Brings the hidden values of all blocks of a team to each block's shared memory.
//
// A value travels as a *letter*, a word whose lowest bit is a stamp; a float32 gives up that bit.
// Readers poll until each letter has this round's stamp, so a round needs no fence or barrier
// between blocks. Rounds take turns between two boxes: no block can post to a box again before all
// have posted to the other, and so have read this one.

constexpr bool USES_MMA = OPERAND <= OPERAND_BF16;
typedef Choose<USES_MMA, u16, u32>::Type Hidden;
typedef u32 Letter;

constexpr int TEAM_UNITS = BLOCKS * UNITS;
constexpr int BOX_LETTERS = SAMPLES * TEAM_UNITS;
constexpr int PACKET_LETTERS = CHUNK_BYTES / sizeof(Letter);
constexpr int BOX_PACKETS = BOX_LETTERS / PACKET_LETTERS;

struct SharedMemory {
    alignas(16) Hidden hidden[SAMPLES][LINE];
    Sums4 sums[PARTS][SAMPLES][UNITS + 1]; // the gates of each unit; the spare one shifts the banks
#if IS_IN_CLUSTER
    Letter boxes[2][BOX_LETTERS];
#endif
};

INLINE SharedMemory &shared_memory() {
    return *(SharedMemory *)tile_memory;
}

INLINE Hidden hidden_of(float value) {
    return USES_MMA ? (Hidden)pack_operands(value, 0.0f) : (Hidden)__float_as_uint(value);
}

#if BLOCKS == 1

struct Exchange {
    INLINE Exchange(const Arguments &) {
        __syncthreads();
    }

    INLINE void post(int sample, int unit, float value) const {
        shared_memory().hidden[sample][unit] = hidden_of(value);
    }

    INLINE void collect() {
        __syncthreads();
    }
};

#else

class Exchange {
    static constexpr int MOST_POLLED = 8; // packets that a thread has under way
    static constexpr int SHARE = (BOX_PACKETS + THREADS - 1) / THREADS;
    static constexpr int POLLED = SHARE < MOST_POLLED ? SHARE : MOST_POLLED;

    Letter *boxes;
    unsigned round = 0;

    INLINE Letter *box() const {
        return boxes + round % 2 * BOX_LETTERS;
    }

    // The boxes start as zeros.
    INLINE unsigned stamp() const {
        return 1 - round / 2 % 2;
    }

    INLINE bool has_come(uint4 packet) const {
        const unsigned own = stamp();
        return (((packet.x ^ own) | (packet.y ^ own) | (packet.z ^ own) | (packet.w ^ own)) & 1) ==
               0;
    }

    INLINE static void unpack(uint4 packet, int number) {
        const int letter = number * PACKET_LETTERS;
        Hidden *to = &shared_memory().hidden[letter / TEAM_UNITS][letter % TEAM_UNITS];
        if constexpr (USES_MMA)
            *(uint2 *)to = make_uint2(__byte_perm(packet.x, packet.y, 0x7632),
                                      __byte_perm(packet.z, packet.w, 0x7632));
        else
            *(uint4 *)to =
                make_uint4(packet.x & ~1u, packet.y & ~1u, packet.z & ~1u, packet.w & ~1u);
    }

    INLINE uint4 poll(int number) const {
        const Letter *from = box() + number * PACKET_LETTERS;
        uint4 packet;
#if IS_IN_CLUSTER
        asm volatile("ld.relaxed.cluster.shared::cta.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(packet.x), "=r"(packet.y), "=r"(packet.z), "=r"(packet.w)
                     : "r"(shared_address(from))
                     : "memory");
#else
        asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(packet.x), "=r"(packet.y), "=r"(packet.z), "=r"(packet.w)
                     : "l"(from)
                     : "memory");
#endif
        return packet;
    }

#if IS_IN_CLUSTER

    INLINE static void send(Letter *to, Letter letter) {
#pragma unroll
        for (int block = 0; block < BLOCKS; block++) {
            unsigned remote;
            asm("mapa.shared::cluster.u32 %0, %1, %2;"
                : "=r"(remote)
                : "r"(shared_address(to)), "r"(block));
            asm volatile("st.relaxed.cluster.shared::cluster.u32 [%0], %1;" ::"r"(remote),
                         "r"(letter)
                         : "memory");
        }
    }

  public:
    // Shared memory has been cleared.
    INLINE Exchange(const Arguments &) : boxes(shared_memory().boxes[0]) {
        asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    }

#else

    INLINE static void send(Letter *to, Letter letter) {
        asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(letter) : "memory");
    }

    // Each block counts once as it arrives and once as it leaves. The last leaves a zero.
    INLINE static void meet_team(u32 *counter) {
        __syncthreads();
        if (threadIdx.x == 0) {
            __threadfence();
            atomicAdd(counter, 1);
            while (*(volatile u32 *)counter < BLOCKS) {
            }
            __threadfence();
            if (atomicAdd(counter, 1) == 2 * BLOCKS - 1)
                *counter = 0;
        }
        __syncthreads();
    }

  public:
    // What other kernels have left in scratch memory could pass for letters.
    INLINE Exchange(const Arguments &arguments) {
        char *scratch = (char *)arguments.buffers[SCRATCH_SLOT];
        const int team = blockIdx.x / BLOCKS;
        boxes = (Letter *)(scratch + COUNTER_BYTES) + team * 2 * BOX_LETTERS;
        for (int i = blockIdx.x % BLOCKS * THREADS + threadIdx.x; i < 2 * BOX_PACKETS;
             i += BLOCKS * THREADS)
            ((uint4 *)boxes)[i] = make_uint4(0, 0, 0, 0);
        meet_team((u32 *)scratch + team);
    }

#endif

    INLINE void post(int sample, int unit, float value) const {
        const Letter bits = (Letter)hidden_of(value) << (USES_MMA ? 16 : 0);
        send(box() + sample * TEAM_UNITS + unit, (bits & ~1u) | stamp());
    }

    // Polling would only be in the way before this block's own letters are posted.
    INLINE void collect() {
        __syncthreads();
#pragma unroll 1
        for (int first = threadIdx.x; first < BOX_PACKETS; first += POLLED * THREADS) {
            uint4 packets[POLLED];
            for (bool have_come = false; !have_come;) {
#pragma unroll
                for (int i = 0; i < POLLED; i++)
                    packets[i] = poll(min(first + i * THREADS, BOX_PACKETS - 1));
                have_come = true;
#pragma unroll
                for (int i = 0; i < POLLED; i++)
                    have_come &= has_come(packets[i]);
            }
#pragma unroll
            for (int i = 0; i < POLLED; i++) {
                if (first + i * THREADS < BOX_PACKETS)
                    unpack(packets[i], first + i * THREADS);
            }
        }
        round++;
        __syncthreads();
    }
};

#endif
