#include "backends/cpu_ref/unicode.h"

#include <locale.h>
#include <wctype.h>

int32_t gx_utf8_take(gx_string *text) {
    static const int32_t least[] = {0, 0x80, 0x800, 0x10000};
    const uint8_t *bytes = (const uint8_t *)text->bytes;
    size_t extra = (size_t)(bytes[0] >= 0xc0) + (bytes[0] >= 0xe0) + (bytes[0] >= 0xf0);
    bool is_valid = extra < text->size && bytes[0] < 0xf8 && (bytes[0] < 0x80 || extra > 0);
    int32_t code = extra ? bytes[0] & (0x3f >> extra) : bytes[0];
    for (size_t i = 1; is_valid && i <= extra; i++) {
        is_valid = (bytes[i] & 0xc0) == 0x80;
        code = code << 6 | (bytes[i] & 0x3f);
    }
    if (!is_valid || code < least[extra] || code >= GX_STRAY_BYTE) {
        code = GX_STRAY_BYTE + bytes[0];
        extra = 0;
    }
    text->bytes += extra + 1;
    text->size -= extra + 1;
    return code;
}

static size_t put_character(uint8_t *to, int32_t code) {
    if (code < 0x80 || code >= GX_STRAY_BYTE) {
        to[0] = (uint8_t)code;
        return 1;
    }
    size_t extra = (size_t)1 + (code >= 0x800) + (code >= 0x10000);
    to[0] = (uint8_t)((0xff80U >> extra) | ((uint32_t)code >> (6 * extra)));
    for (size_t i = 1; i <= extra; i++)
        to[i] = (uint8_t)(0x80 | ((code >> (6 * (extra - i))) & 0x3f));
    return extra + 1;
}

static size_t put_recased(uint8_t *to, gx_string text, bool to_upper, locale_t unicode) {
    size_t size = 0;
    while (text.size > 0) {
        wint_t code = (wint_t)gx_utf8_take(&text);
        if (code < GX_STRAY_BYTE)
            code = to_upper ? towupper_l(code, unicode) : towlower_l(code, unicode);
        size += put_character(to + size, (int32_t)code);
    }
    return size;
}

gx_status gx_utf8_change_case(gx_arena *arena, const gx_string *strings, int64_t count,
                              bool to_upper, const gx_string **out, gx_error *error) {
    size_t total = 1;
    for (int64_t i = 0; i < count; i++)
        total += strings[i].size;
    gx_string *changed = GX_NEW_ARRAY(arena, gx_string, (size_t)count + 1);
    uint8_t *next = gx_arena_alloc(arena, total, 4); /* no character takes more bytes than that */
    *out = changed;

    locale_t unicode = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    if (!unicode)
        return gx_fail(error, GX_UNAVAILABLE, "changing case needs the locale C.UTF-8");
    for (int64_t i = 0; i < count; i++) {
        changed[i] =
            (gx_string){(const char *)next, put_recased(next, strings[i], to_upper, unicode)};
        next += changed[i].size;
    }
    freelocale(unicode);
    return GX_OK;
}
