/* A stand-in for libcuda.so.1 that computes nothing. It is the GPU that $GX_TEST_GPU describes, as
 * "ARCH SMS SHARED_BYTES DRIVER". It saves each module that is loaded in the folder $GX_TEST_RECORD
 * as NUMBER.cubin, and adds each launch to the file "launches" there. */
#include "backends/cuda/runtime/driver.h"

#include <elf.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default")))
#pragma GCC diagnostic ignored "-Wunused-parameter"

/* NOLINTBEGIN(misc-unused-parameters,readability-identifier-naming,performance-no-int-to-ptr) */

enum {
    ARCH,
    SM_COUNT,
    SHARED_BYTES,
    DRIVER
};

static int described(int place) {
    char *rest = getenv("GX_TEST_GPU");
    long number = 0;
    for (int index = 0; rest && index <= place; index++)
        number = strtol(rest, &rest, 10);
    return (int)number;
}

static FILE *open_record(const char *name) {
    char path[4096];
    (void)snprintf(path, sizeof path, "%s/%s", getenv("GX_TEST_RECORD"), name);
    return fopen(path, "ae");
}

/* These ignore their arguments, which the C calling conventions allow. */
#define SUCCEEDS(name)                                                                             \
    EXPORTED cu_result name(void) {                                                                \
        return CU_SUCCESS;                                                                         \
    }

/* These give a handle that is never looked at. */
#define MAKES_HANDLE(name)                                                                         \
    EXPORTED cu_result name(const void **out) {                                                    \
        *out = "";                                                                                 \
        return CU_SUCCESS;                                                                         \
    }

SUCCEEDS(cuInit)
SUCCEEDS(cuCtxPushCurrent_v2)
SUCCEEDS(cuCtxPopCurrent_v2)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuStreamQuery)
SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuTensorMapEncodeTiled)
SUCCEEDS(cuStreamBeginCapture_v2)
SUCCEEDS(cuStreamEndCapture)
SUCCEEDS(cuGraphDestroy)
SUCCEEDS(cuGraphLaunch)
SUCCEEDS(cuGraphExecDestroy)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuDeviceGet)
MAKES_HANDLE(cuDevicePrimaryCtxRetain)
MAKES_HANDLE(cuStreamCreate)
MAKES_HANDLE(cuEventCreate)
MAKES_HANDLE(cuGraphInstantiateWithFlags)

EXPORTED cu_result cuDriverGetVersion(int *out) {
    *out = described(DRIVER);
    return CU_SUCCESS;
}

EXPORTED cu_result cuDeviceGetName(char *out, int size, int device) {
    (void)snprintf(out, (size_t)size, "recording stand-in");
    return CU_SUCCESS;
}

EXPORTED cu_result cuDeviceGetAttribute(int *out, int attribute, int device) {
    if (attribute == CU_DEVICE_MAJOR || attribute == CU_DEVICE_MINOR)
        *out = attribute == CU_DEVICE_MAJOR ? described(ARCH) / 10 : described(ARCH) % 10;
    else
        *out = described(attribute == CU_DEVICE_SM_COUNT ? SM_COUNT : SHARED_BYTES);
    return CU_SUCCESS;
}

/* ---- Memory, which is the host's and starts as zeros ---- */

EXPORTED cu_result cuMemAlloc_v2(cu_address *out, size_t size) {
    *out = (uintptr_t)calloc(size, 1);
    return *out ? CU_SUCCESS : CU_OUT_OF_MEMORY;
}

EXPORTED cu_result cuMemFree_v2(cu_address address) {
    free((void *)address);
    return CU_SUCCESS;
}

EXPORTED cu_result cuMemHostAlloc(void **out, size_t size, unsigned flags) {
    *out = calloc(size, 1);
    return *out ? CU_SUCCESS : CU_OUT_OF_MEMORY;
}

EXPORTED cu_result cuMemFreeHost(void *memory) {
    free(memory);
    return CU_SUCCESS;
}

EXPORTED cu_result cuMemHostGetDevicePointer_v2(cu_address *out, void *memory, unsigned flags) {
    *out = (uintptr_t)memory;
    return CU_SUCCESS;
}

EXPORTED cu_result cuPointerGetAttribute(cu_address *out, int attribute, cu_address address) {
    *out = address;
    return CU_SUCCESS;
}

#define COPIES(name)                                                                               \
    EXPORTED cu_result name(void *to, const void *from, size_t size, cu_stream stream) {           \
        memmove(to, from, size);                                                                   \
        return CU_SUCCESS;                                                                         \
    }

COPIES(cuMemcpyHtoDAsync_v2)
COPIES(cuMemcpyDtoHAsync_v2)
COPIES(cuMemcpyDtoDAsync_v2)

EXPORTED cu_result cuMemsetD8Async(void *to, unsigned char byte, size_t size, cu_stream stream) {
    memset(to, byte, size);
    return CU_SUCCESS;
}

/* ---- Modules and launches. A module's number is its handle, and that of its function. ---- */

EXPORTED cu_result cuModuleLoadData(uintptr_t *out, const Elf64_Ehdr *image) {
    static atomic_uint count;
    size_t sections_end = image->e_shoff + (size_t)image->e_shnum * image->e_shentsize;
    size_t segments_end = image->e_phoff + (size_t)image->e_phnum * image->e_phentsize;
    char name[32];
    *out = ++count;
    (void)snprintf(name, sizeof name, "%u.cubin", (unsigned)*out);
    FILE *file = open_record(name);
    if (!file)
        return CU_OUT_OF_MEMORY;
    (void)fwrite(image, 1, sections_end > segments_end ? sections_end : segments_end, file);
    return fclose(file);
}

EXPORTED cu_result cuModuleGetFunction(uintptr_t *out, uintptr_t module, const char *name) {
    *out = module;
    return CU_SUCCESS;
}

EXPORTED cu_result cuOccupancyMaxActiveBlocksPerMultiprocessor(int *out) {
    *out = 1;
    return CU_SUCCESS;
}

/* A line has the module, the threads, the dynamic shared bytes and the blocks in a cluster. */
EXPORTED cu_result cuLaunchKernelEx(const cu_launch_config *config, uintptr_t function) {
    unsigned cluster = 1;
    for (unsigned index = 0; index < config->attribute_count; index++) {
        const unsigned *value = config->attributes[index].value;
        if (config->attributes[index].id == CU_LAUNCH_CLUSTER)
            cluster = value[0] * value[1] * value[2];
    }
    FILE *file = open_record("launches");
    if (!file)
        return CU_OUT_OF_MEMORY;
    (void)fprintf(file, "%u %u %u %u\n", (unsigned)function, config->block[0], config->shared_bytes,
                  cluster);
    return fclose(file);
}

/* NOLINTEND(misc-unused-parameters,readability-identifier-naming,performance-no-int-to-ptr) */
