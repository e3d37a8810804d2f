#include "base/os/environment.h"

#include <stdlib.h>

const char *gx_env_or_empty(const char *name) {
    return secure_getenv(name);
}

const char *gx_env(const char *name) {
    const char *value = gx_env_or_empty(name);
    return value && *value ? value : NULL;
}
