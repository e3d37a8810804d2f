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

gx_status gx_dlpack_view_versioned(const struct DLManagedTensorVersioned *tensor, gx_tensor *out,
                                   bool *is_read_only, gx_error *error) {
    const gx_dl_versioned *given = (const gx_dl_versioned *)tensor;
    if (!given || !out)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the tensor and `out` cannot be NULL");
    *out = (gx_tensor){0};
    if (given->major != GX_DL_MAJOR)
        return gx_fail(error, GX_INVALID_INPUT, "the tensor is of DLPack %u, not %d",
                       (unsigned)given->major, GX_DL_MAJOR);
    if (is_read_only)
        *is_read_only = given->flags & GX_DL_IS_READ_ONLY;
    else if (given->flags & GX_DL_IS_READ_ONLY)
        return gx_fail(error, GX_INVALID_INPUT, "the tensor is read-only");
    return gx_dlpack_view(&given->tensor, out, error);
}

typedef struct axes {
    int64_t shape[GX_MAX_RANK];
    int64_t strides[GX_MAX_RANK];
} axes;

typedef struct owned_tensor {
    gx_dl_managed managed;
    axes axes;
} owned_tensor;

static void delete_tensor(gx_dl_managed *managed) {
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

/* All but its data. */
static gx_dl_tensor describe(const gx_tensor *like, int cuda_device, axes *room) {
    uint64_t stride = 1; /* may wrap round, but only in a tensor with no elements */
    for (size_t axis = like->rank; axis-- > 0;) {
        room->shape[axis] = like->shape[axis];
        room->strides[axis] = (int64_t)stride;
        stride *= (uint64_t)like->shape[axis];
    }
    bool is_on_host = like->memory == GX_MEMORY_HOST;
    return (gx_dl_tensor){.device_type = is_on_host ? GX_DL_CPU : GX_DL_CUDA,
                          .device_id = is_on_host ? 0 : cuda_device,
                          .rank = (int32_t)like->rank,
                          .type_code = find_code(like->type)->code,
                          .bits = (uint8_t)gx_dtype_bits(like->type),
                          .lanes = 1,
                          .shape = room->shape,
                          .strides = room->strides};
}

static gx_status allocate_data(gx_dl_tensor *tensor, size_t bytes, gx_error *error) {
    if (tensor->device_type == GX_DL_CUDA)
        return gx_registry_for_memory(GX_MEMORY_CUDA)
            ->alloc_loose(tensor->device_id, bytes, &tensor->data, error);
    tensor->data = aligned_alloc(DATA_ALIGNMENT, (bytes / DATA_ALIGNMENT + 1) * DATA_ALIGNMENT);
    if (!tensor->data)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory for a tensor of %zu bytes", bytes);
    return GX_OK;
}

static gx_status check_memory(const gx_tensor *tensor, gx_error *error) {
    if (tensor->memory == GX_MEMORY_HOST || tensor->memory == GX_MEMORY_CUDA)
        return GX_OK;
    return gx_fail(error, GX_UNSUPPORTED, "the tensor must be in host or CUDA memory");
}

static gx_status check_export(const gx_tensor *tensor, size_t *bytes, gx_error *error) {
    GX_TRY(measure(tensor, bytes, error));
    GX_TRY(check_memory(tensor, error));
    if (!find_code(tensor->type))
        return gx_fail(error, GX_UNSUPPORTED, "DLPack has no type %s", gx_dtype_name(tensor->type));
    return GX_OK;
}

gx_status gx_dlpack_new(const gx_tensor *like, int cuda_device, struct DLManagedTensor **out,
                        gx_error *error) {
    if (!like || !out)
        return gx_fail(error, GX_INVALID_ARGUMENT, "`like` and `out` cannot be NULL");
    *out = NULL;
    size_t bytes = 0;
    GX_TRY(check_export(like, &bytes, error));
    owned_tensor *owned = calloc(1, sizeof *owned);
    if (!owned)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    owned->managed =
        (gx_dl_managed){describe(like, cuda_device, &owned->axes), NULL, delete_tensor};
    gx_status status = allocate_data(&owned->managed.tensor, bytes, error);
    if (status == GX_OK)
        *out = (struct DLManagedTensor *)&owned->managed;
    else
        free(owned);
    return status;
}

void gx_dlpack_free(struct DLManagedTensor *tensor) {
    gx_dl_managed *managed = (gx_dl_managed *)tensor;
    if (managed && managed->deleter)
        managed->deleter(managed);
}

typedef struct loan {
    gx_dl_versioned managed;
    axes axes;
    void (*release)(void *context);
} loan;

static void end_loan(gx_dl_versioned *managed) {
    const loan *own = (const loan *)managed;
    if (own->release)
        own->release(managed->context);
    free(managed);
}

gx_status gx_dlpack_lend(const gx_tensor *tensor, int cuda_device, bool is_read_only,
                         void (*release)(void *context), void *context,
                         struct DLManagedTensorVersioned **out, gx_error *error) {
    if (!tensor || !out)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the tensor and `out` cannot be NULL");
    *out = NULL;
    GX_TRY(check_export(tensor, &(size_t){0}, error));
    loan *made = malloc(sizeof *made);
    if (!made)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    made->release = release;
    made->managed = (gx_dl_versioned){GX_DL_MAJOR,
                                      GX_DL_MINOR,
                                      context,
                                      end_loan,
                                      is_read_only ? GX_DL_IS_READ_ONLY : 0,
                                      describe(tensor, cuda_device, &made->axes)};
    made->managed.tensor.data = tensor->data;
    *out = (struct DLManagedTensorVersioned *)&made->managed;
    return GX_OK;
}

void gx_dlpack_free_versioned(struct DLManagedTensorVersioned *tensor) {
    gx_dl_versioned *managed = (gx_dl_versioned *)tensor;
    if (managed && managed->deleter)
        managed->deleter(managed);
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
