/* Generates maps and scatters. */
#include "backends/cuda/codegen/generators.h"

#include "base/dtype.h"

extern const char gx_source_map_cu[];

enum {
    THREADS = 128,
    STORE_BITS = 128,
    SECTOR_BITS = 256,
    WIDEST_BAND = 16,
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

static gx_vector_axis choose_lanes(gx_cuda_source *source, bool has_loops) {
    gx_algebra *algebra = source->algebra;
    gx_axis column = source->kernel->column;
    size_t most = source->kernel->kind == GX_KERNEL_MAP ? most_lanes(source, has_loops) : 1;
    gx_vector_axis lanes = gx_vector_axis_split(algebra, column, most);
    if (lanes.count > 1 || most == 1 || gx_dim_at_most(algebra, column.extent, LARGE_MAP) ||
        !gx_dim_multiple_of(algebra, column.extent, (int64_t)most))
        return lanes;
    const gx_dim *groups =
        gx_dim_div(algebra, column.extent, gx_dim_constant(algebra, (int64_t)most));
    return (gx_vector_axis){column, gx_axis_new(algebra, groups), most};
}

/* A read that transposes: its neighbours in memory are `distance` columns apart. */
typedef struct crossing {
    gx_algebra *algebra;
    const gx_dim *column;
    const gx_dim *distance;
    gx_dtype type;
} crossing;

/* The size that the term divides the column by, if it is just such a coordinate. */
static const gx_dim *distance_of(const gx_term *term, const gx_dim *column) {
    if (term->coefficient != 1 || term->factor_count != 1)
        return NULL;
    const gx_atom *atom = term->factors[0];
    if (atom->kind == GX_ATOM_MOD && atom->left->term_count == 1)
        return distance_of(&atom->left->terms[0], column);
    bool is_coordinate = atom->kind == GX_ATOM_DIV && atom->left == column && atom->right->is_size;
    return is_coordinate ? atom->right : NULL;
}

static void note_crossing(void *context, const gx_expr *expr) {
    crossing *found = context;
    if (expr->op != GX_EXPR_READ || found->distance)
        return;
    gx_algebra *algebra = found->algebra;
    const gx_dim *first = gx_dim_at(algebra, expr->dim, found->column, gx_dim_constant(algebra, 0));
    const gx_dim *second =
        gx_dim_at(algebra, expr->dim, found->column, gx_dim_constant(algebra, 1));
    for (size_t i = 0; first != second && i < expr->dim->term_count && !found->distance; i++)
        found->distance = distance_of(&expr->dim->terms[i], found->column);
    found->type = expr->stored;
}

/* See group_of() in kernels/map.cu. Any band is correct; the right one is faster. */
static void add_band(gx_cuda_source *source, const gx_vector_axis *lanes) {
    crossing found = {source->algebra, source->kernel->column.index};
    if (source->kernel->kind == GX_KERNEL_MAP)
        gx_kernel_visit(source->algebra, source->kernel, note_crossing, &found);
    const gx_dim *one = gx_dim_constant(source->algebra, 1);
    const gx_dim *line =
        found.distance ? gx_cuda_ceil_div(source, found.distance, (int64_t)lanes->count) : one;
    size_t band = line == one ? 1 : SECTOR_BITS / gx_dtype_bits(found.type);
    gx_cuda_define(source, "BAND", (int64_t)(band < WIDEST_BAND ? band : WIDEST_BAND));
    gx_cuda_size_method(source, "line_groups", line);
}

void gx_cuda_generate_map(gx_cuda_source *source) {
    bool has_loops = false;
    gx_kernel_visit(source->algebra, source->kernel, note_loop, &has_loops);
    gx_vector_axis lanes = choose_lanes(source, has_loops);

    source->printer->overlaps_reads = has_loops;
    add_band(source, &lanes);
    gx_cuda_size_method(source, "groups", lanes.group.extent);
    gx_cuda_open_method(source, "void store_group(index_t group)");
    gx_printer_bind_index(source->printer, lanes.group.index, "group");
    gx_print_stores(source->printer, &lanes, source->kernel->stores);
    gx_cuda_close_method(source);

    gx_cuda_add_template(source, gx_source_map_cu);
    source->threads = THREADS;
    source->wants_cache = has_loops;
    gx_cuda_cover(source, lanes.group.extent, THREADS);
}
