#include "core/generate/kv/pieces.h"

#include "base/checked.h"

#include <string.h>

static size_t shift_bytes(const gx_kv_model *model, size_t count) {
    return count * model->position_axes * sizeof(int32_t);
}

gx_status gx_piece_new(const gx_kv_model *model, size_t start, size_t count, gx_piece **out,
                       gx_error *error) {
    size_t bytes = sizeof **out + shift_bytes(model, count) + count * model->embedding_bytes;
    gx_piece *piece = gx_allocate(&model->model->allocator, 1, bytes);
    if (!piece)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory for %zu embeddings", count);
    *piece = (gx_piece){NULL, start, count, (int32_t *)(piece + 1)};
    piece->rows = (char *)piece->shifts + shift_bytes(model, count);
    *out = piece;
    return GX_OK;
}

int32_t gx_piece_shift_after(const gx_kv_model *model, const gx_piece *piece) {
    size_t axes = model->position_axes;
    if (!piece || axes == 0)
        return 0;
    int64_t greatest = INT64_MIN;
    for (size_t index = 0; index < piece->count * axes; index++)
        greatest = gx_max(greatest, (int64_t)(index / axes) + piece->shifts[index]);
    return (int32_t)(greatest + 1 - (int64_t)piece->count);
}

void gx_pieces_cut(const gx_kv_model *model, gx_piece **list, size_t length) {
    while (*list && (*list)->start >= length) {
        gx_piece *gone = *list;
        *list = gone->earlier;
        gx_release(&model->model->allocator, gone);
    }
    if (*list)
        (*list)->count = gx_size_min((*list)->count, length - (*list)->start);
}

gx_status gx_pieces_copy(const gx_kv_model *model, const gx_piece *list, gx_piece **out,
                         gx_error *error) {
    *out = NULL;
    for (gx_piece **link = out; list; list = list->earlier, link = &(*link)->earlier) {
        if (gx_piece_new(model, list->start, list->count, link, error) != GX_OK) {
            gx_pieces_cut(model, out, 0);
            return GX_NO_MEMORY;
        }
        memcpy((*link)->shifts, list->shifts, shift_bytes(model, list->count));
        memcpy((*link)->rows, list->rows, list->count * model->embedding_bytes);
    }
    return GX_OK;
}

static bool is_same(const gx_kv_model *model, const gx_piece *first, const gx_piece *second) {
    return first->start == second->start && first->count == second->count &&
           memcmp(first->shifts, second->shifts, shift_bytes(model, first->count)) == 0 &&
           memcmp(first->rows, second->rows, first->count * model->embedding_bytes) == 0;
}

size_t gx_pieces_common(const gx_kv_model *model, const gx_piece *first, const gx_piece *second) {
    size_t common = SIZE_MAX;
    while (first || second) {
        if (first && second && is_same(model, first, second)) {
            first = first->earlier;
            second = second->earlier;
        } else if (first && (!second || first->start >= second->start)) {
            common = first->start;
            first = first->earlier;
        } else {
            common = second->start;
            second = second->earlier;
        }
    }
    return common;
}
