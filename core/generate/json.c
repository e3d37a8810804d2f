#include "core/generate/json.h"

#include "base/os/files.h"
#include "base/os/locale.h"

#include <math.h>
#include <string.h>

enum {
    LARGEST_FILE = 16 << 20,
    DEEPEST = 64
};

/* Even when strict, json-c takes the NaN and Infinity that Python writes. */
static gx_status parse(const char *text, size_t size, json_object **out, gx_error *error) {
    json_tokener *parser = json_tokener_new_ex(DEEPEST);
    if (!parser)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT);
    *out = json_tokener_parse_ex(parser, text, (int)size);
    enum json_tokener_error fault = json_tokener_get_error(parser);
    size_t end = json_tokener_get_parse_end(parser);
    json_tokener_free(parser);
    if (fault == json_tokener_success)
        return GX_OK;
    if (fault == json_tokener_continue)
        return gx_fail(error, GX_INVALID_MODEL, "it is truncated");
    size_t line = 1;
    for (size_t index = 0; index < end && index < size; index++)
        line += text[index] == '\n';
    return gx_fail(error, GX_INVALID_MODEL, "line %zu is not JSON in UTF-8: %s", line,
                   json_tokener_error_desc(fault));
}

static gx_status parse_object(gx_mapping text, json_object **out, gx_error *error) {
    if (text.size == 0 || text.size > LARGEST_FILE)
        return gx_fail(error, GX_INVALID_MODEL, "it is empty, or larger than %d MiB",
                       LARGEST_FILE >> 20);
    GX_TRY(parse((const char *)text.bytes, text.size, out, error));
    if (!json_object_is_type(*out, json_type_object))
        return gx_fail(error, GX_INVALID_MODEL, "it is not a JSON object");
    return GX_OK;
}

gx_status gx_json_read(const char *path, json_object **out, gx_error *error) {
    gx_mapping file;
    GX_TRY(gx_file_map(path, &file, error));
    gx_status status = parse_object(gx_skip_byte_order_mark(file), out, error);
    gx_file_unmap(&file);
    return status == GX_OK ? GX_OK : gx_error_prefix(error, status, "'%s'", path);
}

json_object *gx_json_find(json_object *value, const char *path) {
    while (value && *path) {
        size_t length = strcspn(path, ".");
        char key[64] = "";
        memcpy(key, path, length < sizeof key ? length : 0);
        value = json_object_object_get(value, key);
        path += length + (path[length] == '.');
    }
    return value;
}

static double unquoted_number(json_object *value) {
    json_type type = json_object_get_type(value);
    bool is_number = type == json_type_int || type == json_type_double || type == json_type_boolean;
    return is_number ? json_object_get_double(value) : NAN;
}

double gx_json_number(json_object *value) {
    if (!json_object_is_type(value, json_type_string))
        return unquoted_number(value);
    const char *text = json_object_get_string(value);
    if (gx_equal_but_for_case(text, "true") || gx_equal_but_for_case(text, "false"))
        return gx_equal_but_for_case(text, "true");
    json_object *inner = NULL;
    (void)parse(text, strlen(text) + 1, &inner, NULL); /* the zero byte ends a number */
    double number = unquoted_number(inner);
    json_object_put(inner);
    return number;
}

int64_t gx_json_count(json_object *value) {
    double number = gx_json_number(value);
    if (!(number >= 0) || number != floor(number))
        return -1;
    return json_object_is_type(value, json_type_int) ? json_object_get_int64(value)
                                                     : (int64_t)fmin(number, 0x1p62);
}

const char *gx_json_text(gx_arena *arena, json_object *value, const char *otherwise) {
    return json_object_is_type(value, json_type_string)
               ? gx_arena_printf(arena, "%s", json_object_get_string(value))
               : otherwise;
}

size_t gx_json_length(json_object *value) {
    return json_object_is_type(value, json_type_array) ? json_object_array_length(value)
                                                       : value != NULL;
}

json_object *gx_json_item(json_object *value, size_t index) {
    return json_object_is_type(value, json_type_array) ? json_object_array_get_idx(value, index)
                                                       : value;
}

bool gx_json_tokens(gx_arena *arena, json_object *value, gx_token_list *out) {
    bool are_ids = true;
    for (size_t index = 0; index < gx_json_length(value); index++) {
        int64_t id = gx_json_count(gx_json_item(value, index));
        if (id >= 0)
            GX_PUSH(arena, *out, id);
        are_ids &= id >= 0;
    }
    return are_ids;
}
