/* Initializers that the caller gives in memory, in the place of the file's. */
#include "ir/onnx/loader.h"

#include <string.h>

static gx_status check_match(const gx_tensor *given, const GxOnnx__Tensor *declared,
                             gx_error *error) {
    if (!declared)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the model has none of that name");
    if (given->memory != GX_MEMORY_HOST || !gx_dtype_is_numeric(given->type))
        return gx_fail(error, GX_INVALID_ARGUMENT, "it must be a tensor of numbers on the host");
    gx_tensor wanted = {(gx_dtype)declared->element_type, GX_MEMORY_HOST, declared->n_dims,
                        declared->dims};
    size_t bytes = 0;
    GX_TRY(gx_tensor_measure(wanted.type, wanted.rank, wanted.shape, &bytes, error));
    if (given->rank > GX_MAX_RANK || (given->rank > 0 && !given->shape))
        return gx_fail(error, GX_INVALID_ARGUMENT, "it has no valid shape");
    if (!gx_tensor_is_like(given, &wanted))
        return gx_fail(error, GX_INVALID_ARGUMENT, "it is %s %s, but the model's is %s %s",
                       gx_dtype_name(given->type), gx_shape_format(given->rank, given->shape).text,
                       gx_dtype_name(wanted.type), gx_shape_format(wanted.rank, wanted.shape).text);
    if (bytes > 0 && !given->data)
        return gx_fail(error, GX_INVALID_ARGUMENT, "it has no data");
    return GX_OK;
}

static gx_tensor *copy_tensor(gx_loader *loader, const gx_tensor *given) {
    size_t bytes = gx_tensor_bytes(given);
    gx_tensor *copy = gx_arena_copy(loader->scratch, given, 1, sizeof *given);
    copy->shape = gx_arena_copy(loader->arena, given->shape, given->rank, sizeof *given->shape);
    uint8_t *data = copy->data = gx_wire_alloc_array(loader->arena, bytes);
    if (bytes > 0)
        memcpy(data, given->data, bytes);
    for (size_t index = 0; given->type == GX_BOOL && index < bytes; index++)
        data[index] = data[index] != 0;
    return copy;
}

gx_status gx_take_initializers(gx_loader *loader, const gx_load_options *options) {
    const GxOnnx__Graph *graph = loader->message->graph;
    gx_table declared = {0};
    for (size_t index = 0; options->initializer_count && index < graph->n_initializers; index++) {
        const char *name = gx_wire_text(graph->initializers[index]->name);
        gx_table_put(&declared, loader->scratch, name, strlen(name), graph->initializers[index]);
    }
    for (size_t index = 0; index < options->initializer_count; index++) {
        const gx_initializer *given = &options->initializers[index];
        const char *name = gx_wire_text(given->name);
        gx_status status =
            check_match(&given->tensor, gx_table_get(&declared, name, strlen(name)), loader->error);
        if (status != GX_OK)
            return gx_error_prefix(loader->error, status, "the given initializer '%.300s'", name);
        gx_table_put(&loader->given, loader->scratch, name, strlen(name),
                     copy_tensor(loader, &given->tensor));
    }
    return GX_OK;
}
