/* Generates maps and scatters. */
#include "backends/cuda/codegen/generators.h"

#include "base/dtype.h"

extern const char gx_source_map_cu[];

enum {
    SECTOR_BITS = 256,
    WIDEST_BAND = 16
};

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
    const gx_cuda_map_config *config = &source->config->map;
    gx_vector_axis lanes =
        gx_vector_axis_of(source->algebra, source->kernel->column, (size_t)config->lanes);
    source->printer->overlaps_reads = config->has_loops;
    add_band(source, &lanes);
    gx_cuda_size_method(source, "groups", lanes.group.extent);
    gx_cuda_open_method(source, "void store_group(index_t group)");
    gx_printer_bind_index(source->printer, lanes.group.index, "group");
    gx_print_stores(source->printer, &lanes, source->kernel->stores);
    gx_cuda_close_method(source);

    gx_cuda_add_template(source, gx_source_map_cu);
    source->wants_cache = config->has_loops;
    gx_cuda_cover(source, lanes.group.extent, source->config->threads);
}
