#include "cli/json.h"

#include "base/utf8.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static void begin(gx_text *json, const char *key) {
    if (json->size > 0 && !strchr("{[", json->bytes[json->size - 1]))
        gx_text_append(json, ", ");
    if (key)
        gx_text_printf(json, "\"%s\": ", key);
}

void cli_json_open(gx_text *json, const char *key, char bracket) {
    begin(json, key);
    gx_text_printf(json, "%c", bracket);
}

void cli_json_close(gx_text *json, char bracket) {
    gx_text_printf(json, "%c", bracket);
}

void cli_json_text(gx_text *json, const char *key, const char *text) {
    begin(json, key);
    if (!text) {
        gx_text_append(json, "null");
        return;
    }
    gx_text_append(json, "\"");
    for (gx_string rest = {text, strlen(text)}; rest.size > 0;) {
        const char *start = rest.bytes;
        int32_t code = gx_utf8_take(&rest);
        if (code >= GX_STRAY_BYTE)
            gx_text_append(json, "\\ufffd");
        else if (code == '"' || code == '\\')
            gx_text_printf(json, "\\%c", code);
        else if (code < ' ')
            gx_text_printf(json, "\\u%04x", (unsigned)code);
        else
            gx_text_printf(json, "%.*s", (int)(rest.bytes - start), start);
    }
    gx_text_append(json, "\"");
}

void cli_json_real(gx_text *json, const char *key, double value) {
    begin(json, key);
    if (isfinite(value))
        gx_text_printf(json, "%.17g", value);
    else
        gx_text_append(json, "null");
}

void cli_json_count(gx_text *json, const char *key, uint64_t value) {
    begin(json, key);
    gx_text_printf(json, "%" PRIu64, value);
}

void cli_json_bool(gx_text *json, const char *key, bool value) {
    begin(json, key);
    gx_text_append(json, value ? "true" : "false");
}
