/* Tensors that belong to the application: exchanged by DLPack, and copied. */
#include "base/dlpack.h"
#include "backends/registry.h"
#include "base/tensor.h"

#include <stdlib.h>
#include <string.h>

enum {
    DATA_ALIGNMENT = 256 /* as DLPack asks */
};

typedef struct type_code {
    gx_dtype type;
    uint8_t code;
} type_code;

static const type_code type_codes[] = {
    {GX_I8, 0},        {GX_I16, 0},         {GX_I32, 0},       {GX_I64, 0},         {GX_U8, 1},
    {GX_U16, 1},       {GX_U32, 1},         {GX_U64, 1},       {GX_F16, 2},         {GX_F32, 2},
    {GX_F64, 2},       {GX_BF16, 4},        {GX_COMPLEX64, 5}, {GX_COMPLEX128, 5},  {GX_BOOL, 6},
    {GX_F8E4M3FN, 10}, {GX_F8E4M3FNUZ, 11}, {GX_F8E5M2, 12},   {GX_F8E5M2FNUZ, 13}, {GX_F8E8M0, 14},
};

static gx_status read_type(const gx_dl_tensor *given, gx_dtype *out, gx_error *error) {
    for (size_t index = 0; index < GX_COUNT(type_codes) && given->lanes == 1; index++) {
        *out = type_codes[index].type;
        if (type_codes[index].code == given->type_code && gx_dtype_bits(*out) == given->bits)
            return GX_OK;
    }
    return gx_fail(error, GX_INVALID_INPUT,
                   "DLPack's type code %d with %d bits and %d lanes has no counterpart here",
                   given->type_code, given->bits, given->lanes);
}

static gx_status read_memory(const gx_dl_tensor *given, gx_memory *out, gx_error *error) {
    if (given->device_type == GX_DL_CPU || given->device_type == GX_DL_CUDA_PINNED)
        *out = GX_MEMORY_HOST;
    else if (given->device_type == GX_DL_CUDA || given->device_type == GX_DL_CUDA_MANAGED)
        *out = GX_MEMORY_CUDA;
    else
        return gx_fail(error, GX_INVALID_INPUT, "DLPack's device type %d is neither CPU nor CUDA",
                       (int)given->device_type);
    return GX_OK;
}

/* The stride of an axis of one element means nothing, and producers differ on it. */
static bool is_dense(const gx_dl_tensor *given) {
    int64_t expected = 1;
    for (int32_t axis = given->rank; given->strides && axis-- > 0;) {
        if (given->shape[axis] != 1 && given->strides[axis] != expected)
            return false;
        expected *= given->shape[axis];
    }
    return true;
}

static gx_status measure(const gx_tensor *tensor, size_t *bytes, gx_error *error) {
    if (tensor->rank > 0 && !tensor->shape)
        return gx_fail(error, GX_INVALID_INPUT, "the tensor has a rank but no shape");
    gx_status status = gx_tensor_measure(tensor->type, tensor->rank, tensor->shape, bytes, error);
    return status == GX_OK ? GX_OK : gx_error_prefix(error, GX_INVALID_INPUT, "the tensor");
}

gx_status gx_dlpack_view(const void *dl_tensor, gx_tensor *out, gx_error *error) {
    const gx_dl_tensor *given = dl_tensor;
    if (!given || !out)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the tensor and `out` cannot be NULL");
    *out = (gx_tensor){0};
    gx_tensor view = {.rank = (size_t)given->rank, .shape = given->shape};
    size_t bytes = 0;
    GX_TRY(read_type(given, &view.type, error));
    GX_TRY(read_memory(given, &view.memory, error));
    GX_TRY(measure(&view, &bytes, error));
    if (bytes > 0 && !is_dense(given))
        return gx_fail(error, GX_INVALID_INPUT,
                       "the tensor of shape %s is not dense and row-major; make it contiguous",
                       gx_shape_format(view.rank, view.shape).text);
    view.data = given->data ? (char *)given->data + given->byte_offset : NULL;
    *out = view;
    return GX_OK;
}

typedef struct owned_tensor {
    struct DLManagedTensor managed;
    int64_t shape[GX_MAX_RANK];
    int64_t strides[GX_MAX_RANK];
} owned_tensor;

static void delete_tensor(struct DLManagedTensor *managed) {
    if (managed->tensor.device_type == GX_DL_CUDA)
        gx_registry_for_memory(GX_MEMORY_CUDA)
            ->free_loose(managed->tensor.device_id, managed->tensor.data);
    else
        free(managed->tensor.data);
    free(managed);
}

static const type_code *find_code(gx_dtype type) {
    for (size_t index = 0; index < GX_COUNT(type_codes); index++)
        if (type_codes[index].type == type)
            return &type_codes[index];
    return NULL;
}

static void describe(owned_tensor *owned, const gx_tensor *like, int cuda_device) {
    bool is_on_host = like->memory == GX_MEMORY_HOST;
    owned->managed.deleter = delete_tensor;
    owned->managed.tensor = (gx_dl_tensor){.device_type = is_on_host ? GX_DL_CPU : GX_DL_CUDA,
                                           .device_id = is_on_host ? 0 : cuda_device,
                                           .rank = (int32_t)like->rank,
                                           .type_code = find_code(like->type)->code,
                                           .bits = (uint8_t)gx_dtype_bits(like->type),
                                           .lanes = 1,
                                           .shape = owned->shape,
                                           .strides = owned->strides};
    uint64_t stride = 1; /* may wrap round, but only in a tensor with no elements */
    for (size_t axis = like->rank; axis-- > 0;) {
        owned->shape[axis] = like->shape[axis];
        owned->strides[axis] = (int64_t)stride;
        stride *= (uint64_t)like->shape[axis];
    }
}

static gx_status allocate_data(gx_dl_tensor *tensor, size_t bytes, gx_error *error) {
    if (tensor->device_type == GX_DL_CUDA)
        return gx_registry_for_memory(GX_MEMORY_CUDA)
            ->alloc_loose(tensor->device_id, bytes, &tensor->data, error);
    if (posix_memalign(&tensor->data, DATA_ALIGNMENT, bytes ? bytes : 1) != 0)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory for a tensor of %zu bytes", bytes);
    return GX_OK;
}

static gx_status check_memory(const gx_tensor *tensor, gx_error *error) {
    if (tensor->memory == GX_MEMORY_HOST || tensor->memory == GX_MEMORY_CUDA)
        return GX_OK;
    return gx_fail(error, GX_UNSUPPORTED, "the tensor must be in host or CUDA memory");
}

gx_status gx_dlpack_new(const gx_tensor *like, int cuda_device, struct DLManagedTensor **out,
                        gx_error *error) {
    if (!like || !out)
        return gx_fail(error, GX_INVALID_ARGUMENT, "`like` and `out` cannot be NULL");
    *out = NULL;
    size_t bytes = 0;
    GX_TRY(measure(like, &bytes, error));
    GX_TRY(check_memory(like, error));
    if (!find_code(like->type))
        return gx_fail(error, GX_UNSUPPORTED, "DLPack has no type %s", gx_dtype_name(like->type));
    owned_tensor *owned = calloc(1, sizeof *owned);
    if (!owned)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    describe(owned, like, cuda_device);
    gx_status status = allocate_data(&owned->managed.tensor, bytes, error);
    if (status == GX_OK)
        *out = &owned->managed;
    else
        free(owned);
    return status;
}

void gx_dlpack_free(struct DLManagedTensor *tensor) {
    if (tensor && tensor->deleter)
        tensor->deleter(tensor);
}

gx_status gx_tensor_copy(const gx_tensor *to, const gx_tensor *from, int cuda_device,
                         gx_error *error) {
    if (!to || !from)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the tensors cannot be NULL");
    size_t bytes = 0;
    GX_TRY(measure(from, &bytes, error));
    GX_TRY(gx_tensor_check_target(to, from, &bytes, error));
    GX_TRY(check_memory(to, error));
    GX_TRY(check_memory(from, error));
    if (bytes == 0)
        return GX_OK;
    if (!from->data)
        return gx_fail(error, GX_INVALID_INPUT, "the source has no data");
    if (to->memory != GX_MEMORY_HOST || from->memory != GX_MEMORY_HOST)
        return gx_registry_for_memory(GX_MEMORY_CUDA)
            ->copy_loose(cuda_device, to, from, bytes, error);
    memmove(to->data, from->data, bytes);
    return GX_OK;
}
