// Hopper's barriers in shared memory, which count arrivals and bytes.

INLINE void make_barrier(unsigned long long &barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals)
                 : "memory");
}

INLINE void arrive(unsigned long long &barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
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

// Another block of the cluster, whose shared memory is laid out as this one's.
class OtherBlock {
    unsigned distance;

  public:
    INLINE OtherBlock(int number) {
        const unsigned own = shared_address(tile_memory);
        asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(distance) : "r"(own), "r"(number));
        distance -= own;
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
#if SPLIT_K > 1
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

INLINE void wait_in_cluster() {
#if SPLIT_K > 1
    asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}
