// Hopper's barriers in shared memory, which count arrivals and bytes.

INLINE void make_barrier(unsigned long long &barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals)
                 : "memory");
}

INLINE void arrive(unsigned long long &barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

INLINE void arrive_for(int threads, unsigned long long &barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
                 "r"(threads)
                 : "memory");
}

INLINE void wait_for_phase(unsigned long long &barrier, int parity) {
    asm volatile("{\n"
                 ".reg .pred is_done;\n"
                 "AGAIN: mbarrier.try_wait.parity.shared.b64 is_done, [%0], %1;\n"
                 "@!is_done bra AGAIN;\n"
                 "}" ::"r"(shared_address(&barrier)),
                 "r"(parity)
                 : "memory");
}

// The same answer in all lanes.
INLINE bool has_ended(unsigned long long &barrier, int parity) {
    unsigned is_done;
    asm volatile("{\n"
                 ".reg .pred is_done;\n"
                 "mbarrier.test_wait.parity.shared.b64 is_done, [%1], %2;\n"
                 "selp.u32 %0, 1, 0, is_done;\n"
                 "}"
                 : "=r"(is_done)
                 : "r"(shared_address(&barrier)), "r"(parity)
                 : "memory");
    return __any_sync(WHOLE_WARP, is_done);
}

// The phase then lasts until that many bytes have come from other blocks.
INLINE void arrive_expecting(unsigned long long &barrier, int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
        "r"(bytes)
        : "memory");
}

// Arrives once this thread's asynchronous copies so far are in shared memory, and if it says so,
// once more for its plain stores. Only those need a fence before their products. The form of the
// instruction that counts itself would do, but synccheck takes that for an arrival too many.
template <bool HAS_STORES> INLINE void arrive_when_fetched(unsigned long long &barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier))
                 : "memory");
    if constexpr (HAS_STORES) {
        publish_tiles();
        arrive(barrier);
    }
}

INLINE constexpr int arrivals_of(int threads, bool has_stores) {
    return has_stores ? 2 * threads : threads;
}

// A place in a ring of SLOTS buffers that producers fill and consumers empty, both in order.
template <int SLOTS> struct Cursor {
    int slot = 0;
    int parity = 0; // of the laps so far

    INLINE void advance() {
        slot = slot + 1 == SLOTS ? 0 : slot + 1;
        parity ^= slot == 0;
    }

    INLINE void skip(unsigned count) {
        parity ^= (slot + count) / SLOTS % 2;
        slot = (slot + count) % SLOTS;
    }
};

template <int SLOTS> struct Ring {
    unsigned long long full[SLOTS];
    unsigned long long free[SLOTS];

    // One thread makes them all. The instruction takes registers that a warp shares, and where two
    // branches of a warp each made some, the assembler let them overwrite each other's.
    INLINE void make(int producers, int consumer_warps) {
#pragma unroll
        for (int slot = 0; slot < SLOTS; slot++) {
            make_barrier(full[slot], producers);
            make_barrier(free[slot], consumer_warps);
        }
    }

    // A new barrier counts as having ended the phase before its first, so the first lap never
    // waits.
    INLINE void wait_until_free(Cursor<SLOTS> at) {
        wait_for_phase(free[at.slot], at.parity ^ 1);
    }

    INLINE void wait_until_full(Cursor<SLOTS> at) {
        wait_for_phase(full[at.slot], at.parity);
    }

    // For a whole warp to call.
    INLINE void release(int slot) {
        if (threadIdx.x % WARP == 0)
            arrive(free[slot]);
    }
};

// One of the block's numbered barriers, for COUNT threads that either wait at it or pass by.
template <int COUNT> INLINE void meet(int barrier) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(COUNT) : "memory");
}

template <int COUNT> INLINE void pass_by(int barrier) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(COUNT) : "memory");
}

// Another block of the cluster, whose shared memory is laid out as this one's.
class OtherBlock {
    unsigned distance;

  public:
    INLINE OtherBlock(int number) {
        const unsigned own = shared_address(tile_memory);
        asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(distance) : "r"(own), "r"(number));
        distance -= own;
    }

    INLINE void arrive(unsigned long long &barrier) const {
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(shared_address(&barrier) +
                                                                          distance)
                     : "memory");
    }

    INLINE Sums2 read(const Sums2 *from) const {
        unsigned low, high;
        asm volatile("ld.shared::cluster.v2.b32 {%0, %1}, [%2];"
                     : "=r"(low), "=r"(high)
                     : "r"(shared_address(from) + distance));
        return {{bit_cast<sum_t>(low), bit_cast<sum_t>(high)}};
    }

    INLINE void send(void *to, Sums2 pair, unsigned long long &barrier) const {
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, "
                     "[%3];" ::"r"(shared_address(to) + distance),
                     "r"(*(const unsigned *)&pair.at[0]), "r"(*(const unsigned *)&pair.at[1]),
                     "r"(shared_address(&barrier) + distance)
                     : "memory");
    }
};

// The two halves of a meeting of the cluster's threads, which orders no memory.
INLINE void arrive_in_cluster() {
#if IS_IN_CLUSTER
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

INLINE void wait_in_cluster() {
#if IS_IN_CLUSTER
    asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// A whole meeting, which does.
INLINE void meet_in_cluster() {
#if IS_IN_CLUSTER
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}
