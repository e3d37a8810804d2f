// Hopper's tensor memory accelerator (TMA), which copies a box of a strided tensor into swizzled
// lines and counts its bytes at a barrier. ../codegen/tensor_maps.c describes the tensors.

struct alignas(64) TensorMap {
    char opaque[128];
};

struct TensorMaps {
    TensorMap left;
    TensorMap right;
    TensorMap corrections;
};

INLINE void prefetch_map(const TensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

INLINE void copy_rows(char *to, const TensorMap &map, int depth, int row, int batch,
                      unsigned long long &barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
                 "l"(&map), "r"(depth), "r"(row), "r"(batch), "r"(shared_address(&barrier))
                 : "memory");
}

// The same for rows that the L2 cache should let go first.
INLINE void copy_rows_once(char *to, const TensorMap &map, int depth, int row,
                           unsigned long long &barrier) {
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], policy; }" ::"r"(shared_address(to)),
        "l"(&map), "r"(depth), "r"(row), "r"(0), "r"(shared_address(&barrier))
        : "memory");
}

// Copies spans of columns in the order of line_for_runs(), to the same place in BLOCKS blocks.
template <int BLOCKS>
INLINE void copy_spans(char *to, const TensorMap &map, int depth, int span,
                       unsigned long long &barrier) {
    if constexpr (BLOCKS == 1)
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%2, %5, %5, %5, %3}], [%4];" ::"r"(shared_address(to)),
                     "l"(&map), "r"(depth), "r"(span), "r"(shared_address(&barrier)), "r"(0)
                     : "memory");
    else
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".multicast::cluster [%0], [%1, {%2, %5, %5, %5, %3}], [%4], %6;" ::"r"(
                         shared_address(to)),
                     "l"(&map), "r"(depth), "r"(span), "r"(shared_address(&barrier)), "r"(0),
                     "h"((u16)((1 << BLOCKS) - 1))
                     : "memory");
}

INLINE void prefetch_spans(const TensorMap &map, int depth, int span) {
    asm volatile(
        "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %3, %3, %3, %2}];" ::"l"(&map),
        "r"(depth), "r"(span), "r"(0)
        : "memory");
}
