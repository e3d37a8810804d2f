/* Writing JSON. `key` is NULL inside a list and for the outermost object. */
#ifndef GX_CLI_JSON_H
#define GX_CLI_JSON_H

#include "base/text.h"

/* `bracket` is one of { [ and then its partner. */
void cli_json_open(gx_text *json, const char *key, char bracket);
void cli_json_close(gx_text *json, char bracket);

/* Bytes that are not UTF-8 become U+FFFD. NULL is null. */
void cli_json_text(gx_text *json, const char *key, const char *text);

/* NaN and the infinities, which JSON lacks, are null. */
void cli_json_real(gx_text *json, const char *key, double value);
void cli_json_count(gx_text *json, const char *key, uint64_t value);
void cli_json_bool(gx_text *json, const char *key, bool value);

#endif
