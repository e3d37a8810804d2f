#include "backends/cuda/runtime/nvrtc.h"

#include "base/os/background.h"
#include "base/os/environment.h"
#include "base/os/library.h"
#include "base/os/threads.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern const char gx_source_prelude_cuh[];
extern const char gx_source_elements_cuh[];

enum {
    OLDEST_MAJOR = 12,
    OLDEST_FOR_SM_90 = 1201, /* split-K sends its partial sums with st.async, of PTX 8.1 */
    MOST_ARCHS = 128,
    LOG_SHOWN = 700
};

typedef struct option {
    const char *text;
    int since; /* 1204 for NVRTC 12.4 */
} option;

/* NVRTC's own cache would start the driver, and keep a second copy of each kernel. */
static const option known_options[] = {{"--std=c++17", 0},
                                       {"--device-as-default-execution-space", 0},
                                       {"--disable-warnings", 0},
                                       {"--minimal", 1204},
                                       {"--no-cache", 1209}};

static const gx_import nvrtc_imports[] = {
    {"nvrtcVersion", offsetof(gx_nvrtc, version)},
    {"nvrtcGetErrorString", offsetof(gx_nvrtc, error_text)},
    {"nvrtcGetNumSupportedArchs", offsetof(gx_nvrtc, arch_count)},
    {"nvrtcGetSupportedArchs", offsetof(gx_nvrtc, archs)},
    {"nvrtcCreateProgram", offsetof(gx_nvrtc, create)},
    {"nvrtcDestroyProgram", offsetof(gx_nvrtc, destroy)},
    {"nvrtcCompileProgram", offsetof(gx_nvrtc, compile)},
    {"nvrtcGetProgramLogSize", offsetof(gx_nvrtc, log_size)},
    {"nvrtcGetProgramLog", offsetof(gx_nvrtc, log)},
    {"nvrtcGetCUBINSize", offsetof(gx_nvrtc, cubin_size)},
    {"nvrtcGetCUBIN", offsetof(gx_nvrtc, cubin)},
};

/* ---- Finding it ---- */

#define NVRTC_FILE "libnvrtc.so.[1-9][0-9]"
#define NVRTC_IN_WHEEL "nvidia/cu*/lib/" NVRTC_FILE

typedef struct search {
    gx_cuda_compiler *compiler;
    int arch;
    int newest_major;
    char refusal[200]; /* of the last one that was found and would not do */
} search;

static bool knows_arch(const gx_nvrtc *nvrtc, int arch) {
    int archs[MOST_ARCHS];
    int count = 0;
    if (nvrtc->arch_count(&count) != 0 || count > MOST_ARCHS || nvrtc->archs(archs) != 0)
        return false;
    for (int i = 0; i < count; i++) {
        if (archs[i] == arch)
            return true;
    }
    return false;
}

/* NVRTC opens this library by its bare name, which fails unless it is loaded or on the path. */
static void load_builtins(const gx_cuda_compiler *compiler, void *library) {
    char folder[GX_PATH_SIZE];
    char path[GX_PATH_SIZE];
    if (gx_library_folder(library, folder) &&
        snprintf(path, sizeof path, "%s/libnvrtc-builtins.so.%d.%d", folder, compiler->major,
                 compiler->minor) < (int)sizeof path)
        gx_library_close(gx_library_open_for_good(path));
}

static int release_of(const gx_cuda_compiler *compiler) {
    return compiler->major * 100 + compiler->minor;
}

static bool is_suitable(search *wanted) {
    gx_cuda_compiler *compiler = wanted->compiler;
    if (compiler->nvrtc.version(&compiler->major, &compiler->minor) != 0)
        return false;
    const char *problem = NULL;
    if (compiler->major < OLDEST_MAJOR)
        problem = "it is too old";
    else if (wanted->arch >= 90 && release_of(compiler) < OLDEST_FOR_SM_90)
        problem = "that takes 12.1 or newer";
    else if (compiler->major > wanted->newest_major)
        problem = "it is newer than the driver";
    else if (!knows_arch(&compiler->nvrtc, wanted->arch))
        problem = "it does not know that architecture";
    if (problem)
        (void)snprintf(wanted->refusal, sizeof wanted->refusal,
                       "NVRTC %d.%d cannot compile for this sm_%d, as %s", compiler->major,
                       compiler->minor, wanted->arch, problem);
    return !problem;
}

static bool try_library(void *context, const char *path) {
    search *wanted = context;
    void *library = gx_library_open_for_good(path);
    if (!library)
        return false;
    bool is_found = !gx_library_import(library, nvrtc_imports, GX_COUNT(nvrtc_imports),
                                       &wanted->compiler->nvrtc) &&
                    is_suitable(wanted);
    if (is_found)
        load_builtins(wanted->compiler, library);
    gx_library_close(library);
    return is_found;
}

/* `root` may be that of a toolkit or of a Python installation. */
static bool try_root(search *wanted, const char *root) {
    static const char *const patterns[] = {"lib64/" NVRTC_FILE, "lib/" NVRTC_FILE,
                                           "lib/python3*/*-packages/" NVRTC_IN_WHEEL};
    if (!root || root[0] != '/')
        return false;
    for (size_t i = 0; i < GX_COUNT(patterns); i++) {
        if (gx_find_files(root, patterns[i], try_library, wanted))
            return true;
    }
    return false;
}

static bool try_toolkits(search *wanted) {
    return try_root(wanted, gx_env("CUDA_HOME")) || try_root(wanted, gx_env("CUDA_PATH")) ||
           try_root(wanted, "/usr/local/cuda") ||
           gx_find_files("/usr/local", "cuda-*/lib*/" NVRTC_FILE, try_library, wanted);
}

static bool try_usual_places(search *wanted) {
    return gx_find_in_wheels(NVRTC_IN_WHEEL, try_library, wanted) ||
           try_library(wanted, "libnvrtc.so.13") || try_library(wanted, "libnvrtc.so.12") ||
           try_toolkits(wanted) || try_root(wanted, gx_env("VIRTUAL_ENV")) ||
           try_root(wanted, gx_env("CONDA_PREFIX"));
}

static gx_hash hash_text(gx_hash hash, const char *text) {
    return gx_hash_bytes(hash, text, strlen(text));
}

static gx_hash identify(int major, int minor) {
    gx_hash hash = gx_hash_integer((gx_hash){0}, (uint64_t)major);
    hash = gx_hash_integer(hash, (uint64_t)minor);
    for (size_t i = 0; i < GX_COUNT(known_options); i++)
        hash = hash_text(hash, known_options[i].text);
    return hash_text(hash_text(hash, gx_source_prelude_cuh), gx_source_elements_cuh);
}

gx_hash gx_cuda_portable_identity(void) {
    return identify(0, 0);
}

gx_status gx_cuda_compiler_load(gx_cuda_compiler *compiler, int arch, int newest_major,
                                gx_error *error) {
    search wanted = {compiler, arch, newest_major, "NVRTC (libnvrtc.so) was not found"};
    const char *named = gx_env("GX_NVRTC");
    if (named) {
        if (!try_library(&wanted, named))
            return gx_fail(error, GX_UNAVAILABLE,
                           "GX_NVRTC is '%.500s', but %s: set GX_NVRTC to the file of a suitable "
                           "library, or unset it",
                           named, wanted.refusal);
    } else if (!try_usual_places(&wanted)) {
        return gx_fail(
            error, GX_UNAVAILABLE,
            "%s: run `pip install nvidia-cuda-nvrtc%s --upgrade`, install the CUDA Toolkit, or set "
            "GX_NVRTC to the library's file",
            wanted.refusal, newest_major == OLDEST_MAJOR ? "-cu12" : "");
    }
    compiler->identity = identify(compiler->major, compiler->minor);
    return GX_OK;
}

/* ---- Compiling ---- */

char *gx_cuda_whole_source(const gx_allocator *allocator, int arch, const char *text) {
    char macro[32];
    (void)snprintf(macro, sizeof macro, "#define GPU_ARCH %d\n", arch);
    size_t size = strlen(macro) + strlen(gx_source_prelude_cuh) + strlen(gx_source_elements_cuh) +
                  strlen(text) + 1;
    char *source = gx_allocate(allocator, size, 1);
    if (source)
        (void)snprintf(source, size, "%s%s%s%s", macro, gx_source_prelude_cuh,
                       gx_source_elements_cuh, text);
    return source;
}

static gx_status report_log(const gx_nvrtc *nvrtc, const gx_allocator *allocator,
                            nvrtc_program program, int result, gx_error *error) {
    size_t size = 0;
    char *log = nvrtc->log_size(program, &size) == 0 ? gx_allocate(allocator, size + 1, 1) : NULL;
    bool has_log = log && nvrtc->log(program, log) == 0;
    gx_status status = gx_fail(error, GX_INTERNAL,
                               "a kernel did not compile (%s; GX_DUMP_KERNELS keeps sources): %.*s",
                               nvrtc->error_text(result), LOG_SHOWN, has_log ? log : "");
    gx_release(allocator, log);
    return status;
}

static gx_status compile_program(const gx_cuda_compiler *compiler, const gx_allocator *allocator,
                                 nvrtc_program program, const char *target, gx_cubin *out,
                                 gx_error *error) {
    const gx_nvrtc *nvrtc = &compiler->nvrtc;
    char architecture[48];
    (void)snprintf(architecture, sizeof architecture, "--gpu-architecture=%s", target);
    const char *options[GX_COUNT(known_options) + 1] = {architecture};
    int count = 1;
    for (size_t i = 0; i < GX_COUNT(known_options); i++) {
        if (known_options[i].since <= release_of(compiler))
            options[count++] = known_options[i].text;
    }
    int result = nvrtc->compile(program, count, options);
    if (result == 0)
        result = nvrtc->cubin_size(program, &out->size);
    if (result != 0)
        return report_log(nvrtc, allocator, program, result, error);
    out->bytes = gx_allocate(allocator, out->size, 1);
    if (!out->bytes)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for a compiled kernel");
    result = nvrtc->cubin(program, out->bytes);
    return result == 0 ? GX_OK : report_log(nvrtc, allocator, program, result, error);
}

static gx_status compile_source(const gx_cuda_compiler *compiler, const gx_allocator *allocator,
                                const char *source, const char *target, gx_cubin *out,
                                gx_error *error) {
    const gx_nvrtc *nvrtc = &compiler->nvrtc;
    nvrtc_program program = NULL;
    int result = nvrtc->create(&program, source, "kernel.cu", 0, NULL, NULL);
    if (result != 0)
        return gx_fail(error, GX_INTERNAL, "NVRTC did not start: %s", nvrtc->error_text(result));
    gx_status status = compile_program(compiler, allocator, program, target, out, error);
    nvrtc->destroy(&program);
    if (status != GX_OK) {
        gx_release(allocator, out->bytes);
        *out = (gx_cubin){0};
    }
    return status;
}

gx_status gx_cuda_compile_source(const gx_cuda_compiler *compiler, const gx_allocator *allocator,
                                 const char *source, const char *target, gx_cubin *out,
                                 gx_error *error) {
    static gx_use_count compiles; /* a fork would leave the child NVRTC's locks, taken */
    *out = (gx_cubin){0};
    if (!gx_use_begin(&compiles))
        return gx_fail(error, GX_UNAVAILABLE,
                       "NVRTC was compiling when this process was forked: fork earlier, or spawn");
    gx_status status = compile_source(compiler, allocator, source, target, out, error);
    gx_use_end(&compiles);
    static atomic_bool has_compiled;
    if (!atomic_exchange(&has_compiled, true))
        gx_background_renew_handler();
    return status;
}
