#include "cli/npy.h"

#include "base/checked.h"
#include "base/text.h"
#include "base/utf8.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const char magic[] = "\x93NUMPY";
enum {
    MAGIC_SIZE = sizeof magic - 1,
    HEADER_ALIGNMENT = 64,
    CODE_POINT_SIZE = 4
};

static const char *const type_codes[] = {
    [GX_BOOL] = "b1", [GX_I8] = "i1",  [GX_I16] = "i2",       [GX_I32] = "i4",
    [GX_I64] = "i8",  [GX_U8] = "u1",  [GX_U16] = "u2",       [GX_U32] = "u4",
    [GX_U64] = "u8",  [GX_F16] = "f2", [GX_COMPLEX64] = "c8", [GX_COMPLEX128] = "c16",
    [GX_F32] = "f4",  [GX_F64] = "f8",
};

typedef struct layout {
    gx_dtype type;
    size_t item_size;
    size_t word_size; /* the unit that byte order applies to */
    bool is_big_endian;
    bool is_fortran;
    size_t rank;
    int64_t shape[GX_MAX_RANK];
} layout;

bool cli_npy_is_file(gx_mapping file) {
    return file.size >= MAGIC_SIZE && memcmp(file.bytes, magic, MAGIC_SIZE) == 0;
}

bool cli_npy_can_write(gx_dtype type) {
    return (size_t)type < GX_COUNT(type_codes) && type_codes[type];
}

/* The text after a key of the header's dictionary; "" where the key is absent. */
static const char *find_value(const char *header, const char *key) {
    const char *found = strstr(header, key);
    if (!found)
        return "";
    found += strlen(key);
    found += strspn(found, "'\"");
    return found + strspn(found, ": ");
}

static gx_status parse_type(gx_arena *arena, const char *text, layout *out, gx_error *error) {
    if (*text != '\'' && *text != '"')
        return gx_fail(error, GX_INVALID_INPUT, "its array has no plain element type");
    const char *code = gx_arena_printf(arena, "%.*s", (int)strcspn(text + 1, "'\""), text + 1);
    out->is_big_endian = *code == '>';
    code += strspn(code, "<>|=");
    size_t width = *code ? strtoul(code + 1, NULL, 10) : 0;
    if ((*code == 'U' || *code == 'S') && width > 0 && width < INT32_MAX) {
        out->type = GX_STRING;
        out->word_size = *code == 'U' ? CODE_POINT_SIZE : 1;
        out->item_size = width * out->word_size;
        return GX_OK;
    }
    for (size_t type = 0; type < GX_COUNT(type_codes); type++) {
        if (type_codes[type] && strcmp(type_codes[type], code) == 0) {
            out->type = (gx_dtype)type;
            out->item_size = width;
            out->word_size = *code == 'c' ? width / 2 : width;
            return GX_OK;
        }
    }
    return gx_fail(error, GX_INVALID_INPUT, "ONNX has no type like NumPy's '%.40s'", code);
}

static bool parse_shape(const char *text, layout *out) {
    if (*text != '(')
        return false;
    for (text++;;) {
        text += strspn(text, ", L");
        if (!isdigit((unsigned char)*text) || out->rank == GX_MAX_RANK)
            return *text == ')';
        char *end = NULL;
        out->shape[out->rank++] = strtoll(text, &end, 10);
        text = end;
    }
}

/* Leaves in `file` the bytes after the header. */
static gx_status parse_header(gx_arena *arena, gx_mapping *file, layout *out, gx_error *error) {
    enum {
        LENGTH_AT = MAGIC_SIZE + 2
    };
    if (file->size < LENGTH_AT + 4)
        return gx_fail(error, GX_INVALID_INPUT, "it is truncated");
    int format = file->bytes[MAGIC_SIZE];
    if (format < 1 || format > 3)
        return gx_fail(error, GX_INVALID_INPUT, ".npy format %d is unknown", format);
    size_t length = 0;
    size_t start = LENGTH_AT + (format == 1 ? 2 : 4);
    memcpy(&length, file->bytes + LENGTH_AT, start - LENGTH_AT);
    if (length > file->size - start)
        return gx_fail(error, GX_INVALID_INPUT, "it is truncated");
    char *header = memcpy(gx_arena_alloc(arena, length + 1, 1), file->bytes + start, length);
    *file = (gx_mapping){file->bytes + start + length, file->size - start - length};
    GX_TRY(parse_type(arena, find_value(header, "descr"), out, error));
    out->is_fortran = *find_value(header, "fortran_order") == 'T';
    if (!parse_shape(find_value(header, "shape"), out))
        return gx_fail(error, GX_INVALID_INPUT, "its header has no shape of at most %d axes",
                       GX_MAX_RANK);
    return GX_OK;
}

static size_t fortran_position(const layout *form, int64_t index) {
    int64_t position = 0;
    for (size_t axis = form->rank; axis-- > 0;) {
        position = position * form->shape[axis] + index % form->shape[axis];
        index /= form->shape[axis];
    }
    return (size_t)position;
}

/* A copy of the items in row-major order and the host's byte order. */
static uint8_t *arrange(gx_arena *arena, const layout *form, const uint8_t *stored, size_t count) {
    size_t size = form->item_size;
    uint8_t *items = gx_arena_copy(arena, stored, count, size);
    for (size_t index = 0; form->is_fortran && index < count; index++)
        memcpy(items + index * size, stored + fortran_position(form, (int64_t)index) * size, size);
    for (size_t word = 0; form->is_big_endian && word < count * size; word += form->word_size) {
        for (size_t low = word, high = word + form->word_size - 1; low < high; low++, high--) {
            uint8_t byte = items[low];
            items[low] = items[high];
            items[high] = byte;
        }
    }
    for (size_t index = 0; form->type == GX_BOOL && index < count; index++)
        items[index] = items[index] != 0;
    return items;
}

/* NumPy pads each text with zeros to one width. */
static gx_string decode_text(gx_arena *arena, const layout *form, const uint8_t *item) {
    char *bytes = gx_arena_alloc(arena, form->item_size + 1, 1);
    size_t size = 0;
    for (size_t offset = 0; offset < form->item_size; offset += form->word_size) {
        uint32_t code = 0;
        memcpy(&code, item + offset, form->word_size);
        if (form->word_size == 1)
            bytes[size++] = (char)code;
        else
            size += gx_utf8_put(bytes + size, code);
    }
    while (size > 0 && bytes[size - 1] == '\0')
        size--;
    return (gx_string){bytes, size};
}

gx_status cli_npy_read(gx_arena *arena, gx_mapping file, gx_tensor *out, gx_error *error) {
    layout form = {0};
    size_t size = 0;
    GX_TRY(parse_header(arena, &file, &form, error));
    if (gx_tensor_measure(form.type, form.rank, form.shape, &size, error) != GX_OK)
        return gx_error_prefix(error, GX_INVALID_INPUT, "its header");
    *out = (gx_tensor){.type = form.type, .rank = form.rank};
    out->shape = gx_arena_copy(arena, form.shape, form.rank, sizeof *form.shape);
    size_t count = (size_t)gx_tensor_count(out);
    if (!gx_checked_size_mul(count, form.item_size, &size) || size > file.size)
        return gx_fail(error, GX_INVALID_INPUT, "it is truncated: %zu bytes do not fill %s %s",
                       file.size, gx_dtype_name(form.type),
                       gx_shape_format(form.rank, form.shape).text);
    uint8_t *items = arrange(arena, &form, file.bytes, count);
    out->data = items;
    if (form.type == GX_STRING) {
        gx_string *strings = GX_NEW_ARRAY(arena, gx_string, count);
        for (size_t index = 0; index < count; index++)
            strings[index] = decode_text(arena, &form, items + index * form.item_size);
        out->data = strings;
    }
    return GX_OK;
}

gx_status cli_npy_write(gx_arena *arena, const char *path, const gx_tensor *tensor,
                        gx_error *error) {
    uint8_t start[MAGIC_SIZE + 4] = {[MAGIC_SIZE] = 1};
    gx_text header = {.arena = arena};
    gx_text_printf(&header, "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
                   gx_dtype_bits(tensor->type) == 8 ? '|' : '<', type_codes[tensor->type]);
    for (size_t axis = 0; axis < tensor->rank; axis++)
        gx_text_printf(&header, "%" PRId64 ",", tensor->shape[axis]);
    gx_text_append(&header, ")}");
    int padding = HEADER_ALIGNMENT - (int)((sizeof start + header.size) % HEADER_ALIGNMENT);
    gx_text_printf(&header, "%*s", padding, "\n");
    memcpy(start, magic, MAGIC_SIZE);
    memcpy(start + MAGIC_SIZE + 2, &(uint16_t){(uint16_t)header.size}, sizeof(uint16_t));
    gx_mapping pieces[] = {{start, sizeof start},
                           {(const uint8_t *)header.bytes, header.size},
                           {tensor->data, gx_tensor_bytes(tensor)}};
    return gx_file_write(path, pieces, GX_COUNT(pieces), error);
}
