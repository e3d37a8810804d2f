/* DLPack's binary interface, under names of our own, so that a program may include DLPack's header
 * too. That header is not used here because Debian 12's has no versioned tensors. */
#ifndef GX_BASE_DLPACK_H
#define GX_BASE_DLPACK_H

#include <stdint.h>

enum {
    GX_DL_CPU = 1,
    GX_DL_CUDA = 2,
    GX_DL_CUDA_PINNED = 3,
    GX_DL_CUDA_MANAGED = 13
};

/* DLTensor */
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

/* DLManagedTensor */
typedef struct gx_dl_managed {
    gx_dl_tensor tensor;
    void *context;
    void (*deleter)(struct gx_dl_managed *self);
} gx_dl_managed;

enum {
    GX_DL_MAJOR = 1,
    GX_DL_MINOR = 1, /* which added the 8-bit floats */
    GX_DL_IS_READ_ONLY = 1 << 0,
    GX_DL_IS_COPIED = 1 << 1
};

/* DLManagedTensorVersioned. Under another major version, only the members up to `deleter` hold. */
typedef struct gx_dl_versioned {
    uint32_t major;
    uint32_t minor;
    void *context;
    void (*deleter)(struct gx_dl_versioned *self);
    uint64_t flags;
    gx_dl_tensor tensor;
} gx_dl_versioned;

#endif
