#include "backends/webgpu/native/api.h"

#include "base/system.h"

#include <ctype.h>
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAJOR_VERSION = 27
};

typedef struct entry_point {
    const char *name;
    size_t offset;
} entry_point;

#define ENTRY_POINT(name) {"wgpu" #name, offsetof(gx_wgpu, name)},
static const entry_point entry_points[] = {GX_WGPU_FUNCTIONS(ENTRY_POINT)};

static const char *const library_paths[] = {
#ifdef GX_WGPU_LIBRARY
    GX_WGPU_LIBRARY,
#endif
    "libwgpu_native.so",
    "libwgpu_native-release.so",
};

/* The library stays mapped for good, because threads run its destructors when they end. */
static void *open_path(const char *path) {
    return dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
}

static bool open_wheel(void *context, const char *path) {
    gx_wgpu *wgpu = context;
    wgpu->library = open_path(path);
    return wgpu->library != NULL;
}

static gx_status open_library(gx_wgpu *wgpu, gx_error *error) {
    const char *chosen = secure_getenv("GX_WGPU_LIBRARY");
    if (chosen && *chosen) {
        wgpu->library = open_path(chosen);
        if (!wgpu->library)
            return gx_fail(error, GX_UNAVAILABLE, "GX_WGPU_LIBRARY cannot be opened: %s",
                           dlerror());
        return GX_OK;
    }
    for (size_t i = 0; i < GX_COUNT(library_paths); i++) {
        wgpu->library = open_path(library_paths[i]);
        if (wgpu->library)
            return GX_OK;
    }
    if (gx_find_in_wheels("wgpu/resources/libwgpu_native-release.so", open_wheel, wgpu))
        return GX_OK;
    return gx_fail(error, GX_UNAVAILABLE,
                   "wgpu-native was not found; run `pip install 'graphexec[webgpu]'` or "
                   "scripts/run, or set GX_WGPU_LIBRARY to the library of wgpu-native %d",
                   MAJOR_VERSION);
}

gx_status gx_wgpu_load(gx_wgpu *wgpu, gx_error *error) {
    GX_TRY(open_library(wgpu, error));
    for (size_t i = 0; i < GX_COUNT(entry_points); i++) {
        void *address = dlsym(wgpu->library, entry_points[i].name);
        if (!address)
            return gx_fail(error, GX_UNAVAILABLE, "the WebGPU library lacks %s; use wgpu-native %d",
                           entry_points[i].name, MAJOR_VERSION);
        memcpy((char *)wgpu + entry_points[i].offset, (const void *)&address, sizeof(address));
    }

    /* Structures change between releases. A library built from source reports 0. */
    unsigned major = wgpu->GetVersion() >> 24;
    if (major != 0 && major != MAJOR_VERSION)
        return gx_fail(error, GX_UNAVAILABLE,
                       "the library is wgpu-native %u; set GX_WGPU_LIBRARY to release %d", major,
                       MAJOR_VERSION);
    return GX_OK;
}

void gx_wgpu_unload(gx_wgpu *wgpu) {
    if (wgpu->library)
        dlclose(wgpu->library);
    wgpu->library = NULL;
}

typedef struct driver_search {
    size_t to_pass; /* drivers before the one that is wanted */
    char path[4096];
} driver_search;

static int find_driver(struct dl_phdr_info *object, size_t size, void *context) {
    (void)size;
    driver_search *search = context;
    if (!strstr(object->dlpi_name, "libvulkan") || search->to_pass-- > 0)
        return 0;
    (void)snprintf(search->path, sizeof(search->path), "%s", object->dlpi_name);
    return 1;
}

/* One search for each, as opening a library during a search could deadlock. */
void gx_wgpu_keep_drivers(void) {
    for (size_t kept = 0;; kept++) {
        driver_search search = {kept};
        if (!dl_iterate_phdr(find_driver, &search))
            return;
        void *driver = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
        if (driver)
            dlclose(driver);
    }
}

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
