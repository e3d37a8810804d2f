#include "cli/json.h"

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

/* The bytes in the well-formed UTF-8 character at `text`, or 0. */
static int character_length(const unsigned char *text) {
    static const uint32_t least_code[] = {0, 0, 0x80, 0x800, 0x10000};
    if (text[0] < 0x80)
        return 1;
    if (text[0] < 0xc0 || text[0] >= 0xf8)
        return 0;
    int length = 2 + (text[0] >= 0xe0) + (text[0] >= 0xf0);
    uint32_t code = text[0] & (0x7fU >> length);
    for (int index = 1; index < length; index++) {
        if ((text[index] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (text[index] & 0x3fU);
    }
    bool is_surrogate = code >= 0xd800 && code < 0xe000;
    return code >= least_code[length] && code <= 0x10ffff && !is_surrogate ? length : 0;
}

void cli_json_text(gx_text *json, const char *key, const char *text) {
    begin(json, key);
    if (!text) {
        gx_text_append(json, "null");
        return;
    }
    gx_text_append(json, "\"");
    for (const unsigned char *next = (const unsigned char *)text; *next;) {
        int length = character_length(next);
        if (length == 0)
            gx_text_append(json, "\\ufffd");
        else if (*next == '"' || *next == '\\')
            gx_text_printf(json, "\\%c", *next);
        else if (*next < ' ')
            gx_text_printf(json, "\\u%04x", *next);
        else
            gx_text_printf(json, "%.*s", length, (const char *)next);
        next += length > 0 ? length : 1;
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
