#include "backends/cuda/runtime/driver.h"

#include "base/os/library.h"
#include "base/os/threads.h"

#define DRIVER_CURE "install NVIDIA's driver, version 525 or newer"

static const gx_import driver_imports[] = {
    {"cuInit", offsetof(gx_cuda_driver, init)},
    {"cuDriverGetVersion", offsetof(gx_cuda_driver, version)},
    {"cuGetErrorString", offsetof(gx_cuda_driver, error_text)},
    {"cuDeviceGet", offsetof(gx_cuda_driver, device_get)},
    {"cuDeviceGetName", offsetof(gx_cuda_driver, device_name)},
    {"cuDeviceGetAttribute", offsetof(gx_cuda_driver, device_attribute)},
    {"cuDevicePrimaryCtxRetain", offsetof(gx_cuda_driver, context_retain)},
    {"cuCtxPushCurrent_v2", offsetof(gx_cuda_driver, context_push)},
    {"cuCtxPopCurrent_v2", offsetof(gx_cuda_driver, context_pop)},
    {"cuStreamCreate", offsetof(gx_cuda_driver, stream_create)},
    {"cuStreamDestroy_v2", offsetof(gx_cuda_driver, stream_destroy)},
    {"cuStreamSynchronize", offsetof(gx_cuda_driver, stream_wait)},
    {"cuStreamQuery", offsetof(gx_cuda_driver, stream_query)},
    {"cuStreamWaitEvent", offsetof(gx_cuda_driver, stream_follow)},
    {"cuEventCreate", offsetof(gx_cuda_driver, event_create)},
    {"cuEventDestroy_v2", offsetof(gx_cuda_driver, event_destroy)},
    {"cuEventRecord", offsetof(gx_cuda_driver, event_record)},
    {"cuEventSynchronize", offsetof(gx_cuda_driver, event_wait)},
    {"cuMemAlloc_v2", offsetof(gx_cuda_driver, alloc)},
    {"cuMemFree_v2", offsetof(gx_cuda_driver, free)},
    {"cuMemHostAlloc", offsetof(gx_cuda_driver, host_alloc)},
    {"cuMemFreeHost", offsetof(gx_cuda_driver, host_free)},
    {"cuMemHostGetDevicePointer_v2", offsetof(gx_cuda_driver, host_address)},
    {"cuPointerGetAttribute", offsetof(gx_cuda_driver, pointer_attribute)},
    {"cuMemcpyHtoDAsync_v2", offsetof(gx_cuda_driver, upload)},
    {"cuMemcpyDtoHAsync_v2", offsetof(gx_cuda_driver, download)},
    {"cuMemcpyDtoDAsync_v2", offsetof(gx_cuda_driver, copy)},
    {"cuMemsetD8Async", offsetof(gx_cuda_driver, fill)},
    {"cuModuleLoadData", offsetof(gx_cuda_driver, module_load)},
    {"cuModuleUnload", offsetof(gx_cuda_driver, module_unload)},
    {"cuModuleGetFunction", offsetof(gx_cuda_driver, module_function)},
    {"cuFuncSetAttribute", offsetof(gx_cuda_driver, function_set)},
    {"cuOccupancyMaxActiveBlocksPerMultiprocessor", offsetof(gx_cuda_driver, occupancy)},
    {"cuLaunchKernelEx", offsetof(gx_cuda_driver, launch)},
    {"cuTensorMapEncodeTiled", offsetof(gx_cuda_driver, encode_tensor_map)},
    {"cuStreamBeginCapture_v2", offsetof(gx_cuda_driver, capture_begin)},
    {"cuStreamEndCapture", offsetof(gx_cuda_driver, capture_end)},
    {"cuGraphDestroy", offsetof(gx_cuda_driver, graph_destroy)},
    {"cuGraphInstantiateWithFlags", offsetof(gx_cuda_driver, instantiate)},
    {"cuGraphLaunch", offsetof(gx_cuda_driver, executable_launch)},
    {"cuGraphExecDestroy", offsetof(gx_cuda_driver, executable_destroy)},
};

_Static_assert(sizeof(gx_cuda_driver) == GX_COUNT(driver_imports) * sizeof(void *),
               "every function has a name");
_Static_assert(sizeof(cu_launch_attribute) == 72 && sizeof(cu_launch_config) == 56,
               "as CUlaunchAttribute and CUlaunchConfig");

static const char *describe(const gx_cuda_driver *driver, cu_result result) {
    const char *text = NULL;
    return driver->error_text(result, &text) == CU_SUCCESS && text ? text : "unknown error";
}

static gx_status start_driver(gx_cuda_driver *driver, gx_error *error) {
    void *library = gx_library_open_for_good("libcuda.so.1");
    if (!library)
        return gx_fail(error, GX_UNAVAILABLE,
                       "there is no CUDA driver (libcuda.so.1): " DRIVER_CURE);
    const char *missing =
        gx_library_import(library, driver_imports, GX_COUNT(driver_imports), driver);
    gx_library_close(library);
    if (missing)
        return gx_fail(error, GX_UNAVAILABLE, "the CUDA driver lacks %s: " DRIVER_CURE, missing);
    cu_result result = driver->init(0);
    if (result != CU_SUCCESS)
        return gx_fail(error, GX_UNAVAILABLE,
                       "the CUDA driver did not start (%s, code %d): check that nvidia-smi lists a "
                       "GPU and that CUDA_VISIBLE_DEVICES does not hide it",
                       describe(driver, result), result);
    return GX_OK;
}

/* Counts the calls that are starting the driver, and one more for good once it has started. */
static gx_use_count driver_uses;

gx_status gx_cuda_check_fork(gx_error *error) {
    if (!gx_use_is_inherited(&driver_uses))
        return GX_OK;
    return gx_fail(error, GX_UNAVAILABLE,
                   "CUDA does not survive a fork, and this process's parent had started it: fork "
                   "earlier, or spawn");
}

gx_status gx_cuda_driver_load(gx_cuda_driver *driver, gx_error *error) {
    static atomic_bool has_started;
    if (!gx_use_begin(&driver_uses))
        return gx_cuda_check_fork(error);
    gx_status status = start_driver(driver, error);
    if (status != GX_OK || atomic_exchange(&has_started, true))
        gx_use_end(&driver_uses);
    return status;
}

gx_status gx_cuda_check(const gx_cuda_driver *driver, cu_result result, const char *action,
                        gx_error *error) {
    if (result == CU_SUCCESS)
        return GX_OK;
    return gx_fail(error, result == CU_OUT_OF_MEMORY ? GX_NO_MEMORY : GX_DEVICE_ERROR,
                   "CUDA could not %s: %s (code %d)", action, describe(driver, result), result);
}
