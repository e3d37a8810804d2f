/* Text that reads the same whatever the application's locale. */
#ifndef GX_BASE_OS_LOCALE_H
#define GX_BASE_OS_LOCALE_H

#include <stdbool.h>
#include <stdint.h>

/* Reads a number as the C locale writes it; false if that is not all there is. */
bool gx_parse_real(const char *text, double *out);

/* Whether two names differ at most in the case of ASCII letters. */
bool gx_equal_but_for_case(const char *left, const char *right);

/* Unicode's simple case mappings. Opening gives NULL where the system lacks them. */
typedef struct gx_case_map gx_case_map;
gx_case_map *gx_case_map_open(void);
void gx_case_map_close(gx_case_map *map);
uint32_t gx_case_map_apply(gx_case_map *map, uint32_t code_point, bool to_upper);

#endif
