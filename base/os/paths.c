/* The part of files.h that asks the system nothing. */
#include "base/os/files.h"

#include <string.h>

gx_mapping gx_skip_byte_order_mark(gx_mapping text) {
    static const uint8_t mark[] = {0xef, 0xbb, 0xbf};
    if (text.size < sizeof mark || memcmp(text.bytes, mark, sizeof mark) != 0)
        return text;
    return (gx_mapping){text.bytes + sizeof mark, text.size - sizeof mark};
}

bool gx_path_climbs_out(const char *path) {
    if (path[0] == '/')
        return true;
    for (const char *part = path; part; part = strchr(part, '/')) {
        part += *part == '/';
        if (strncmp(part, "..", 2) == 0 && (part[2] == '/' || part[2] == '\0'))
            return true;
    }
    return false;
}

const char *gx_path_folder(gx_arena *arena, const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? gx_arena_printf(arena, "%.*s", (int)(slash - path) + (slash == path), path)
                 : ".";
}
