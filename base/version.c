#include <graphexec.h>

const char *gx_version(void) {
    return GX_VERSION;
}
