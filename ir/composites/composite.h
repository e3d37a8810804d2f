/* Composites: operators that are defined by other operators. The loader puts those in their place,
 * so they have no shape rule, loop or lowering, and fuse as if the file had spelt them out. */
#ifndef GX_IR_COMPOSITES_COMPOSITE_H
#define GX_IR_COMPOSITES_COMPOSITE_H

#include "ir/composites/spelling.h"

typedef struct gx_composite {
    const char *name;

    /* Names, with spaces between. An input with `?` may be left out, as may any output. One with
     * `!` is refused. */
    const char *inputs;
    const char *outputs;

    /* From the inputs to the outputs, in the notation of spelling.h. `spell` runs first, for what
     * depends on the node. Either may be NULL. */
    const char *text;
    void (*spell)(gx_spelling *spelling);

    /* NULL for every node. Otherwise a row of ir/ops takes those to which it does not apply. */
    bool (*applies)(const gx_node *node);
} gx_composite;

/* The composites of one file of this folder. */
typedef struct gx_composite_family {
    const char *domain;
    const gx_composite *composites;
    size_t count;
} gx_composite_family;

/* NULL past the last. */
const gx_composite_family *gx_composite_family_at(size_t index);

/* NULL if the node's operator is none. */
const gx_composite *gx_composite_find(const gx_node *node);

/* Gives the nodes that take the place of `node`, in `out->nodes`, and numbers them. Both arenas are
 * guarded. The caller blames the node. */
gx_status gx_composite_expand(const gx_composite *composite, const gx_node *node, gx_model *model,
                              gx_arena *scratch, gx_writer *out, gx_error *error);

extern const gx_composite_family gx_composites_experimental;
extern const gx_composite_family gx_composites_twins;
extern const gx_composite_family gx_composites_channels_last;
extern const gx_composite_family gx_composites_fused;
extern const gx_composite_family gx_composites_geometry;
extern const gx_composite_family gx_composites_quantized;
extern const gx_composite_family gx_composites_packed_tokens;
extern const gx_composite_family gx_composites_positions;
extern const gx_composite_family gx_composites_shared_cache;
extern const gx_composite_family gx_composites_search;

#endif
