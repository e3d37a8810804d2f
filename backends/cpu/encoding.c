#include "backends/cpu/encoding.h"

#include "backends/cpu/simd/quantized.h"
#include "base/dtype.h"
#include "ir/analysis/levels.h"

static const gx_expr *with_real(gx_algebra *algebra, gx_expr_op op, const gx_expr *left,
                                double right) {
    return gx_expr_binary(algebra, op, left, gx_expr_real(algebra, GX_F32, right));
}

/* A code that is decoded as soon as it is made never leaves the floats, so chains run through it.
 */
static const gx_expr *stay_in_floats(void *context, const gx_expr *expr) {
    gx_algebra *algebra = context;
    gx_levels levels;
    gx_encoding encoding;
    if (expr->op != GX_EXPR_CAST || expr->type != GX_F32 ||
        !gx_levels_find(algebra, expr, &levels) || levels.zero->op != GX_EXPR_CONSTANT ||
        !gx_encoding_find(algebra, levels.code, &encoding) ||
        encoding.zero != gx_expr_cast(algebra, GX_F32, levels.zero))
        return expr;
    gx_dtype type = levels.code->type;
    const gx_expr *level =
        gx_expr_unary(algebra, GX_EXPR_ROUND,
                      gx_expr_binary(algebra, GX_EXPR_DIV, encoding.value, encoding.scale));
    level = with_real(algebra, GX_EXPR_MAX, level, gx_dtype_lowest(type) - encoding.zero->real);
    level = with_real(algebra, GX_EXPR_MIN, level, gx_dtype_highest(type) - encoding.zero->real);
    return with_real(algebra, GX_EXPR_ADD, level, 0); /* an integer has no -0 */
}

static bool moves(gx_algebra *algebra, const gx_expr *expr, gx_cpu_scope scope) {
    return gx_expr_uses(algebra, expr, scope.sides[GX_CPU_LANES].index);
}

void gx_cpu_compile_stored_value(gx_cpu_builder *build, const gx_expr *value, gx_cpu_scope scope,
                                 gx_cpu_store *store) {
    gx_algebra *algebra = build->algebra;
    gx_encoding encoding;
    value = gx_expr_rewrite(algebra, gx_expr_cast(algebra, store->stored, value),
                            &(gx_rewrite){.replace = stay_in_floats, .context = algebra});
    if (gx_is_byte(store->stored) && build->program->kernel->kind != GX_KERNEL_SCATTER &&
        gx_encoding_find(algebra, value, &encoding) && !moves(algebra, encoding.scale, scope) &&
        !moves(algebra, encoding.zero, scope)) {
        store->scale = gx_cpu_value_node(build, encoding.scale, scope);
        store->zero = gx_cpu_value_node(build, encoding.zero, scope);
        value = encoding.value;
    }
    store->value = gx_cpu_value_node(build, value, scope);
}

/* The scale and the zero may differ from row to row. */
static void encode(const gx_cpu_worker *worker, gx_cpu_work work, gx_cpu_grid scales,
                   gx_cpu_grid zeros, gx_dtype stored) {
    int64_t rows = work.height;
    work.height = scales.pitch != 0 || zeros.pitch != 0 ? 1 : rows;
    for (int64_t row = 0; row < rows; row += work.height) {
        worker->path->bytes->encode(
            &work, (gx_cpu_code_range){((const float *)scales.data)[row * scales.pitch],
                                       ((const float *)zeros.data)[row * zeros.pitch],
                                       stored == GX_U8 ? 0 : INT8_MIN});
        work.in[0].data = (float *)work.in[0].data + work.in[0].pitch;
        work.out.data = (uint8_t *)work.out.data + work.out.pitch;
    }
}

void gx_cpu_put_codes(gx_cpu_worker *worker, const gx_cpu_store *store, const gx_cpu_place *place) {
    gx_cpu_grid scales = gx_cpu_evaluate(worker, store->scale)->grid;
    gx_cpu_grid zeros = gx_cpu_evaluate(worker, store->zero)->grid;
    gx_cpu_grid values = gx_cpu_evaluate(worker, store->value)->grid;
    gx_cpu_shape shape = gx_cpu_tile_shape(worker);
    gx_cpu_work work = {shape.length,
                        shape.height,
                        {(uint8_t *)place->data + place->first, 1, place->offsets.pitch},
                        {values}};
    worker->work++;
    if (gx_cpu_is_strided(place) && place->offsets.step == 1 && values.step == 1) {
        encode(worker, work, scales, zeros, store->stored);
        return;
    }

    uint8_t codes[GX_CPU_TILE];
    gx_cpu_cut(worker, GX_CPU_LANES, GX_CPU_TILE);
    work.length = values.step ? worker->sides[GX_CPU_LANES].size : 1;
    gx_cpu_cut(worker, GX_CPU_ROWS, GX_CPU_TILE / work.length);
    work.height = worker->sides[GX_CPU_ROWS].size;
    work.out = (gx_cpu_grid){codes, 1, work.length};
    encode(worker, work, scales, zeros, store->stored);
    worker->loops->moves->copy[1](
        place, &(gx_cpu_place){codes, store->stored, 0, {NULL, values.step, work.length}},
        gx_cpu_tile_shape(worker));
}
