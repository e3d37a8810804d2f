/* A model: it is loaded, run on cpu_ref and cpu, and planned for a GPU. Its `model_version` chooses
 * the GPU, the precision and the open sizes. An input with a default is bound to that.
 * A model that takes tokens is also opened as a decoder. */
#include "core/tools.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/sources.h"

#include <string.h>

enum {
    MEMORY_LIMIT = 8 << 20,
    TIME_LIMIT_MS = 100,
    MOST_INPUT_BYTES = 256 << 10,
    EXTERNAL_BYTES = 256 << 10
};

typedef struct trial {
    const gx_model *model;
    uint64_t variant;
    gx_arena arena;
    bool has_open_size;
    size_t turn;
    const gx_tensor **inputs[2]; /* for each turn; NULL for one that stays unbound */
} trial;

/* ---- Inputs ---- */

static void fill(gx_tensor *tensor) {
    static const char words[] = "a b, c";
    int64_t count = gx_tensor_count(tensor);
    for (int64_t index = 0; index < count; index++) {
        if (tensor->type == GX_STRING)
            ((gx_string *)tensor->data)[index] = (gx_string){words, (size_t)index % sizeof words};
        else if (gx_dtype_is_float(tensor->type))
            gx_element_set_real(tensor->type, tensor->data, index, (double)(index % 7 - 2) / 4);
        else if (gx_dtype_is_numeric(tensor->type))
            gx_element_set_integer(tensor->type, tensor->data, index, index % 3 != 1);
    }
}

static gx_status make_tensor(trial *run, gx_dtype type, size_t rank, const int64_t *shape,
                             gx_tensor *out, gx_error *error) {
    size_t bytes = 0;
    GX_TRY(gx_tensor_measure(type, rank, shape, &bytes, error));
    if (bytes > MOST_INPUT_BYTES)
        return gx_fail(error, GX_NO_MEMORY, "an input is too large");
    GX_TRY(gx_tensor_make(&run->arena, type, rank, shape, out, error));
    fill(out);
    return GX_OK;
}

/* Two tensors: a sequence, or a map's keys and values. */
static gx_status make_container(trial *run, const gx_port *port, gx_tensor *out, gx_error *error) {
    static const int64_t shape[] = {2, 3};
    GX_TRY(gx_tensor_make(&run->arena, port->type, 1, shape, out, error));
    gx_tensor *members = out->data;
    bool is_map = port->type == GX_MAP;
    gx_dtype keys = strstr(port->type_text, "(string") ? GX_STRING : GX_I64;
    GX_TRY(make_tensor(run, is_map ? keys : GX_F32, is_map ? 1 : 2, shape, &members[0], error));
    return make_tensor(run, GX_F32, 1, shape, &members[1], error);
}

static gx_status make_input(trial *run, size_t index, gx_tensor *out, gx_error *error) {
    static const int64_t open_sizes[] = {2, 3, 1, 4, 0, 2, 9, 16};
    const gx_port *port = gx_model_input(run->model, index);
    if (port->type == GX_SEQUENCE || port->type == GX_MAP)
        return make_container(run, port, out, error);
    int64_t open_size = open_sizes[(run->variant / 16 + run->turn) % GX_COUNT(open_sizes)];
    size_t rank = port->has_shape ? port->rank : 2;
    int64_t shape[GX_MAX_RANK];
    for (size_t axis = 0; axis < rank && axis < GX_MAX_RANK; axis++) {
        bool is_open = !port->has_shape || port->shape[axis] < 0;
        shape[axis] = is_open ? open_size : port->shape[axis];
        run->has_open_size |= is_open;
    }
    return make_tensor(run, port->type ? port->type : GX_F32, rank, shape, out, error);
}

static gx_status make_inputs(void *context, gx_error *error) {
    trial *run = context;
    const gx_graph *graph = run->model->graph;
    const gx_tensor **inputs = GX_NEW_ARRAY(&run->arena, const gx_tensor *, graph->input_count);
    run->inputs[run->turn] = inputs;
    for (size_t index = 0; index < graph->input_count; index++) {
        gx_tensor *input = GX_NEW(&run->arena, gx_tensor);
        const gx_tensor *given = graph->inputs[index]->constant;
        if (given)
            *input = gx_tensor_clone(&run->arena, given);
        else
            GX_TRY(make_input(run, index, input, error));
        if (graph->input_ports[index].is_required || run->variant % 7 != 0)
            inputs[index] = input;
    }
    return GX_OK;
}

/* ---- Running ---- */

static gx_options options_for(const trial *run, const char *backends) {
    return (gx_options){.size = sizeof(gx_options),
                        .backends = backends,
                        .precision = (gx_precision)(run->variant / 4 % 4),
                        .threads = 1,
                        .memory_limit = MEMORY_LIMIT,
                        .time_limit_ms = TIME_LIMIT_MS};
}

static gx_tool_options tools_for_gpu(const trial *run) {
    return (gx_tool_options){.target = fuzz_source_target(run->variant),
                             .backend = &fuzz_source_backend,
                             .counts_work = true};
}

static gx_status run_once(const trial *run, gx_executor *executor, size_t turn, bool only_plans,
                          gx_error *error) {
    for (size_t index = 0; index < gx_model_input_count(run->model); index++)
        GX_TRY(gx_executor_set_input(executor, gx_model_input(run->model, index)->name,
                                     run->inputs[turn][index], error));
    const gx_plan *plan = NULL;
    if (only_plans)
        return gx_executor_plan(executor, &plan, error);
    GX_TRY(gx_executor_run(executor, error));
    for (size_t index = 0; index < gx_model_output_count(run->model); index++) {
        gx_tensor output;
        GX_TRY(gx_executor_output(executor, index, GX_MEMORY_HOST, &output, error));
        fuzz_read_tensor(&output);
    }
    return GX_OK;
}

/* Gives the status of the first turn. The second has other sizes, and follows a failure too. */
static gx_status run_on(const trial *run, const char *backends, const gx_tool_options *tools) {
    const gx_options options = options_for(run, backends);
    gx_executor *executor = NULL;
    gx_error error = {0};
    gx_status status = gx_executor_open_for_tools(run->model, &options, tools, &executor, &error);
    if (!fuzz_succeeded(status, &error))
        return status;
    status = run_once(run, executor, 0, tools->target != NULL, &error);
    (void)fuzz_succeeded(status, &error);
    if (status != GX_CANCELLED && run->has_open_size)
        (void)fuzz_succeeded(run_once(run, executor, 1, tools->target != NULL, &error), &error);
    gx_executor_close(executor);
    return status;
}

static void run_everywhere(const trial *run) {
    gx_status status = run_on(run, "cpu_ref", &(gx_tool_options){0});

    /* These come from code that all backends share. */
    if (status == GX_INVALID_MODEL || status == GX_INVALID_INPUT)
        return;
    (void)run_on(run, "cpu", &(gx_tool_options){0});
    gx_tool_options tools = tools_for_gpu(run);
    (void)run_on(run, "cuda", &tools);
}

/* ---- As a language model ---- */

static gx_status generate(gx_decoder *decoder, bool only_plans, gx_error *error) {
    static const int64_t prompt[] = {1, 5, 3, 0, 7, 2};
    const gx_generation generation = {
        .size = sizeof generation, .max_tokens = 3, .ignores_end = true};
    GX_TRY(gx_decoder_append(decoder, 0, prompt, GX_COUNT(prompt), error));
    const gx_plan *plan = NULL;
    if (only_plans)
        return gx_decoder_plan_afresh(decoder, &generation, false, false, &plan, error);
    return gx_decoder_generate(decoder, &generation, error);
}

static void decode_on(const trial *run, const char *backends, const gx_tool_options *tools) {
    static const char *const caches[] = {"contiguous",  "paged",       "tiered",
                                         "tiered-int8", "tiered-int4", "basis"};
    const gx_load_options load = {.size = sizeof load, .memory_limit = MEMORY_LIMIT};
    const gx_options running = options_for(run, backends);
    const gx_decoder_options options = {.size = sizeof options,
                                        .load = &load,
                                        .run = &running,
                                        .context = 16,
                                        .kv_cache = caches[run->variant % GX_COUNT(caches)],
                                        .kv_page = 4,
                                        .kv_hot = 4};
    gx_decoder *decoder = NULL;
    gx_error error = {0};
    gx_status status = gx_decoder_open_for_tools(fuzz_folder(), &options, tools, &decoder, &error);
    if (fuzz_succeeded(status, &error))
        (void)fuzz_succeeded(generate(decoder, tools->target != NULL, &error), &error);
    gx_decoder_close(decoder);
}

static bool takes_tokens(const gx_model *model) {
    for (size_t index = 0; index < gx_model_input_count(model); index++)
        if (strcmp(gx_model_input(model, index)->name, "input_ids") == 0)
            return true;
    return false;
}

static void decode_everywhere(const trial *run, const uint8_t *bytes, size_t size) {
    static const char config[] = "{\"head_dim\": 16}";
    fuzz_write_file("model.onnx", bytes, size);
    fuzz_write_file("config.json", config, strlen(config));
    decode_on(run, run->variant / 8 % 2 ? "cpu_ref" : "cpu", &(gx_tool_options){0});
    gx_tool_options tools = tools_for_gpu(run);
    decode_on(run, "cuda", &tools);
}

/* ---- The target ---- */

/* Small numbers, as floats of any width. */
static void write_external_data(void) {
    static uint8_t bytes[EXTERNAL_BYTES];
    if (bytes[0] != 0)
        return;
    for (size_t index = 0; index < sizeof bytes; index++)
        bytes[index] = (uint8_t)(0x38 + index % 7 + (index % 5 == 0 ? 0x80 : 0));
    fuzz_write_file("data", bytes, sizeof bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    write_external_data();
    const gx_load_options options = {
        .size = sizeof options, .data_folder = fuzz_folder(), .memory_limit = MEMORY_LIMIT};
    gx_model *model = NULL;
    gx_error error = {0};
    if (!fuzz_succeeded(gx_model_load_memory(bytes, size, &options, &model, &error), &error))
        return 0;
    trial run = {.model = model, .variant = (uint64_t)gx_model_metadata(model)->version};
    gx_meter meter = {0};
    gx_arena_init(&run.arena, gx_meter_init(&meter, gx_allocator_default(), MEMORY_LIMIT));
    gx_status status = gx_arena_guard(&run.arena, make_inputs, &run, NULL);
    run.turn = 1;
    if (run.has_open_size && gx_arena_guard(&run.arena, make_inputs, &run, NULL) != GX_OK)
        run.has_open_size = false;
    if (status == GX_OK)
        run_everywhere(&run);
    if (takes_tokens(model))
        decode_everywhere(&run, bytes, size);
    gx_arena_free(&run.arena);
    gx_model_free(model);
    return 0;
}
