/* Reading a model's JSON files with json-c. */
#ifndef GX_CORE_GENERATE_JSON_H
#define GX_CORE_GENERATE_JSON_H

#include "base/memory.h"

#include <json-c/json.h>

/* Reads a file that holds an object, which the caller releases with json_object_put(). */
gx_status gx_json_read(const char *path, json_object **out, gx_error *error);

/* `path` is keys joined by dots. NULL where one is absent or null, or `value` is NULL. */
json_object *gx_json_find(json_object *value, const char *path);

/* A number, or true or false as 1 or 0, in quotes or not. NaN for anything else. */
double gx_json_number(json_object *value);

/* A whole number of at least 0, or -1. */
int64_t gx_json_count(json_object *value);

/* A copy of a string, or `otherwise`. */
const char *gx_json_text(gx_arena *arena, json_object *value, const char *otherwise);

/* Any other value than a list is a list of itself, and NULL is an empty one. */
size_t gx_json_length(json_object *value);
json_object *gx_json_item(json_object *value, size_t index);

typedef GX_ARRAY(int64_t) gx_token_list;

/* Adds a token id, or a list of them. False if it holds anything else. */
bool gx_json_tokens(gx_arena *arena, json_object *value, gx_token_list *out);

#endif
