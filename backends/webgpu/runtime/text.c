/* Between C's strings and WebGPU's. */
#include "backends/webgpu/runtime/api.h"

#include <ctype.h>
#include <string.h>

WGPUStringView gx_wgpu_text(const char *text) {
    return (WGPUStringView){text, strlen(text)};
}

void gx_wgpu_copy_text(char *to, size_t capacity, WGPUStringView text) {
    size_t size = 0;
    for (size_t i = 0; text.data && i < text.length && text.data[i] && size + 1 < capacity; i++) {
        if (!isspace((unsigned char)text.data[i]))
            to[size++] = text.data[i];
        else if (size > 0 && to[size - 1] != ' ')
            to[size++] = ' ';
    }
    if (size > 0 && to[size - 1] == ' ')
        size--;
    to[size] = '\0';
}
