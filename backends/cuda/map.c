/* Generates maps and scatters. */
#include "backends/cuda/generators.h"

#include "base/dtype.h"

extern const char gx_source_map_cu[];

enum {
    THREADS = 128,
    STORE_BITS = 128,
    MOST_LANES_WITH_LOOPS = 8,

    /* With fewer threads than this the GPU is idle, and lanes would only lengthen each one. */
    FEW_THREADS = 2048,
    FEW_THREADS_WITH_LOOPS = 16384,

    /* From this size on, wide accesses are worth a plan of their own. */
    LARGE_MAP = 1 << 18
};

static void note_loop(void *context, const gx_expr *expr) {
    bool *has_loops = context;
    *has_loops = *has_loops || expr->op == GX_EXPR_REDUCE;
}

static size_t lanes_to_fill_a_store(const gx_kernel *kernel) {
    size_t lanes = GX_MAX_LANES;
    for (size_t i = 0; i < kernel->stores.count; i++) {
        gx_dtype type = kernel->slots[kernel->stores.items[i].slot].buffer->type;
        while (lanes * gx_dtype_bits(type) > STORE_BITS)
            lanes /= 2;
    }
    return lanes;
}

static size_t most_lanes(gx_cuda_source *source, bool has_loops) {
    const gx_dim *extent = source->kernel->column.extent;
    size_t lanes = lanes_to_fill_a_store(source->kernel);
    if (has_loops && lanes > MOST_LANES_WITH_LOOPS)
        lanes = MOST_LANES_WITH_LOOPS;
    int64_t few = has_loops ? FEW_THREADS_WITH_LOOPS : FEW_THREADS;
    int64_t count = 0;
    if (!gx_dim_is_constant(extent, &count))
        return has_loops && gx_dim_at_most(source->algebra, extent, 2 * few) ? 1 : lanes;
    while (lanes > 1 && count / (int64_t)lanes < few)
        lanes /= 2;
    return lanes;
}

static gx_lanes choose_lanes(gx_cuda_source *source, bool has_loops) {
    gx_algebra *algebra = source->algebra;
    gx_axis column = source->kernel->column;
    size_t most = source->kernel->kind == GX_KERNEL_MAP ? most_lanes(source, has_loops) : 1;
    gx_lanes lanes = gx_lanes_split(algebra, column, most);
    if (lanes.count > 1 || most == 1 || gx_dim_at_most(algebra, column.extent, LARGE_MAP) ||
        !gx_dim_multiple_of(algebra, column.extent, (int64_t)most))
        return lanes;
    const gx_dim *groups =
        gx_dim_div(algebra, column.extent, gx_dim_constant(algebra, (int64_t)most));
    return (gx_lanes){column, gx_axis_new(algebra, groups), most};
}

void gx_cuda_generate_map(gx_cuda_source *source) {
    bool has_loops = false;
    gx_kernel_visit(source->algebra, source->kernel, note_loop, &has_loops);
    gx_lanes lanes = choose_lanes(source, has_loops);

    gx_cuda_size_method(source, "groups", lanes.group.extent);
    gx_cuda_open_method(source, "void store_group(index_t group)");
    gx_printer_bind_index(source->printer, lanes.group.index, "group");
    gx_print_stores(source->printer, &lanes, source->kernel->stores);
    gx_cuda_close_method(source);

    source->templates[0] = gx_source_map_cu;
    source->threads = THREADS;
    source->wants_cache = has_loops;
    gx_cuda_cover(source, lanes.group.extent, THREADS);
}
