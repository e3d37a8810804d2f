#include "core/decoder/json.h"

#include <stdlib.h>
#include <string.h>

static const char *skip_space(const char *text) {
    return text + strspn(text, " \t\r\n");
}

/* The text after a string, or NULL if it does not end. */
static const char *skip_string(const char *text) {
    for (text++; *text && *text != '"'; text++)
        text += *text == '\\' && text[1];
    return *text ? text + 1 : NULL;
}

/* The text after a value, or NULL if it does not end. */
static const char *skip_value(const char *text) {
    if (*text != '"' && *text != '{' && *text != '[')
        return *text ? text + strcspn(text, ",]}") : NULL;
    size_t depth = 0;
    do {
        depth += *text == '{' || *text == '[';
        depth -= *text == '}' || *text == ']';
        text = *text == '"' ? skip_string(text) : text + 1;
    } while (depth > 0 && text && *text);
    return depth == 0 ? text : NULL;
}

/* What follows the separator after a value; NULL if that is not there. */
static const char *after(const char *value, char separator) {
    const char *end = skip_value(value);
    end = end ? skip_space(end) : "";
    return *end == separator ? skip_space(end + 1) : NULL;
}

bool gx_json_is_whole(const char *text) {
    text = skip_space(text);
    return *text == '{' && skip_value(text);
}

static const char *find_member(const char *object, const char *key, size_t length) {
    object = skip_space(object);
    const char *name = *object == '{' ? skip_space(object + 1) : NULL;
    while (name && *name == '"') {
        const char *value = after(name, ':');
        if (!value || (strncmp(name + 1, key, length) == 0 && name[length + 1] == '"'))
            return value;
        name = after(value, ',');
    }
    return NULL;
}

const char *gx_json_find(const char *value, const char *path) {
    while (value && *path) {
        size_t length = strcspn(path, ".");
        value = find_member(value, path, length);
        path += length + (path[length] == '.');
    }
    return value;
}

int64_t gx_json_integer(const char *value, int64_t otherwise) {
    char *end = NULL;
    int64_t number = value ? strtoll(value, &end, 10) : 0;
    return value && end != value ? number : otherwise;
}

/* Names of files and ports need no escapes but those of a quote and the two slashes. */
const char *gx_json_text(gx_arena *arena, const char *value, const char *otherwise) {
    const char *end = value && *value == '"' ? skip_string(value) : NULL;
    if (!end)
        return otherwise;
    char *text = gx_arena_alloc(arena, (size_t)(end - value), 1);
    size_t size = 0;
    for (const char *next = value + 1; next < end - 1; next++) {
        next += *next == '\\';
        text[size++] = *next;
    }
    return text;
}

const char *gx_json_item(const char *value, size_t index) {
    if (!value || *value != '[')
        return index == 0 ? value : NULL;
    const char *item = skip_space(value + 1);
    for (; item && index > 0; index--)
        item = after(item, ',');
    return item && *item != ']' ? item : NULL;
}
