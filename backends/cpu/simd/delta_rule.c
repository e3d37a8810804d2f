/* Linear attention, a token at a time, on a strip of the state's columns that stays in the cache.
 */
#include "backends/cpu/simd/entries.h"

#define VECTORS 4
#define STRIP (VECTORS * WIDTH)

/* A row of a strip, in registers. */
typedef struct strip {
    vector parts[VECTORS];
} strip;

/* Rows narrower than a strip are filled with zeros. */
GX_INLINE strip load_strip(const float *from, int64_t count) {
    strip row = {0};
    if (count == STRIP)
        memcpy(&row, from, sizeof(row));
    else
        memcpy(&row, from, (size_t)count * sizeof(float));
    return row;
}

GX_INLINE void store_strip(float *to, strip row, int64_t count) {
    if (count == STRIP)
        memcpy(to, &row, sizeof(row));
    else
        memcpy(to, &row, (size_t)count * sizeof(float));
}

GX_INLINE const float *token_of(gx_cpu_grid grid, int64_t token) {
    return (const float *)grid.data + token * grid.pitch;
}

/* What the state is multiplied by to recall a token's value: its key, times what is kept. */
GX_INLINE void find_probe(const gx_cpu_delta *head, int64_t token, float *probe) {
    const float *key = token_of(head->keys, token);
    const float *kept = token_of(head->kept, token);
    for (int64_t row = 0; row < head->rows && head->kept.step; row++)
        probe[row] = key[row] * kept[row];
    for (int64_t row = 0; row < head->rows && !head->kept.step; row++)
        probe[row] = key[row] * kept[0];
}

/* One pass over the state updates it, reads it out, and recalls for the next token. */
static void evolve_strip(const gx_cpu_delta *head, int64_t first, int64_t count) {
    strip *state = head->room;
    float *probe = (float *)(state + head->rows);
    strip recalled = {0};
    find_probe(head, 0, probe);
    for (int64_t row = 0; row < head->rows; row++) {
        state[row] =
            head->past ? load_strip(head->past + row * head->columns + first, count) : (strip){0};
        UNROLLED
        for (int64_t i = 0; i < VECTORS; i++)
            recalled.parts[i] += state[row].parts[i] * probe[row];
    }
    for (int64_t token = 0; token < head->tokens; token++) {
        const float *query = token_of(head->queries, token);
        const float *key = token_of(head->keys, token);
        const float *kept = token_of(head->kept, token);
        strip written = load_strip(token_of(head->values, token) + first, count);
        for (int64_t i = 0; i < VECTORS && head->rates.data; i++)
            written.parts[i] =
                (written.parts[i] - recalled.parts[i]) * *token_of(head->rates, token);
        if (token + 1 < head->tokens)
            find_probe(head, token + 1, probe);
        strip read = recalled = (strip){0};
        for (int64_t row = 0, rows = head->rows, step = head->kept.step; row < rows; row++) {
            const vector factors[] = {splat(kept[row * step]), splat(key[row]), splat(query[row]),
                                      splat(probe[row])};
            UNROLLED
            for (int64_t i = 0; i < VECTORS; i++) {
                vector own = state[row].parts[i] * factors[0] + written.parts[i] * factors[1];
                state[row].parts[i] = own;
                read.parts[i] += own * factors[2];
                recalled.parts[i] += own * factors[3];
            }
        }
        for (int64_t i = 0; i < VECTORS; i++)
            read.parts[i] *= head->scale;
        store_strip((float *)head->outputs.data + token * head->outputs.pitch + first, read, count);
    }
    for (int64_t row = 0; row < head->rows && head->present; row++)
        store_strip(head->present + row * head->columns + first, state[row], count);
}

void OF_THIS_PATH(gx_cpu_evolve_head)(const gx_cpu_delta *head) {
    for (int64_t first = 0; first < head->columns; first += STRIP)
        evolve_strip(head, first, head->columns - first < STRIP ? head->columns - first : STRIP);
}
