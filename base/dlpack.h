/* The binary interface of DLPack's tensors, which is the same from version 0.6 on. */
#ifndef GX_BASE_DLPACK_H
#define GX_BASE_DLPACK_H

#include <stdint.h>

enum {
    GX_DL_CPU = 1,
    GX_DL_CUDA = 2,
    GX_DL_CUDA_PINNED = 3,
    GX_DL_CUDA_MANAGED = 13
};

typedef struct gx_dl_tensor {
    void *data;
    int32_t device_type;
    int32_t device_id;
    int32_t rank;
    uint8_t type_code;
    uint8_t bits;
    uint16_t lanes;
    const int64_t *shape;
    const int64_t *strides; /* in elements; NULL for row-major */
    uint64_t byte_offset;
} gx_dl_tensor;

struct DLManagedTensor {
    gx_dl_tensor tensor;
    void *context;
    void (*deleter)(struct DLManagedTensor *self);
};

#endif
