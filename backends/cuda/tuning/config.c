/* Lists, names and picks configurations. */
#include "backends/cuda/tuning/choices.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

gx_cuda_configs gx_cuda_list_configs(const gx_cuda_problem *problem) {
    static void (*const offers[])(const gx_cuda_problem *, gx_cuda_configs *) = {
        [GX_KERNEL_MAP] = gx_cuda_offer_map,
        [GX_KERNEL_ROW] = gx_cuda_offer_row,
        [GX_KERNEL_SCAN] = gx_cuda_offer_scan,
        [GX_KERNEL_SORT] = gx_cuda_offer_sort,
        [GX_KERNEL_SCATTER] = gx_cuda_offer_map,
        [GX_KERNEL_RECURRENCE] = gx_cuda_offer_recurrence,
        [GX_KERNEL_GREEDY] = gx_cuda_offer_greedy,
        [GX_KERNEL_MATMUL] = gx_cuda_offer_gemm,
        [GX_KERNEL_ATTENTION] = gx_cuda_offer_attention,
        [GX_KERNEL_DELTA_RULE] = gx_cuda_offer_delta_rule};
    const gx_kernel *kernel = problem->kernel;
    bool is_gemv = kernel->kind == GX_KERNEL_MATMUL && kernel->matmul.is_gemv;
    gx_cuda_configs list = problem->room ? *problem->room : (gx_cuda_configs){0};
    list.count = 0;
    if (is_gemv)
        gx_cuda_offer_gemv(problem, &list);
    else if (problem->codes.bits > 0)
        gx_cuda_offer_mixed_gemm(problem, &list);
    if (list.count == 0 && !is_gemv)
        offers[kernel->kind](problem, &list);
    if (problem->room)
        *problem->room = list;
    return list;
}

#define MOST_SETTINGS 14
#define SETTING(member, name)                                                                      \
    { #name, offsetof(gx_cuda_config, member.name) } /* NOLINT(bugprone-macro-parentheses) */

/* The settings that are choices; the others follow from them. */
static const struct form_text {
    const char *name;
    struct {
        const char *name;
        size_t offset;
    } settings[MOST_SETTINGS];
} forms[] = {
    [GX_CUDA_MAP] = {"map", {SETTING(map, lanes), SETTING(map, lines), SETTING(map, blocks)}},
    [GX_CUDA_ROW] = {"row", {SETTING(row, team), SETTING(row, lanes), SETTING(row, steps)}},
    [GX_CUDA_COLUMN] = {"column", {SETTING(row, team), SETTING(row, lanes), SETTING(row, steps)}},
    [GX_CUDA_SCAN] = {"scan", {SETTING(row, team), SETTING(row, lanes), SETTING(row, steps)}},
    [GX_CUDA_SELECT] = {"select", {SETTING(row, team), SETTING(row, lanes), SETTING(row, steps)}},
    [GX_CUDA_SORT] = {"sort", {SETTING(row, lanes), SETTING(row, steps), SETTING(row, slots)}},
    [GX_CUDA_MERGE] = {"merge"},
    [GX_CUDA_RECURRENCE] = {"recurrence"},
    [GX_CUDA_PERSISTENT_RNN] = {"persistent_rnn",
                                {SETTING(rnn, blocks), SETTING(rnn, cluster),
                                 SETTING(rnn, samples)}},
    [GX_CUDA_GREEDY] = {"greedy", {SETTING(greedy, blocks)}},
    [GX_CUDA_DELTA_RULE] = {"delta_rule",
                            {SETTING(delta_rule, columns), SETTING(delta_rule, team_columns)}},
    [GX_CUDA_GEMV] = {"gemv",
                      {SETTING(gemv, tiles), SETTING(gemv, warps_deep), SETTING(gemv, round_steps),
                       SETTING(gemv, ring), SETTING(gemv, slots)}},
    [GX_CUDA_GEMM] = {"gemm",
                      {SETTING(gemm, rows), SETTING(gemm, columns), SETTING(gemm, split_k),
                       SETTING(gemm, stages), SETTING(gemm, wgmma)}},
    [GX_CUDA_PERSISTENT_GEMM] = {"persistent_gemm",
                                 {SETTING(gemm, rows), SETTING(gemm, columns),
                                  SETTING(gemm, pingpong), SETTING(gemm, multicast),
                                  SETTING(gemm, split_k), SETTING(gemm, tile_width),
                                  SETTING(gemm, stages), SETTING(gemm, left_tma),
                                  SETTING(gemm, right_tma), SETTING(gemm, column_run),
                                  SETTING(gemm, rolled), SETTING(gemm, presplit),
                                  SETTING(gemm, defers), SETTING(gemm, stream_k)}},
    [GX_CUDA_MIXED_GEMM] = {"mixed_gemm",
                            {SETTING(mixed, rows), SETTING(mixed, columns),
                             SETTING(mixed, warps_across), SETTING(mixed, warps_deep),
                             SETTING(mixed, split_k), SETTING(mixed, blocks_per_sm),
                             SETTING(mixed, stages), SETTING(mixed, left_stages),
                             SETTING(mixed, tma), SETTING(mixed, wgmma)}},
    [GX_CUDA_ATTENTION] = {"attention",
                           {SETTING(attention, query_warps), SETTING(attention, key_warps),
                            SETTING(attention, warp_keys), SETTING(attention, split_k),
                            SETTING(attention, wgmma)}},
    [GX_CUDA_FLASH_ATTENTION] = {"flash_attention",
                                 {SETTING(flash, queries), SETTING(flash, keys),
                                  SETTING(flash, overlaps), SETTING(flash, stages),
                                  SETTING(flash, tma)}},
    [GX_CUDA_FLASH_DECODE] = {"flash_decode",
                              {SETTING(attention, key_warps), SETTING(attention, split_k),
                               SETTING(attention, code_bits)}},
};

const char *gx_cuda_config_text(gx_arena *arena, const gx_cuda_config *config) {
    const struct form_text *form = &forms[config->form];
    gx_text text = {.arena = arena};
    gx_text_printf(&text, "%s threads=%" PRId64, form->name, config->threads);
    for (size_t i = 0; i < MOST_SETTINGS && form->settings[i].name; i++) {
        int64_t value = 0;
        memcpy(&value, (const char *)config + form->settings[i].offset, sizeof value);
        gx_text_printf(&text, " %s=%" PRId64, form->settings[i].name, value);
    }
    return text.bytes;
}

gx_hash gx_cuda_hash_configs(gx_cuda_configs configs) {
    gx_hash hash = {0};
    for (size_t i = 0; i < configs.count; i++) {
        const gx_cuda_config *config = &configs.items[i];
        const struct form_text *form = &forms[config->form];
        hash = gx_hash_integer(gx_hash_integer(hash, config->form), (uint64_t)config->threads);
        hash = gx_hash_bytes(hash, &config->microseconds, sizeof config->microseconds);
        for (size_t j = 0; j < MOST_SETTINGS && form->settings[j].name; j++)
            hash = gx_hash_bytes(hash, (const char *)config + form->settings[j].offset,
                                 sizeof(int64_t));
    }
    return hash;
}

/* The start of the word after the one at `text`, or the end. */
static const char *next_word(const char *text) {
    text += strcspn(text, " ");
    return text + strspn(text, " ");
}

static bool has_word(const char *text, const char *word) {
    size_t length = strcspn(word, " ");
    for (; *text; text = next_word(text)) {
        if (strcspn(text, " ") == length && strncmp(text, word, length) == 0)
            return true;
    }
    return false;
}

static bool grants(const char *text, const char *wish) {
    for (wish += strspn(wish, " "); *wish; wish = next_word(wish)) {
        if (*wish != '#' && *wish != '?' && !has_word(text, wish))
            return false;
    }
    return true;
}

const gx_cuda_config *gx_cuda_pick_config(gx_arena *arena, gx_cuda_configs configs,
                                          const char *wish) {
    const char *number = strchr(wish, '#');
    long passed_over = number ? strtol(number + 1, NULL, 10) : 0;
    for (size_t i = 0; *wish && i < configs.count; i++) {
        if (grants(gx_cuda_config_text(arena, &configs.items[i]), wish) && passed_over-- <= 0)
            return &configs.items[i];
    }
    return &configs.items[0];
}
