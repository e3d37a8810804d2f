#include "backends/cpu/simd/quantized.h"
#include "base/os/environment.h"

#include <stdlib.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

extern const gx_cpu_loops gx_cpu_loops_portable, gx_cpu_loops_avx2, gx_cpu_loops_avx512;
extern const gx_cpu_products gx_cpu_products_portable, gx_cpu_products_avx2, gx_cpu_products_avx512;
extern const gx_cpu_code_loops gx_cpu_code_loops_portable, gx_cpu_code_loops_avx2,
    gx_cpu_code_loops_avx512;

/* Each needs all that the one before it does. */
static const gx_cpu_path paths[] = {
    {"portable", &gx_cpu_loops_portable, &gx_cpu_products_portable, &gx_cpu_code_loops_portable},
#ifdef __x86_64__
    {"avx2", &gx_cpu_loops_avx2, &gx_cpu_products_avx2, &gx_cpu_code_loops_avx2},
    {"avx512", &gx_cpu_loops_avx512, &gx_cpu_products_avx512, &gx_cpu_code_loops_avx512},
    {"avx512vnni", &gx_cpu_loops_avx512, &gx_cpu_products_avx512, &gx_cpu_code_loops_avx512},
#endif
};

static size_t widest_path(void) {
#ifdef __x86_64__
    unsigned words[4] = {0};
    bool has_f16c =
        __get_cpuid(1, &words[0], &words[1], &words[2], &words[3]) && (words[2] & bit_F16C) != 0;
    if (!has_f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return 0;
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512dq") ||
        !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512bw"))
        return 1;
    return __builtin_cpu_supports("avx512vnni") ? 3 : 2;
#else
    return 0;
#endif
}

gx_status gx_cpu_choose_path(const gx_cpu_path **out, gx_error *error) {
    const char *wanted = gx_env("GX_CPU_PATH");
    size_t widest = widest_path();
    *out = &paths[widest];
    if (!wanted)
        return GX_OK;
    for (size_t i = 0; i <= widest; i++) {
        *out = &paths[i];
        if (strcmp(wanted, paths[i].name) == 0)
            return GX_OK;
    }
    return gx_fail(error, GX_UNAVAILABLE,
                   "GX_CPU_PATH is '%.40s', which is no path that this processor has; unset it, or "
                   "name one from portable up to %s",
                   wanted, paths[widest].name);
}
