/* The stretches of a sequence that were given as embeddings. They are kept, since the model may
 * have to read them again. */
#ifndef GX_CORE_GENERATE_KV_PIECES_H
#define GX_CORE_GENERATE_KV_PIECES_H

#include "core/generate/kv/model.h"

/* A list of them starts with the latest. A *shift* is a token's position less its index. */
typedef struct gx_piece {
    struct gx_piece *earlier;
    size_t start;
    size_t count;
    int32_t *shifts; /* [count, the model's position axes] */
    char *rows;      /* as the model takes them */
} gx_piece;

/* One with zeros, in no list yet. */
gx_status gx_piece_new(const gx_kv_model *model, size_t start, size_t count, gx_piece **out,
                       gx_error *error);

/* That of the tokens after a piece, which may be NULL. */
int32_t gx_piece_shift_after(const gx_kv_model *model, const gx_piece *piece);

/* Keeps what lies before `length`. */
void gx_pieces_cut(const gx_kv_model *model, gx_piece **list, size_t length);

gx_status gx_pieces_copy(const gx_kv_model *model, const gx_piece *list, gx_piece **out,
                         gx_error *error);

/* A length up to which two lists are the same. */
size_t gx_pieces_common(const gx_kv_model *model, const gx_piece *first, const gx_piece *second);

#endif
