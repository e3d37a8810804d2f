/* gx devices */
#include "cli/commands.h"

#include <stdio.h>

gx_status cli_devices(cli_context *context, gx_error *error) {
    (void)error;
    gx_text *json = &context->json;
    gx_backend_report report;
    cli_json_open(json, "backends", '[');
    for (size_t index = 0; gx_backend_probe(index, &report); index++) {
        cli_json_open(json, NULL, '{');
        cli_json_text(json, "name", report.name);
        cli_json_bool(json, "available", report.is_available);
        cli_json_bool(json, "default", report.is_default);
        cli_json_text(json, "detail", report.detail);
        cli_json_close(json, '}');
        if (!context->options.is_json)
            printf("%-8s %-10s %s%s\n", report.name, report.is_available ? "available" : "missing",
                   report.detail,
                   report.is_available && !report.is_default ? " (used only if -b names it)" : "");
    }
    cli_json_close(json, ']');
    return GX_OK;
}
