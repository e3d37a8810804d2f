#include "backends/cpu_ref/unicode.h"

#include "base/os/locale.h"

static size_t put_recased(char *to, gx_string text, bool to_upper, bool is_ascii,
                          gx_case_map *unicode) {
    size_t size = 0;
    while (text.size > 0) {
        uint32_t code = gx_utf8_take(&text);
        if (code < (is_ascii ? 0x80 : GX_STRAY_BYTE))
            code = gx_case_map_apply(unicode, code, to_upper);
        size += gx_utf8_put(to + size, code);
    }
    return size;
}

gx_status gx_utf8_change_case(gx_arena *arena, const gx_string *strings, int64_t count,
                              bool to_upper, bool is_ascii, const gx_string **out,
                              gx_error *error) {
    size_t total = 1;
    for (int64_t i = 0; i < count; i++)
        total += strings[i].size;
    gx_string *changed = GX_NEW_ARRAY(arena, gx_string, (size_t)count + 1);
    char *next = gx_arena_alloc(arena, total, 4); /* no character takes more bytes than that */
    *out = changed;

    gx_case_map *unicode = gx_case_map_open();
    if (!unicode)
        return gx_fail(error, GX_UNAVAILABLE, "changing case needs the locale C.UTF-8");
    for (int64_t i = 0; i < count; i++) {
        changed[i] = (gx_string){next, put_recased(next, strings[i], to_upper, is_ascii, unicode)};
        next += changed[i].size;
    }
    gx_case_map_close(unicode);
    return GX_OK;
}
