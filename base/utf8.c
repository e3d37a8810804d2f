#include "base/utf8.h"

static bool is_surrogate(int32_t code) {
    return code >= 0xd800 && code < 0xe000;
}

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
    if (!is_valid || code < least[extra] || code >= GX_STRAY_BYTE || is_surrogate(code)) {
        code = GX_STRAY_BYTE + bytes[0];
        extra = 0;
    }
    text->bytes += extra + 1;
    text->size -= extra + 1;
    return code;
}

size_t gx_utf8_put(char *to, uint32_t code) {
    static const uint8_t leads[] = {0, 0xc0, 0xe0, 0xf0};
    size_t extra = (size_t)(code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    if (code >= GX_STRAY_BYTE)
        extra = 0;
    for (size_t index = extra; index > 0; index--, code >>= 6)
        to[index] = (char)(0x80 | (code & 0x3f));
    to[0] = (char)(leads[extra] | code);
    return extra + 1;
}
