/* Stands in for NVRTC 12.0, which knows sm_90 but lacks instructions that our kernels use there. */
#define EXPORTED __attribute__((visibility("default")))

EXPORTED int nvrtcVersion(int *major, int *minor) {
    *major = 12;
    *minor = 0;
    return 0;
}

EXPORTED int nvrtcGetNumSupportedArchs(int *count) {
    *count = 2;
    return 0;
}

EXPORTED int nvrtcGetSupportedArchs(int *archs) {
    archs[0] = 80;
    archs[1] = 90;
    return 0;
}

EXPORTED const char *nvrtcGetErrorString(int result) {
    (void)result;
    return "the stand-in was chosen";
}

#define FAILING(name)                                                                              \
    EXPORTED int name(void) {                                                                      \
        return 1;                                                                                  \
    }

FAILING(nvrtcCreateProgram)
FAILING(nvrtcDestroyProgram)
FAILING(nvrtcCompileProgram)
FAILING(nvrtcGetProgramLogSize)
FAILING(nvrtcGetProgramLog)
FAILING(nvrtcGetCUBINSize)
FAILING(nvrtcGetCUBIN)
