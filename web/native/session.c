/* The calls of a session that take or give structs. The page makes the others itself. */
#include "core/tools.h"
#include "ir/graph.h"
#include "web/native/exchange.h"

#include <string.h>

#ifdef __wasm32__
_Static_assert(sizeof(gx_tensor) == 20 && sizeof(gx_string) == 8, "as web/src/values.mjs has them");
#endif

/* Lets the page run now and then, and says whether it has cancelled the call. */
GX_FROM_PAGE(calls, pause) int32_t page_pause(void *lane);

static bool should_stop(void *lane) {
    return gx_page_await(page_pause(lane));
}

gx_options web_run_options(void) {
    return (gx_options){.size = sizeof(gx_options),
                        .backends = web_address("backends"),
                        .no_fallback = web_integer("noFallback"),
                        .webgpu_device = web_address("device"),
                        .webgpu_adapter = web_address("device"),
                        .should_stop = should_stop,
                        .stop_context = web_address("lane")};
}

GX_FOR_PAGE(openExecutor)
gx_status web_open_executor(const gx_model *model, gx_executor **out, gx_error *error) {
    gx_options options = web_run_options();
    return gx_executor_open(model, &options, out, error);
}

GX_FOR_PAGE(checkModel)
gx_status web_check_model(const gx_model *model, const gx_tensor *const *inputs, gx_check **out,
                          gx_error *error) {
    gx_options options = web_run_options();
    GX_TRY(gx_external_fetch_all(&model->external, error));
    return gx_model_check(model, &options, inputs, NULL, out, error);
}

static void describe_port(const gx_port *port) {
    web_open(NULL, false);
    web_put_text("name", port->name);
    web_put_number("type", port->type);
    web_put_flag("hasDefault", !port->is_required && strncmp(port->type_text, "optional", 8) != 0);
    web_open("shape", true);
    for (size_t axis = 0; port->has_shape && axis < port->rank; axis++) {
        if (port->shape[axis] < 0)
            web_put_text(NULL, port->dim_names[axis]);
        else
            web_put_number(NULL, (double)port->shape[axis]);
    }
    web_close();
    web_close();
}

GX_FOR_PAGE(describeModel) void web_describe_model(const gx_model *model) {
    web_open(NULL, false);
    web_open("inputs", true);
    for (size_t index = 0; index < gx_model_input_count(model); index++)
        describe_port(gx_model_input(model, index));
    web_close();
    web_open("outputs", true);
    for (size_t index = 0; index < gx_model_output_count(model); index++)
        describe_port(gx_model_output(model, index));
    web_close();
    web_close();
}

GX_FOR_PAGE(describeBackends) void web_describe_backends(const gx_executor *executor) {
    web_open(NULL, true);
    for (size_t index = 0; gx_executor_backend(executor, index); index++)
        web_put_text(NULL, gx_executor_backend(executor, index));
    web_close();
}

static void describe_placement(const gx_placement *node) {
    web_open(NULL, false);
    web_put_text("name", node->name);
    web_put_text("op", node->op);
    web_put_text("backend", node->backend);
    web_put_flag("isFallback", node->is_fallback);
    web_open("declines", true);
    for (size_t index = 0; index < node->decline_count; index++) {
        web_open(NULL, false);
        web_put_text("backend", node->declines[index].backend);
        web_put_text("reason", node->declines[index].reason);
        web_close();
    }
    web_close();
    web_close();
}

GX_FOR_PAGE(describePlan) void web_describe_plan(const gx_plan *plan) {
    web_open(NULL, false);
    web_open("nodes", true);
    for (size_t index = 0; index < plan->node_count; index++)
        describe_placement(plan->nodes[index]);
    web_close();
    web_put_number("launches", (double)plan->launches);
    web_put_number("stages", (double)plan->stages);
    web_put_number("fallbackCount", (double)plan->fallback_count);
    web_put_number("weightBytes", (double)plan->weight_bytes);
    web_put_number("workingBytes", (double)plan->working_bytes);
    web_close();
}

static void describe_finding(const char *name, const gx_finding *finding) {
    if (!finding) {
        web_put_text(name, NULL);
        return;
    }
    web_open(name, false);
    web_put_text("name", finding->name);
    web_put_text("op", finding->op);
    web_put_text("backend", finding->backend);
    web_put_text("reason", finding->reason);
    web_put_number("error", finding->error);
    web_open("fused", true);
    for (size_t index = 0; index < finding->fused_count; index++)
        web_put_text(NULL, finding->fused[index]);
    web_close();
    web_close();
}

GX_FOR_PAGE(describeCheck) void web_describe_check(const gx_check *check) {
    web_open(NULL, false);
    describe_finding("firstDivergence", check->first_divergence);
    describe_finding("firstNonFinite", check->first_non_finite);
    web_put_number("valuesCompared", (double)check->values_compared);
    web_put_number("valuesRandom", (double)check->values_random);
    web_put_number("worstError", check->worst_error);
    web_put_number("outputError", check->output_error);
    web_close();
}
