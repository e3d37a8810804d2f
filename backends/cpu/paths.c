#include "backends/cpu/simd/estimators.h"
#include "backends/cpu/simd/quantized.h"
#include "base/os/environment.h"
#include "base/os/machine.h"

#include <stdlib.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

/* Each file of simd/ is compiled for some of the paths, and the others share those copies. */
#define DECLARE_FLOATS(path)                                                                       \
    extern const gx_cpu_loops gx_cpu_loops_##path;                                                 \
    extern const gx_cpu_products gx_cpu_products_##path;                                           \
    extern const gx_cpu_estimators gx_cpu_estimators_##path;                                       \
    extern const gx_cpu_code_loops gx_cpu_code_loops_##path
#define PATH(name, floats)                                                                         \
    {                                                                                              \
#name, &gx_cpu_loops_##floats, &gx_cpu_products_##floats, &gx_cpu_code_loops_##floats,     \
            &gx_cpu_byte_loops_##name, &gx_cpu_estimators_##floats                                 \
    }

DECLARE_FLOATS(portable);
DECLARE_FLOATS(avx2);
DECLARE_FLOATS(avx512);
extern const gx_cpu_byte_loops gx_cpu_byte_loops_portable, gx_cpu_byte_loops_avx2,
    gx_cpu_byte_loops_avxvnni, gx_cpu_byte_loops_avx512, gx_cpu_byte_loops_avx512vnni,
    gx_cpu_byte_loops_dotprod;

static bool always(void) {
    return true;
}

#ifdef __x86_64__
static bool has_avx2(void) {
    unsigned words[4] = {0};
    return __get_cpuid(1, &words[0], &words[1], &words[2], &words[3]) &&
           (words[2] & bit_F16C) != 0 && __builtin_cpu_supports("avx2") &&
           __builtin_cpu_supports("fma");
}

static bool has_avxvnni(void) {
    unsigned words[4] = {0};
    return has_avx2() && __get_cpuid_count(7, 1, &words[0], &words[1], &words[2], &words[3]) &&
           (words[0] & bit_AVXVNNI) != 0;
}

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
}

static bool has_avx512vnni(void) {
    return has_avx512() && __builtin_cpu_supports("avx512vnni");
}
#endif

/* The fastest come first. */
static const struct {
    gx_cpu_path path;
    bool (*is_supported)(void);
} paths[] = {
#if defined(__x86_64__)
    {PATH(avx512vnni, avx512), has_avx512vnni}, {PATH(avx512, avx512), has_avx512},
    {PATH(avxvnni, avx2), has_avxvnni},         {PATH(avx2, avx2), has_avx2},
#elif defined(__aarch64__)
    {PATH(dotprod, portable), gx_cpu_has_dot_products},
#endif
    {PATH(portable, portable), always},
};

gx_status gx_cpu_choose_path(const gx_cpu_path **out, gx_error *error) {
    const char *wanted = gx_env("GX_CPU_PATH");
    const char *widest = NULL;
    for (size_t i = 0; i < GX_COUNT(paths); i++) {
        *out = &paths[i].path;
        if (!paths[i].is_supported())
            continue;
        if (!wanted || strcmp(wanted, (*out)->name) == 0)
            return GX_OK;
        widest = widest ? widest : (*out)->name;
    }
    return gx_fail(error, GX_UNAVAILABLE,
                   "GX_CPU_PATH is '%.40s', which is no path that this processor has; unset it, or "
                   "name one from portable up to %s",
                   wanted, widest);
}
