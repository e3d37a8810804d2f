#include "base/os/locale.h"

#include <locale.h>
#include <stdlib.h>
#include <wctype.h>

bool gx_parse_real(const char *text, double *out) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return false;
    char *end = NULL;
    *out = strtod_l(text, &end, plain);
    freelocale(plain);
    return end != text && *end == '\0';
}

static int ascii_lower(char letter) {
    return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
}

bool gx_equal_but_for_case(const char *left, const char *right) {
    while (*left && ascii_lower(*left) == ascii_lower(*right))
        left++, right++;
    return *left == *right;
}

gx_case_map *gx_case_map_open(void) {
    return (gx_case_map *)newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
}

void gx_case_map_close(gx_case_map *map) {
    freelocale((locale_t)map);
}

uint32_t gx_case_map_apply(gx_case_map *map, uint32_t code_point, bool to_upper) {
    return to_upper ? towupper_l(code_point, (locale_t)map) : towlower_l(code_point, (locale_t)map);
}
