#include "base/q4_k.h"

#include "base/dtype.h"

#include <string.h>

/* The last four parts take their top two bits from the bytes of the first four. */
static unsigned factor_of(const uint8_t *block, int part, int which) {
    const uint8_t *bytes = block + GX_Q4_K_FACTORS_AT + part % 4;
    unsigned early = bytes[which ? 4 : 0];
    return part < 4 ? early & 63 : (bytes[8] >> 4 * which & 15U) | early >> 6 << 4;
}

void gx_q4_k_decode(const uint8_t block[GX_Q4_K_BYTES], float values[GX_Q4_K_VALUES]) {
    uint16_t units[2];
    memcpy(units, block, sizeof units);
    for (int part = 0; part < GX_Q4_K_PARTS; part++) {
        float step = (float)gx_element_real(GX_F16, units, 0) * (float)factor_of(block, part, 0);
        float drop = (float)gx_element_real(GX_F16, units, 1) * (float)factor_of(block, part, 1);
        for (int i = 0; i < GX_Q4_K_PART; i++) {
            unsigned byte = block[GX_Q4_K_CODES_AT + part / 2 * GX_Q4_K_PART + i];
            values[part * GX_Q4_K_PART + i] = step * (float)(byte >> part % 2 * 4 & 15) - drop;
        }
    }
}
