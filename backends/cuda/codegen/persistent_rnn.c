/* Generates the kernel of a recurrent layer from its gx_cell. */
#include "backends/cuda/codegen/generators.h"

extern const char gx_source_tile_cuh[];
extern const char gx_source_mma_cuh[];
extern const char gx_source_rnn_exchange_cuh[];
extern const char gx_source_rnn_weights_cuh[];
extern const char gx_source_persistent_rnn_cu[];

typedef struct input_list {
    gx_cuda_source *source;
    GX_ARRAY(const gx_expr *) reads;
} input_list;

static const gx_cell *cell_of(const gx_cuda_source *source) {
    return source->kernel->recurrence.cell;
}

/* Each such method is of one unit of one sample. */
static void open_cell_method(gx_cuda_source *source, const char *name, const char *parameters) {
    const gx_cell *cell = cell_of(source);
    gx_cuda_open_method(source, "void %s(index_t group, index_t sample, index_t unit, %s)", name,
                        parameters);
    gx_printer_bind_index(source->printer, cell->group.index, "group");
    gx_printer_bind_index(source->printer, cell->sample.index, "sample");
    gx_printer_bind_index(source->printer, cell->unit.index, "unit");
    gx_printer_bind_index(source->printer, cell->turn.index, "turn");
    gx_printer_bind_index(source->printer, source->kernel->recurrence.step.index, "step");
}

static void bind_arguments(gx_cuda_source *source, const char *array, size_t first, size_t count) {
    for (size_t i = 0; i < count; i++)
        gx_printer_bind(
            source->printer, gx_expr_argument(source->algebra, GX_F32, first + i),
            gx_print_constant(source->printer, GX_F32,
                              gx_arena_printf(source->printer->arena, "%s[%zu]", array, i)));
}

static void close_with_states(gx_cuda_source *source, const gx_expr *const *states) {
    const char *values[GX_MOST_STATES];
    gx_print_exprs(source->printer, states, cell_of(source)->state_count, values);
    for (size_t i = 0; i < cell_of(source)->state_count; i++)
        gx_print_line(source->printer, "state[%zu] = %s;", i, values[i]);
    gx_cuda_close_method(source);
}

static void add_weights(gx_cuda_source *source) {
    const gx_cell *cell = cell_of(source);
    size_t chunk = source->config->arithmetic == GX_CUDA_PLAIN_F32 ? 4 : 8;
    gx_vector_axis lanes = gx_vector_axis_split(source->algebra, cell->depth, chunk);
    gx_cuda_define(source, "RUN", (int64_t)lanes.count);
    gx_cuda_open_method(source, "void weights(index_t group, index_t unit, index_t run, "
                                "float (&to)[GATES][RUN])");
    gx_printer_bind_index(source->printer, cell->group.index, "group");
    gx_printer_bind_index(source->printer, cell->unit.index, "unit");
    gx_printer_bind_index(source->printer, lanes.group.index, "run");
    for (size_t gate = 0; gate < cell->gate_count; gate++) {
        const char *values[GX_MAX_LANES];
        gx_print_lanes(source->printer, &lanes, cell->weights[gate], values);
        for (size_t lane = 0; lane < lanes.count; lane++)
            gx_print_line(source->printer, "to[%zu][%zu] = %s;", gate, lane, values[lane]);
    }
    gx_cuda_close_method(source);
}

static bool note_input(void *context, const gx_expr *read) {
    input_list *list = context;
    bool is_input = read->type == GX_F32 &&
                    gx_expr_uses(list->source->algebra, read, cell_of(list->source)->turn.index);
    if (is_input)
        GX_PUSH(list->source->printer->arena, list->reads, read);
    return is_input;
}

/* What differs from turn to turn is read by a method of its own, so that it can be a turn ahead. */
static void add_turn(gx_cuda_source *source) {
    const gx_cell *cell = cell_of(source);
    gx_printer *printer = source->printer;
    input_list inputs = {source};
    open_cell_method(source, "read_inputs", "index_t turn, float (&inputs)[INPUTS]");
    gx_print_reads(printer, cell->next, cell->state_count, note_input, &inputs);
    for (size_t i = 0; i < inputs.reads.count; i++)
        gx_print_line(printer, "inputs[%zu] = %s;", i,
                      gx_print_expr(printer, inputs.reads.items[i]));
    gx_cuda_close_method(source);
    gx_cuda_define(source, "INPUTS", inputs.reads.count > 0 ? (int64_t)inputs.reads.count : 1);

    open_cell_method(source, "advance",
                     "index_t turn, const float (&inputs)[INPUTS], const float (&gates)[GATES], "
                     "float (&state)[STATES]");
    for (size_t i = 0; i < inputs.reads.count; i++)
        gx_printer_bind(printer, inputs.reads.items[i],
                        gx_arena_printf(printer->arena, "inputs[%zu]", i));
    bind_arguments(source, "state", 0, cell->state_count);
    bind_arguments(source, "gates", GX_MOST_STATES, cell->gate_count);
    close_with_states(source, cell->next);
}

static void add_store(gx_cuda_source *source) {
    const gx_cell *cell = cell_of(source);
    gx_store stores[GX_MOST_STATES];
    for (size_t i = 0; i < cell->state_count; i++)
        stores[i] = (gx_store){source->kernel->stores.items[0].slot, cell->offsets[i],
                               gx_expr_argument(source->algebra, GX_F32, i)};
    open_cell_method(source, "keep", "index_t step, const float (&state)[STATES]");
    bind_arguments(source, "state", 0, cell->state_count);
    gx_vector_axis one_lane = gx_vector_axis_split(source->algebra, cell->unit, 1);
    gx_print_stores(source->printer, &one_lane, (gx_stores){stores, cell->state_count});
    gx_cuda_close_method(source);
}

static void define_sizes(gx_cuda_source *source) {
    const gx_cell *cell = cell_of(source);
    const gx_cuda_rnn_config *team = &source->config->rnn;
    gx_cuda_define_macro(source, "OPERAND", source->config->arithmetic);
    gx_cuda_define_macro(source, "BLOCKS", team->blocks);
    gx_cuda_define_macro(source, "IS_IN_CLUSTER", team->cluster);
    gx_cuda_define(source, "GROUPS", cell->group.extent->constant);
    gx_cuda_define(source, "WIDTH", cell->unit.extent->constant);
    gx_cuda_define(source, "GATES", (int64_t)cell->gate_count);
    gx_cuda_define(source, "STATES", (int64_t)cell->state_count);
    gx_cuda_define(source, "SAMPLES", team->samples);
    gx_cuda_define(source, "UNITS", team->units);
    gx_cuda_define(source, "PARTS", team->parts);
    gx_cuda_define(source, "CHUNKS", team->chunks);
    gx_cuda_define(source, "HELD", team->held);
    gx_cuda_define(source, "LINE", team->line);
    gx_cuda_size_method(source, "batch", cell->sample.extent);
    gx_cuda_size_method(source, "turns", cell->turn.extent);
}

static void place_teams(gx_cuda_source *source) {
    gx_algebra *algebra = source->algebra;
    const gx_cell *cell = cell_of(source);
    const gx_cuda_rnn_config *team = &source->config->rnn;
    const gx_dim *teams = gx_dim_mul(algebra, cell->group.extent,
                                     gx_cuda_ceil_div(source, cell->sample.extent, team->samples));
    if (team->cluster) {
        source->cluster[0] = team->blocks;
    } else if (team->blocks > 1) {
        teams = gx_dim_min(algebra, teams, gx_dim_constant(algebra, team->teams));
        source->team_blocks = team->blocks;
        source->uses_scratch = true;
        gx_cuda_define(source, "SCRATCH_SLOT", (int64_t)source->kernel->slot_count);
        gx_cuda_define(source, "COUNTER_BYTES", gx_cuda_counter_bytes(source->gpu));
    }
    source->grid[0] = gx_dim_affine(algebra, teams, team->blocks, 0);
}

void gx_cuda_generate_persistent_rnn(gx_cuda_source *source) {
    define_sizes(source);
    add_weights(source);
    open_cell_method(source, "start", "float (&state)[STATES]");
    close_with_states(source, cell_of(source)->first);
    add_turn(source);
    add_store(source);
    place_teams(source);

    const char *const templates[] = {gx_source_tile_cuh, gx_source_mma_cuh,
                                     gx_source_rnn_exchange_cuh, gx_source_rnn_weights_cuh,
                                     gx_source_persistent_rnn_cu};
    gx_cuda_add_templates(source, templates, GX_COUNT(templates));
    source->wants_cache = true;
}
