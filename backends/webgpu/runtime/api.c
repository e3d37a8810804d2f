#include "backends/webgpu/runtime/api.h"

#include "base/os/environment.h"
#include "base/os/library.h"

enum {
    MAJOR_VERSION = 27
};

#define ENTRY_POINT(name) {"wgpu" #name, offsetof(gx_wgpu, name)},
static const gx_import entry_points[] = {GX_WGPU_FUNCTIONS(ENTRY_POINT)};

static const char *const library_paths[] = {
#ifdef GX_WGPU_LIBRARY
    GX_WGPU_LIBRARY,
#endif
    "libwgpu_native.so",
    "libwgpu_native-release.so",
};

static bool open_wheel(void *context, const char *path) {
    gx_wgpu *wgpu = context;
    wgpu->library = gx_library_open_for_good(path);
    return wgpu->library != NULL;
}

/* The library stays mapped, because threads run its destructors when they end. */
static gx_status open_library(gx_wgpu *wgpu, gx_error *error) {
    const char *chosen = gx_env("GX_WGPU_LIBRARY");
    if (chosen) {
        wgpu->library = gx_library_open_for_good(chosen);
        if (!wgpu->library)
            return gx_fail(error, GX_UNAVAILABLE, "GX_WGPU_LIBRARY cannot be opened: %s",
                           gx_library_error());
        return GX_OK;
    }
    for (size_t i = 0; i < GX_COUNT(library_paths); i++) {
        wgpu->library = gx_library_open_for_good(library_paths[i]);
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
    const char *missing =
        gx_library_import(wgpu->library, entry_points, GX_COUNT(entry_points), wgpu);
    if (missing)
        return gx_fail(error, GX_UNAVAILABLE, "the WebGPU library lacks %s; use wgpu-native %d",
                       missing, MAJOR_VERSION);

    /* Structures change between releases. A library built from source reports 0. */
    unsigned major = wgpu->GetVersion() >> 24;
    if (major != 0 && major != MAJOR_VERSION)
        return gx_fail(error, GX_UNAVAILABLE,
                       "the library is wgpu-native %u; set GX_WGPU_LIBRARY to release %d", major,
                       MAJOR_VERSION);
    return GX_OK;
}

void gx_wgpu_unload(gx_wgpu *wgpu) {
    gx_library_close(wgpu->library);
    wgpu->library = NULL;
}
