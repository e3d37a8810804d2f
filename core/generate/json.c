#include "core/generate/json.h"

#include "base/utf8.h"

#include <stdlib.h>
#include <string.h>

enum {
    UNIT_LENGTH = 6
};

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

/* Reads an escape of four hexadecimal digits, if `text` starts with one. */
static bool read_unit(const char *text, uint32_t *out) {
    if (strncmp(text, "\\u", 2) != 0 || strspn(text + 2, "0123456789abcdefABCDEF") < 4)
        return false;
    char digits[] = {text[2], text[3], text[4], text[5], '\0'};
    *out = (uint32_t)strtoul(digits, NULL, 16);
    return true;
}

/* Takes one escape off the text, or the two that UTF-16 needs for a large character. */
static uint32_t take_escape(const char **text) {
    static const char letters[] = "bfnrt";
    uint32_t code = 0;
    uint32_t low = 0;
    if (!read_unit(*text, &code)) {
        code = (uint8_t)(*text)[1];
        const char *letter = strchr(letters, (int)code);
        *text += 2;
        return letter ? (uint8_t) "\b\f\n\r\t"[letter - letters] : code;
    }
    *text += UNIT_LENGTH;
    if ((code & 0xfc00) != 0xd800 || !read_unit(*text, &low))
        return code;
    *text += UNIT_LENGTH;
    return 0x10000 + ((code & 0x3ff) << 10) + (low & 0x3ff);
}

/* No escape is shorter than what it stands for. */
const char *gx_json_text(gx_arena *arena, const char *value, const char *otherwise) {
    const char *end = value && *value == '"' ? skip_string(value) : NULL;
    if (!end)
        return otherwise;
    char *text = gx_arena_alloc(arena, (size_t)(end - value), 1);
    size_t size = 0;
    for (const char *next = value + 1; next < end - 1;) {
        if (*next == '\\')
            size += gx_utf8_put(text + size, take_escape(&next));
        else
            text[size++] = *next++;
    }
    return text;
}

const char *gx_json_first(const char *value) {
    return value && *value == '[' ? skip_space(value + 1) : value;
}

const char *gx_json_next(const char *item) {
    return after(item, ',');
}
