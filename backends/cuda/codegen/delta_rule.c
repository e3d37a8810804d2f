/* Generates the kernel for linear attention, from kernels/delta_rule.cu. */
#include "backends/cuda/codegen/generators.h"
#include "backends/cuda/codegen/products.h"

extern const char gx_source_delta_rule_cu[];

#define MOST_LANES 4

static void open_method(gx_cuda_source *source, const char *signature) {
    const gx_kernel *kernel = source->kernel;
    gx_cuda_open_method(source, "%s", signature);
    gx_printer_bind_index(source->printer, kernel->batch.index, "batch");
    gx_printer_bind_index(source->printer, kernel->row.index, "token");
    gx_printer_bind_index(source->printer, kernel->column.index, "column");
    gx_printer_bind_index(source->printer, kernel->delta_rule.depth.index, "channel");
}

/* What the kernel lacks is 0. */
static const gx_expr *or_zero(gx_cuda_source *source, const gx_expr *value) {
    return value ? value : gx_expr_real(source->algebra, GX_F32, 0);
}

static void print_line(gx_cuda_source *source, const char *signature, const gx_vector_axis *lanes,
                       const gx_expr *value) {
    open_method(source, signature);
    gx_cuda_print_values(source, lanes, or_zero(source, value));
    gx_cuda_close_method(source);
}

static void print_value(gx_cuda_source *source, const char *signature, const gx_expr *value) {
    open_method(source, signature);
    gx_print_line(source->printer, "return %s;",
                  gx_print_expr(source->printer, or_zero(source, value)));
    gx_cuda_close_method(source);
}

static void print_stores(gx_cuda_source *source, const char *signature, gx_stores stores) {
    gx_vector_axis one_lane = gx_vector_axis_split(source->algebra, source->kernel->column, 1);
    open_method(source, signature);
    gx_printer_bind(source->printer, gx_expr_argument(source->algebra, GX_F32, 0), "result");
    gx_print_stores(source->printer, &one_lane, stores);
    gx_cuda_close_method(source);
}

/* Whether the state's neighbours in memory are those along its depth. */
static bool lies_along_depth(gx_algebra *algebra, const gx_delta_rule *rule) {
    if (rule->state_stores.count == 0)
        return false;
    const gx_dim *depth = rule->depth.index;
    return !gx_dim_uses(algebra, gx_dim_sub(algebra, rule->state_stores.items[0].offset, depth),
                        depth);
}

void gx_cuda_generate_delta_rule(gx_cuda_source *source) {
    gx_algebra *algebra = source->algebra;
    const gx_kernel *kernel = source->kernel;
    const gx_delta_rule *rule = &kernel->delta_rule;
    const gx_cuda_delta_rule_config *config = &source->config->delta_rule;
    gx_vector_axis lanes = gx_vector_axis_split(algebra, rule->depth, MOST_LANES);
    gx_cuda_define(source, "DEPTH", rule->depth.extent->constant);
    gx_cuda_define(source, "PADDED_DEPTH", config->padded_depth);
    gx_cuda_define(source, "LANES", (int64_t)lanes.count);
    gx_cuda_define(source, "TILE_COLUMNS", config->columns);
    gx_cuda_define(source, "TEAM_COLUMNS", config->team_columns);
    gx_cuda_define(source, "TILE_TOKENS", config->tokens);
    gx_cuda_define(source, "HAS_RATE", rule->rate != NULL);
    gx_cuda_define(source, "STORES_OUTPUTS", kernel->stores.count > 0);
    gx_cuda_define(source, "STORES_STATE", rule->state_stores.count > 0);
    gx_cuda_define(source, "STATE_LIES_ALONG_DEPTH", lies_along_depth(algebra, rule));
    gx_cuda_size_method(source, "batches", kernel->batch.extent);
    gx_cuda_size_method(source, "tokens", kernel->row.extent);
    gx_cuda_size_method(source, "columns", kernel->column.extent);
    print_line(source, "void key(index_t batch, index_t token, index_t group, float *to)", &lanes,
               rule->key);
    print_line(source, "void query(index_t batch, index_t token, index_t group, float *to)", &lanes,
               rule->query);
    print_value(source, "float value(index_t batch, index_t token, index_t column)", rule->value);
    print_value(source, "float decay(index_t batch, index_t token)", rule->decay);
    print_value(source, "float rate(index_t batch, index_t token)", rule->rate);
    print_value(source, "float past(index_t batch, index_t channel, index_t column)", rule->past);
    print_stores(source,
                 "void store_output(index_t batch, index_t token, index_t column, float result)",
                 kernel->stores);
    print_stores(source,
                 "void store_state(index_t batch, index_t channel, index_t column, float result)",
                 rule->state_stores);
    gx_cuda_add_template(source, gx_source_delta_rule_cu);
    const gx_dim *tiles = gx_cuda_ceil_div(source, kernel->column.extent, config->columns);
    gx_cuda_cover(source, gx_dim_mul(algebra, kernel->batch.extent, tiles), 1);
}
