# The fast CPU backend. Its vector loops are compiled once for each instruction set.
file(GLOB cpu_sources CONFIGURE_DEPENDS backends/cpu/*.c)
list(FILTER cpu_sources EXCLUDE REGEX "/simd\\.c$")
target_sources(gx_objects PRIVATE ${cpu_sources})

# Lanes of several types share their memory.
set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS -fno-strict-aliasing)

function(gx_add_cpu_path name)
    string(TOUPPER ${name} upper)
    set(source ${generated}/simd_${name}.c)
    file(CONFIGURE OUTPUT ${source}
         CONTENT "#define GX_CPU_${upper}\n#include \"backends/cpu/simd.c\"\n")
    set(options -O3 -fno-math-errno -fno-trapping-math -ffp-contract=fast ${ARGN})
    if(GX_SANITIZE)
        list(APPEND options -O1)
    endif()
    set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${options}")
    target_sources(gx_objects PRIVATE ${source})
endfunction()

gx_add_cpu_path(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    gx_add_cpu_path(avx2 -mavx2 -mfma)
    gx_add_cpu_path(avx512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mprefer-vector-width=512)
endif()
