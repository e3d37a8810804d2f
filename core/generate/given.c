#include "core/generate/given.h"

#include <string.h>

gx_status gx_given_check(const gx_port *port, const gx_tensor *tensor, gx_tensor *out,
                         gx_error *error) {
    if (!tensor || tensor->memory != GX_MEMORY_HOST)
        return gx_fail(error, GX_INVALID_ARGUMENT, "'%.300s' needs a tensor on the host",
                       port->name);
    *out = *tensor;
    if (out->rank == port->rank + 1 && out->shape && out->shape[0] == 1) {
        out->rank--;
        out->shape++;
    }
    gx_port lenient = *port;
    if (gx_dtype_is_float(port->type) ? gx_dtype_is_float(out->type)
                                      : gx_dtype_is_integer(out->type))
        lenient.type = out->type;
    return gx_port_check(&lenient, out, error);
}

void gx_given_convert(const gx_tensor *tensor, gx_dtype type, void *out) {
    if (tensor->type == type) {
        memcpy(out, tensor->data, gx_tensor_bytes(tensor));
        return;
    }
    int64_t count = gx_tensor_count(tensor);
    for (int64_t index = 0; index < count; index++) {
        if (gx_dtype_is_float(type))
            gx_element_set_real(type, out, index,
                                gx_element_real(tensor->type, tensor->data, index));
        else
            gx_element_set_integer(type, out, index,
                                   gx_element_integer(tensor->type, tensor->data, index));
    }
}
