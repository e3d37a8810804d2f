/* For LD_AUDIT: hides each NVRTC outside the folder $GX_TEST_VISIBLE, such as the machine's own. */
#include <link.h>
#include <stdlib.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default")))

EXPORTED unsigned la_version(unsigned version) {
    return version;
}

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved. */
EXPORTED char *la_objsearch(const char *name, uintptr_t *cookie, unsigned flag) {
    (void)cookie;
    (void)flag;
    const char *visible = getenv("GX_TEST_VISIBLE");
    if (visible && strstr(name, "/libnvrtc.so") && strncmp(name, visible, strlen(visible)) != 0)
        return NULL;
    return (char *)name;
}
