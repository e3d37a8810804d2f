/* Repacks the codes of quantised weights into lines along the depth, which a kernel can load in
 * chunks. One copy serves any number of rows. */
#include "base/dtype.h"
#include "ir/analysis/quantisation.h"
#include "ir/fusion/passes.h"

#define CHUNK_BITS 128
#define RUN_CODES 32
#define WORD_CODES 8

/* A table of `entry` for each column and place. Returns the load that equals `entry`. */
static const gx_expr *make_table(gx_fusion *fusion, const gx_product *product, const gx_expr *entry,
                                 gx_axis place, gx_dtype type) {
    gx_axis axes[] = {product->axes[GX_ROLE_BATCH], product->axes[GX_ROLE_COLUMN], place};
    size_t first = !gx_expr_uses(fusion->algebra, entry, axes[0].index);
    const gx_expr *load;
    gx_unit *table = gx_unit_outline(fusion, gx_expr_through_tables(fusion, entry), axes + first,
                                     GX_COUNT(axes) - first, &load);
    table->prim.type = table->layout.stored = type;
    gx_unit_credit(table, product->origin);
    return load;
}

static bool serves_only_products(const gx_unit *table) {
    for (size_t i = 0; i < table->consumers.count; i++)
        if (!table->consumers.items[i]->product)
            return false;
    return true;
}

/* Shuffling saves a third of the work of decoding, which does not pay for a second copy of a table
 * that something else reads too, as an embedding does. */
static bool suits_shuffling(gx_fusion *fusion, const gx_product *product,
                            const gx_quantisation *form, const gx_expr *load) {
    return form->bits == 4 && form->bounds.low == 0 && form->code->type == GX_I32 &&
           !form->codebook && form->block >= RUN_CODES &&
           gx_product_operand_type(fusion, product) != GX_F32 &&
           serves_only_products(gx_loaded_unit(load));
}

static const gx_expr *shuffle(gx_fusion *fusion, const gx_product *product, const gx_expr *code) {
    gx_algebra *algebra = fusion->algebra;
    gx_axis depth = product->depth[0];
    const gx_dim *four = gx_dim_constant(algebra, 4);
    gx_axis words =
        gx_axis_new(algebra, gx_dim_constant(algebra, depth.extent->constant / WORD_CODES));
    const gx_dim *first = gx_dim_add(
        algebra, gx_dim_affine(algebra, gx_dim_div(algebra, words.index, four), RUN_CODES, 0),
        gx_dim_affine(algebra, gx_dim_mod(algebra, words.index, four), 2, 0));
    const gx_expr *word = gx_expr_integer(algebra, GX_I32, 0);
    for (int64_t i = 0; i < WORD_CODES; i++) {
        const gx_dim *step = gx_dim_affine(algebra, first, 1, i % 4 * 8 + i / 4);
        word = gx_expr_binary(algebra, GX_EXPR_OR, word,
                              gx_expr_binary(algebra, GX_EXPR_SHIFT_LEFT,
                                             gx_expr_at(algebra, code, depth.index, step),
                                             gx_expr_integer(algebra, GX_I32, 4 * i)));
    }
    word = gx_expr_at(algebra, make_table(fusion, product, word, words, GX_I32), words.index,
                      gx_shuffled_word(algebra, depth.index));
    word = gx_expr_binary(algebra, GX_EXPR_SHIFT_RIGHT, word,
                          gx_expr_index(algebra, GX_I32, gx_shuffled_bit(algebra, depth.index)));
    return gx_expr_binary(algebra, GX_EXPR_AND, word, gx_expr_integer(algebra, GX_I32, 15));
}

/* Operators whose codes share bytes have them along the depth already. Others, such as a
 * DequantizeLinear before a MatMul, may not. */
static bool needs_turning(gx_fusion *fusion, const gx_quantisation *form, const gx_expr *load,
                          gx_axis depth) {
    if ((int64_t)gx_dtype_bits(load->prim->type) != form->bits)
        return false;
    const gx_dim *offset = gx_unit_offset(fusion, gx_loaded_unit(load), load->coordinates);
    const gx_dim *start = gx_dim_sub(fusion->algebra, offset, depth.index);
    return gx_dim_uses(fusion->algebra, start, depth.index) ||
           gx_dim_divisor(start) % (CHUNK_BITS / form->bits) != 0;
}

void gx_pack_code_lines(gx_fusion *fusion, gx_unit *unit) {
    const gx_product *product = unit->product;
    const gx_expr **right = &unit->parts[GX_PART_RIGHT];
    const gx_expr *weight = (*right)->op == GX_EXPR_NARROW ? (*right)->operands[0] : *right;
    gx_axis depth = product->depth[0];
    gx_quantisation form;
    if (product->matmul.is_convolution || !gx_dtype_is_float(product->operand_type) ||
        depth.extent->constant == 0 || depth.extent->constant % RUN_CODES != 0 ||
        !gx_quantisation_find(fusion->algebra, weight, depth, &form) ||
        form.packing == GX_PACKING_OTHER)
        return;
    const gx_expr *load = form.code;
    while (load->op != GX_EXPR_LOAD)
        load = load->operands[0];
    if (suits_shuffling(fusion, product, &form, load))
        *right = gx_expr_replace(fusion, *right, form.code, shuffle(fusion, product, form.code));
    else if (needs_turning(fusion, &form, load, depth))
        *right = gx_expr_replace(fusion, *right, load,
                                 make_table(fusion, product, load, depth, load->prim->type));
}
