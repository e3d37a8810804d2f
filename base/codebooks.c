#include "base/codebooks.h"

#include <math.h>

static const gx_codebook books[] =
    {
        [GX_BOOK_FP4] =
            {
                .values = {0.0F, 1.0F / 192, 2.0F / 3, 1.0F, 1.0F / 3, 0.5F, 1.0F / 6, 0.25F, -0.0F,
                           -1.0F / 192, -2.0F / 3, -1.0F, -1.0F / 3, -0.5F, -1.0F / 6, -0.25F},
                .has_sign_bit = true,
                .limit_count = 7,
                .limits = {0.00260417F, 0.0859375F, 0.20833333F, 0.29166667F, 0.4166667F, 0.583333F,
                           0.8333333F},
                .codes = {0, 1, 6, 7, 4, 5, 2, 3},
            },
        [GX_BOOK_NF4] =
            {
                .values = {-1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,
                           -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F,
                           0.0F, 0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F,
                           0.33791524171829224F, 0.44070982933044434F, 0.5626170039176941F,
                           0.7229568362236023F, 1.0F},
                .limit_count = 15,
                .limits = {-0.8480964004993439F, -0.6106329262256622F, -0.4599952697753906F,
                           -0.33967943489551544F, -0.23460740596055984F, -0.13791173323988914F,
                           -0.045525018125772476F, 0.03979014977812767F, 0.1202552504837513F,
                           0.2035212516784668F, 0.2920137718319893F, 0.3893125355243683F,
                           0.5016634166240692F, 0.6427869200706482F, 0.8614784181118011F},
                .codes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
            },
};

const gx_codebook *gx_codebook_of(gx_book book) {
    return &books[book];
}

/* Point `index` of `parts` + 1 from 0.1 to 1. The stored book has just these roundings. */
static float boundary(int index, int parts) {
    float step = (1.0F - 0.1F) / (float)parts;
    return index < (parts + 1) / 2 ? fmaf(step, (float)index, 0.1F)
                                   : fmaf(-step, (float)(parts - index), 1.0F);
}

/* Each decade has twice the codes of the one below it. There is a 1, but no -1. */
void gx_nested_codebook(float values[GX_NESTED_CODES]) {
    static const float decades[] = {1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1.0F};
    const int zero = GX_NESTED_CODES / 2 - 1;
    int distance = 1;
    for (int decade = 0; decade < (int)(sizeof decades / sizeof *decades); decade++) {
        int parts = 1 << decade;
        for (int part = 0; part < parts; part++, distance++) {
            float middle = (boundary(part, parts) + boundary(part + 1, parts)) / 2;
            values[zero + distance] = decades[decade] * middle;
            values[zero - distance] = -values[zero + distance];
        }
    }
    values[zero] = 0;
    values[GX_NESTED_CODES - 1] = 1;
}
