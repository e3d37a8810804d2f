/* Describes a product's strided operands to TMA, in the dimensions that kernels/tma.cuh expects. */
#include "backends/cuda/codegen/products.h"

#include "base/dtype.h"

static int64_t extent_or_open(const gx_dim *size) {
    return gx_dim_is_constant(size, NULL) ? size->constant : GX_CUDA_OPEN_EXTENT;
}

/* A map with its first dimension: the depth, of which a box takes a line. */
static gx_cuda_tensor_map along_depth(const gx_operand *operand) {
    int64_t bytes = (int64_t)gx_dtype_bits(operand->read->stored) / 8;
    return (gx_cuda_tensor_map){
        .slot = operand->read->slot,
        .offset = operand->strides.start * bytes,
        .rank = 1,
        .dimensions = {{operand->along.extent->constant, bytes, GX_CUDA_LINE_BYTES / bytes}}};
}

static void add_dimension(gx_cuda_tensor_map *map, int64_t extent, int64_t stride, int64_t box) {
    map->dimensions[map->rank++] =
        (gx_cuda_map_dimension){extent, stride * map->dimensions[0].stride, box};
}

static void map_left(gx_cuda_source *source, int64_t rows, gx_cuda_tensor_map *map) {
    const gx_kernel *kernel = source->kernel;
    gx_strides strides = kernel->matmul.left.strides;
    *map = along_depth(&kernel->matmul.left);
    add_dimension(map, extent_or_open(kernel->row.extent), strides.line, rows);
    if (strides.batch > 0)
        add_dimension(map, extent_or_open(kernel->batch.extent), strides.batch, 1);
    else
        add_dimension(map, 1, strides.line, 1);
}

/* The digits of a line within its span, in the order of line_for_runs(). */
static void add_runs(gx_cuda_tensor_map *map, int64_t pitch, int64_t run) {
    add_dimension(map, 2, pitch, 2);
    add_dimension(map, 4, run * pitch, 4);
    add_dimension(map, run / 2, 2 * pitch, run / 2);
}

/* Batches are just further spans. */
static void map_right(gx_cuda_source *source, const gx_operand *right, gx_cuda_tensor_map *map) {
    const gx_cuda_gemm_config *gemm = &source->config->gemm;
    int64_t pitch = right->strides.line;
    int64_t span = 4 * gemm->column_run;
    *map = along_depth(right);
    add_runs(map, pitch, gemm->column_run);
    add_dimension(map,
                  right->strides.batch > 0 ? GX_CUDA_OPEN_EXTENT
                                           : source->kernel->column.extent->constant / span,
                  span * pitch, gemm->columns / gemm->multicast / span);
}

void gx_cuda_add_tensor_maps(gx_cuda_source *source) {
    const gx_cuda_gemm_config *gemm = &source->config->gemm;
    const gx_matmul *matmul = &source->kernel->matmul;
    gx_strides right = matmul->right.strides;
    gx_cuda_tensor_map *maps =
        GX_NEW_ARRAY(source->printer->arena, gx_cuda_tensor_map, GX_CUDA_TENSOR_MAPS);
    if (gemm->left_tma)
        map_left(source, gemm->rows, &maps[0]);
    if (gemm->right_tma)
        map_right(source, &matmul->right, &maps[1]);
    if (gemm->presplit) {
        const gx_operand table = {.along = matmul->depth,
                                  .read = matmul->corrections,
                                  .strides.line = matmul->depth.extent->constant};
        map_right(source, &table, &maps[2]);
    }
    source->tensor_maps = maps;
    gx_cuda_define(source, "LEFT_HAS_MAP", gemm->left_tma);
    gx_cuda_define(source, "RIGHT_HAS_MAP", gemm->right_tma);
    gx_cuda_define(source, "LEFT_HAS_BATCHES", gemm->left_tma && matmul->left.strides.batch > 0);
    gx_cuda_define(source, "RIGHT_BATCH_SPANS",
                   gemm->right_tma ? right.batch / (4 * gemm->column_run * right.line) : 0);
}

/* Heads lie in any way, so a map is one tile, and its first coordinate moves it through memory. */
void gx_cuda_add_key_maps(gx_cuda_source *source, int64_t keys, int64_t run) {
    const gx_attention *attention = &source->kernel->attention;
    const gx_operand *operands[] = {&attention->keys, &attention->values};
    gx_cuda_tensor_map *maps =
        GX_NEW_ARRAY(source->printer->arena, gx_cuda_tensor_map, GX_CUDA_TENSOR_MAPS);
    for (size_t i = 0; i < GX_COUNT(operands); i++) {
        int64_t pitch = operands[i]->line_stride;
        maps[i] = along_depth(operands[i]);
        maps[i].dimensions[0].extent = GX_CUDA_OPEN_EXTENT;
        add_runs(&maps[i], pitch, run);
        add_dimension(&maps[i], keys / (4 * run), 4 * run * pitch, keys / (4 * run));
    }
    source->tensor_maps = maps;
}

/* Codes are copied as words, and batches are just further lines. */
void gx_cuda_add_mixed_maps(gx_cuda_source *source) {
    const gx_cuda_mixed_config *mixed = &source->config->mixed;
    const gx_cuda_codes *codes = &source->problem.codes;
    const gx_matmul *matmul = &source->kernel->matmul;
    const int64_t word_bits = 32;
    int64_t pitch = codes->pitch * (int64_t)gx_dtype_bits(matmul->right.read->stored) / word_bits;
    gx_cuda_tensor_map *maps =
        GX_NEW_ARRAY(source->printer->arena, gx_cuda_tensor_map, GX_CUDA_TENSOR_MAPS);
    map_left(source, mixed->rows, &maps[0]);
    maps[1] = (gx_cuda_tensor_map){
        .slot = matmul->right.read->slot,
        .rank = 1,
        .dimensions = {{matmul->depth.extent->constant * codes->bits / word_bits, word_bits / 8,
                        GX_CUDA_LINE_BYTES * 8 / word_bits}}};
    add_dimension(&maps[1], GX_CUDA_OPEN_EXTENT, pitch, mixed->columns);
    add_dimension(&maps[1], 1, pitch, 1);
    source->tensor_maps = maps;
    gx_cuda_define(source, "LEFT_HAS_BATCHES", matmul->left.strides.batch > 0);
}
