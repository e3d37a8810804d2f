/* gx plan --html: the files of cli/page/ and the plan as JSON, in one page. */
#include "cli/profile.h"

#include <string.h>

extern const char gx_source_page_html[];
extern const char gx_source_page_css[];
extern const char gx_source_layout_js[];
extern const char gx_source_page_js[];

static void add_steps(const cli_context *context, gx_text *json) {
    size_t count = 0;
    const gx_step *steps = gx_executor_steps(context->session.executor, &count);
    cli_json_open(json, "steps", '[');
    for (size_t index = 0; index < count; index++) {
        const gx_step *step = &steps[index];
        cli_json_open(json, NULL, '{');
        cli_json_count(json, "stage", step->stage);
        cli_json_text(json, "backend", step->backend);
        cli_json_text(json, "device",
                      gx_executor_device_name(context->session.executor, step->backend));
        cli_json_text(json, "kind", step->kind);
        cli_json_bool(json, "captured", step->is_captured);
        cli_json_count(json, "read_bytes", step->work.read_bytes);
        cli_json_count(json, "weight_bytes", step->work.weight_bytes);
        cli_json_count(json, "written_bytes", step->work.written_bytes);
        cli_json_work(context, json, step);
        cli_json_open(json, "nodes", '[');
        for (size_t member = 0; member < step->node_count; member++)
            cli_json_count(json, NULL, step->nodes[member]);
        cli_json_close(json, ']');
        cli_json_close(json, '}');
    }
    cli_json_close(json, ']');
}

static void add_flows(const cli_context *context, gx_text *json) {
    size_t count = 0;
    const gx_flow *flows = gx_executor_flows(context->session.executor, &count);
    cli_json_open(json, "flows", '[');
    for (size_t index = 0; index < count; index++) {
        const gx_flow *flow = &flows[index];
        cli_json_open(json, NULL, '{');
        if (flow->from != GX_PORT)
            cli_json_count(json, "from", flow->from);
        if (flow->to != GX_PORT)
            cli_json_count(json, "to", flow->to);
        cli_json_text(json, "name", flow->name);
        cli_json_count(json, "bytes", flow->bytes);
        cli_json_bool(json, "copy", flow->is_copy);
        cli_json_close(json, '}');
    }
    cli_json_close(json, ']');
}

static void add_inputs(const cli_session *session, gx_text *json) {
    cli_json_open(json, "inputs", '[');
    for (size_t index = 0; index < gx_model_input_count(session->model); index++) {
        const gx_tensor *input = session->inputs[index];
        if (!input)
            continue;
        cli_json_open(json, NULL, '{');
        cli_json_text(json, "name", gx_model_input(session->model, index)->name);
        cli_json_text(json, "type", gx_dtype_name(input->type));
        cli_json_text(json, "shape", gx_shape_format(input->rank, input->shape).text);
        cli_json_close(json, '}');
    }
    cli_json_close(json, ']');
}

static void add_nodes(const gx_plan *plan, gx_text *json) {
    cli_json_nodes(json, plan);
    cli_json_open(json, "fallbacks", '[');
    for (size_t index = 0; index < plan->node_count; index++)
        if (plan->nodes[index]->is_fallback)
            cli_json_count(json, NULL, index);
    cli_json_close(json, ']');
}

/* Only strings can hold a '<', and without one no text can end the element that it stands in. */
static void append_as_data(gx_text *page, char *json) {
    for (char *bracket = strchr(json, '<'); bracket; bracket = strchr(json, '<')) {
        *bracket = '\0';
        gx_text_append(page, json);
        gx_text_append(page, "\\u003c");
        json = bracket + 1;
    }
    gx_text_append(page, json);
}

gx_status cli_write_page(const cli_context *context, const gx_plan *plan, const char *untimed,
                         gx_error *error) {
    gx_text json = {context->arena};
    cli_json_open(&json, NULL, '{');
    cli_json_text(&json, "model", context->options.paths.items[0]);
    cli_json_text(&json, "untimed", untimed);
    cli_json_count(&json, "stages", plan->stages);
    cli_json_count(&json, "captured_stages", plan->captured_stages);
    cli_json_count(&json, "weight_bytes", plan->weight_bytes);
    cli_json_count(&json, "working_bytes", plan->working_bytes);
    add_inputs(&context->session, &json);
    add_nodes(plan, &json);
    add_steps(context, &json);
    add_flows(context, &json);
    cli_json_close(&json, '}');

    gx_text page = {context->arena};
    gx_text_printf(&page, "%s<style>\n%s</style>\n<script id=\"plan\" type=\"application/json\">",
                   gx_source_page_html, gx_source_page_css);
    append_as_data(&page, json.bytes);
    gx_text_printf(&page, "</script>\n<script>\n%s\n%s</script>\n", gx_source_layout_js,
                   gx_source_page_js);
    return cli_write_text(context->options.page_file, &page, error);
}
