/* What the GPU could do at best, from its clocks and the width of its memory. */
#include "backends/cuda/runtime/device.h"

enum {
    ATTRIBUTE_CLOCK_KHZ = 13,
    ATTRIBUTE_MEMORY_KHZ = 36,
    ATTRIBUTE_BUS_BITS = 37
};

static double attribute(const gx_cuda_device *device, int which) {
    int value = 0;
    return device->driver.device_attribute(&value, which, device->number) == CU_SUCCESS ? value : 0;
}

gx_peaks gx_cuda_peaks(gx_device *handle) {
    const gx_cuda_device *device = gx_cuda_device_of(handle);
    double half = (double)gx_cuda_gpu_of(device->real_arch).half_operations *
                  device->real_sm_count * attribute(device, ATTRIBUTE_CLOCK_KHZ) * 1e3;
    double tf32 = half / 2;
    /* A float32 product takes as long as two or three in tf32. */
    double single = tf32 / (device->gpu.has_wgmma ? 2 : 3);
    return (gx_peaks){/* Memory moves data on both edges of its clock. */
                      .bytes = 2 * attribute(device, ATTRIBUTE_MEMORY_KHZ) * 1e3 *
                               attribute(device, ATTRIBUTE_BUS_BITS) / 8,
                      .single_operations = device->precision == GX_PRECISION_TF32 ? tf32 : single,
                      .half_operations = half};
}
