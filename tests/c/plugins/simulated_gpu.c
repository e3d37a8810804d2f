/* A GPU for the execution provider where there is none. The linker puts these functions between the
 * provider and the library. Device memory is host memory at an address that faults, so whoever
 * takes one kind for the other crashes. */
#include <graphexec.h>

#include <string.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming,performance-no-int-to-ptr)
 */

#define WRAP(type, name, ...)                                                                      \
    type __real_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__)

static const uintptr_t device_bit = (uintptr_t)1 << 54;

/* Of allocations and of copies, for the tests to read. */
GX_API _Atomic int simulated_counts[2];

static gx_tensor on_host(const gx_tensor *tensor) {
    gx_tensor plain = *tensor;
    if (tensor->memory == GX_MEMORY_CUDA && tensor->data)
        plain.data = (void *)((uintptr_t)tensor->data ^ device_bit);
    plain.memory = GX_MEMORY_HOST;
    return plain;
}

WRAP(bool, gx_backend_probe, size_t index, gx_backend_report *out) {
    *out = (gx_backend_report){"cuda", true, true};
    return index == 0;
}

WRAP(gx_status, gx_executor_open, const gx_model *model, const gx_options *options,
     gx_executor **out, gx_error *error) {
    gx_options plain = *options;
    if (strstr(options->backends, "cuda"))
        plain.backends = "cpu";
    return __real_gx_executor_open(model, &plain, out, error);
}

WRAP(gx_status, gx_dlpack_new, const gx_tensor *like, int cuda_device, struct DLManagedTensor **out,
     gx_error *error) {
    gx_tensor plain = on_host(like);
    simulated_counts[0]++;
    return __real_gx_dlpack_new(&plain, cuda_device, out, error);
}

WRAP(gx_status, gx_dlpack_view, const void *tensor, gx_tensor *out, gx_error *error) {
    gx_status status = __real_gx_dlpack_view(tensor, out, error);
    out->memory = GX_MEMORY_CUDA;
    out->data = (void *)((uintptr_t)out->data ^ device_bit);
    return status;
}

WRAP(gx_status, gx_tensor_copy, const gx_tensor *to, const gx_tensor *from, int cuda_device,
     gx_error *error) {
    gx_tensor target = on_host(to);
    gx_tensor source = on_host(from);
    simulated_counts[1]++;
    return __real_gx_tensor_copy(&target, &source, cuda_device, error);
}

WRAP(gx_status, gx_executor_set_input, gx_executor *executor, const char *name,
     const gx_tensor *tensor, gx_error *error) {
    gx_tensor plain = on_host(tensor);
    return __real_gx_executor_set_input(executor, name, &plain, error);
}

WRAP(gx_status, gx_executor_copy_output, gx_executor *executor, size_t index, const gx_tensor *into,
     gx_error *error) {
    gx_tensor plain = on_host(into);
    return __real_gx_executor_copy_output(executor, index, &plain, error);
}

/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming,performance-no-int-to-ptr)
 */
