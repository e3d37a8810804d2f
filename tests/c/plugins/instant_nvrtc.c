/* A stand-in for NVRTC 12.99 whose every kernel is a few zeros. With it, tests of which kernels are
 * compiled take no time to compile them. */
#define _DEFAULT_SOURCE 1 /* NOLINT(bugprone-reserved-identifier,readability-identifier-naming) */
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#pragma GCC diagnostic ignored "-Wunused-parameter"

/* NOLINTBEGIN(misc-unused-parameters,readability-identifier-naming) */

enum {
    CODE_BYTES = 64
};

static const int architectures[] = {80, 86, 89, 90, 100, 120};

EXPORTED int nvrtcVersion(int *major, int *minor) {
    *major = 12;
    *minor = 99;
    return 0;
}

EXPORTED int nvrtcGetNumSupportedArchs(int *out) {
    *out = sizeof architectures / sizeof *architectures;
    return 0;
}

EXPORTED int nvrtcGetSupportedArchs(int *out) {
    memcpy(out, architectures, sizeof architectures);
    return 0;
}

EXPORTED int nvrtcGetCUBINSize(void *program, size_t *out) {
    *out = CODE_BYTES;
    return 0;
}

EXPORTED int nvrtcGetCUBIN(void *program, char *out) {
    memset(out, 0, CODE_BYTES);
    return 0;
}

/* Fails on the thread whose id is $GX_TEST_BARRED_THREAD. */
EXPORTED int nvrtcCompileProgram(void) {
    const char *barred = getenv("GX_TEST_BARRED_THREAD");
    return barred && strtol(barred, NULL, 10) == syscall(SYS_gettid);
}

/* These ignore their arguments, which the C calling conventions allow. */
#define SUCCEEDS(name)                                                                             \
    EXPORTED int name(void) {                                                                      \
        return 0;                                                                                  \
    }

SUCCEEDS(nvrtcGetErrorString)
SUCCEEDS(nvrtcCreateProgram)
SUCCEEDS(nvrtcDestroyProgram)
SUCCEEDS(nvrtcGetProgramLogSize)
SUCCEEDS(nvrtcGetProgramLog)

/* NOLINTEND(misc-unused-parameters,readability-identifier-naming) */
