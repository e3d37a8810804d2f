// Exchanges attention's sums among the SPLIT_K blocks of a cluster, or within a block that is
// alone.

// A block's shared memory may be written only once the block has started.
INLINE void wait_for_cluster() {
#if SPLIT_K > 1
    asm volatile("barrier.cluster.arrive.relaxed.aligned;\n"
                 "barrier.cluster.wait.aligned;" ::
                     : "memory");
#endif
}

INLINE void wait_for_sums() {
#if SPLIT_K > 1
    asm volatile("barrier.cluster.arrive.aligned;\n"
                 "barrier.cluster.wait.aligned;" ::
                     : "memory");
#else
    __syncthreads();
#endif
}

INLINE void send_pair(sum_t *to, int owner, sum_t low, sum_t high) {
#if SPLIT_K > 1
    unsigned remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(remote)
        : "r"(shared_address(to)), "r"(owner));
    asm volatile("st.shared::cluster.v2.b32 [%0], {%1, %2};" ::"r"(remote),
                 "r"(*(const unsigned *)&low), "r"(*(const unsigned *)&high)
                 : "memory");
#else
    *(Sums2 *)to = Sums2{{low, high}};
#endif
}
