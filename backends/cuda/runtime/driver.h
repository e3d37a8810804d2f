/* The part of the CUDA driver's interface that the backend uses, found at run time. */
#ifndef GX_BACKENDS_CUDA_RUNTIME_DRIVER_H
#define GX_BACKENDS_CUDA_RUNTIME_DRIVER_H

#include "base/error.h"

typedef int cu_result;
typedef unsigned long long cu_address;
typedef struct cu_context_handle *cu_context;
typedef struct cu_stream_handle *cu_stream;
typedef struct cu_event_handle *cu_event;
typedef struct cu_module_handle *cu_module;
typedef struct cu_function_handle *cu_function;
typedef struct cu_graph_handle *cu_graph;
typedef struct cu_executable_handle *cu_executable;

enum {
    CU_SUCCESS = 0,
    CU_OUT_OF_MEMORY = 2,
    CU_NOT_READY = 600,

    CU_DEVICE_SM_COUNT = 16,
    CU_DEVICE_MAJOR = 75,
    CU_DEVICE_MINOR = 76,
    CU_DEVICE_SHARED_BYTES_OPT_IN = 97,

    CU_FUNCTION_DYNAMIC_SHARED_BYTES = 8,
    CU_FUNCTION_SHARED_PERCENT = 9,

    CU_LAUNCH_COOPERATIVE = 2,
    CU_LAUNCH_CLUSTER = 4,
    CU_LAUNCH_PROGRAMMATIC = 6,

    CU_MAP_UINT8 = 0,
    CU_MAP_UINT16 = 1,
    CU_MAP_UINT32 = 2,
    CU_MAP_SWIZZLE_128_BYTES = 3,
    CU_MAP_PROMOTE_256_BYTES = 3,

    CU_POINTER_DEVICE_ADDRESS = 3,
    CU_STREAM_IS_NON_BLOCKING = 1,
    CU_EVENT_IS_UNTIMED = 2,
    CU_CAPTURE_THREAD_LOCAL = 1,
    CU_HOST_MAPPED = 2
};

typedef struct cu_launch_attribute {
    int id;
    _Alignas(8) unsigned value[16];
} cu_launch_attribute;

typedef struct cu_tensor_map {
    _Alignas(64) char opaque[128];
} cu_tensor_map;

typedef struct cu_launch_config {
    unsigned grid[3];
    unsigned block[3];
    unsigned shared_bytes;
    cu_stream stream;
    cu_launch_attribute *attributes;
    unsigned attribute_count;
} cu_launch_config;

typedef struct gx_cuda_driver {
    cu_result (*init)(unsigned flags);
    cu_result (*version)(int *out);
    cu_result (*error_text)(cu_result result, const char **out);

    cu_result (*device_get)(int *out, int ordinal);
    cu_result (*device_name)(char *out, int size, int device);
    cu_result (*device_attribute)(int *out, int attribute, int device);
    cu_result (*context_retain)(cu_context *out, int device);
    cu_result (*context_push)(cu_context context);
    cu_result (*context_pop)(cu_context *out);

    cu_result (*stream_create)(cu_stream *out, unsigned flags);
    cu_result (*stream_destroy)(cu_stream stream);
    cu_result (*stream_wait)(cu_stream stream);
    cu_result (*stream_query)(cu_stream stream);
    cu_result (*stream_follow)(cu_stream stream, cu_event event, unsigned flags);

    cu_result (*event_create)(cu_event *out, unsigned flags);
    cu_result (*event_destroy)(cu_event event);
    cu_result (*event_record)(cu_event event, cu_stream stream);
    cu_result (*event_wait)(cu_event event);

    cu_result (*alloc)(cu_address *out, size_t size);
    cu_result (*free)(cu_address address);
    cu_result (*host_alloc)(void **out, size_t size, unsigned flags);
    cu_result (*host_free)(void *memory);
    cu_result (*host_address)(cu_address *out, void *memory, unsigned flags);
    cu_result (*pointer_attribute)(void *out, int attribute, cu_address address);
    cu_result (*upload)(cu_address to, const void *from, size_t size, cu_stream stream);
    cu_result (*download)(void *to, cu_address from, size_t size, cu_stream stream);
    cu_result (*copy)(cu_address to, cu_address from, size_t size, cu_stream stream);
    cu_result (*fill)(cu_address to, unsigned char byte, size_t size, cu_stream stream);

    cu_result (*module_load)(cu_module *out, const void *image);
    cu_result (*module_unload)(cu_module module);
    cu_result (*module_function)(cu_function *out, cu_module module, const char *name);
    cu_result (*function_set)(cu_function function, int attribute, int value);
    cu_result (*occupancy)(int *out, cu_function function, int threads, size_t shared_bytes);
    cu_result (*launch)(const cu_launch_config *config, cu_function function, void **arguments,
                        void **extra);

    cu_result (*encode_tensor_map)(cu_tensor_map *out, int type, unsigned rank, cu_address start,
                                   const uint64_t *extents, const uint64_t *strides,
                                   const unsigned *box, const unsigned *element_strides,
                                   int interleave, int swizzle, int promotion, int fill);

    cu_result (*capture_begin)(cu_stream stream, int mode);
    cu_result (*capture_end)(cu_stream stream, cu_graph *out);
    cu_result (*graph_destroy)(cu_graph graph);
    cu_result (*instantiate)(cu_executable *out, cu_graph graph, unsigned long long flags);
    cu_result (*executable_launch)(cu_executable executable, cu_stream stream);
    cu_result (*executable_destroy)(cu_executable executable);
} gx_cuda_driver;

/* The library stays loaded: it cannot safely be unloaded once it has started. */
gx_status gx_cuda_driver_load(gx_cuda_driver *driver, gx_error *error);

/* Fails in the child of a process that had loaded the driver, which must then not be called. */
gx_status gx_cuda_check_fork(gx_error *error);

/* GX_OK for CU_SUCCESS; else a failure that says what could not be done, such as "copy memory". */
gx_status gx_cuda_check(const gx_cuda_driver *driver, cu_result result, const char *action,
                        gx_error *error);

#endif
