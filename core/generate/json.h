/* Looking up values in JSON text, which ends in a zero byte. A value is a pointer to its start. */
#ifndef GX_CORE_GENERATE_JSON_H
#define GX_CORE_GENERATE_JSON_H

#include "base/memory.h"

/* Whether the text is an object whose brackets and quotes all close. */
bool gx_json_is_whole(const char *text);

/* `path` is keys joined by dots. NULL where one is absent, or `value` is NULL. */
const char *gx_json_find(const char *value, const char *path);

/* Both give `otherwise` for NULL or a value of another kind. */
int64_t gx_json_integer(const char *value, int64_t otherwise);
const char *gx_json_text(gx_arena *arena, const char *value, const char *otherwise);

/* The items of a list; after the last comes NULL or what is no value. Any other value is a list
 * of itself. */
const char *gx_json_first(const char *value);
const char *gx_json_next(const char *item);

#endif
