# The WebGPU backend. It needs wgpu-native's headers here, and opens the library at run time.
set(wgpu_hints ${GX_WGPU_ROOT} $ENV{GX_WGPU_ROOT} $ENV{CONDA_PREFIX})
if(SKBUILD)
    execute_process(
        COMMAND ${Python_EXECUTABLE} -c
                "import importlib.util as u; print(u.find_spec('wgpu').submodule_search_locations[0], end='')"
        OUTPUT_VARIABLE wgpu_package ERROR_QUIET)
    list(PREPEND wgpu_hints ${wgpu_package}/resources)
endif()
set(wgpu_folders include include/webgpu webgpu)
find_path(GX_WGPU_HEADER_FOLDER wgpu.h HINTS ${wgpu_hints} PATH_SUFFIXES ${wgpu_folders})
find_path(GX_WEBGPU_HEADER_FOLDER webgpu.h HINTS ${wgpu_hints} PATH_SUFFIXES ${wgpu_folders})
find_library(GX_WGPU_LIBRARY NAMES wgpu_native wgpu_native-release HINTS ${wgpu_hints}
             PATH_SUFFIXES lib)

if(NOT GX_WGPU_HEADER_FOLDER OR NOT GX_WEBGPU_HEADER_FOLDER)
    message(STATUS "WebGPU is left out: set GX_WGPU_ROOT to wgpu-native 27 (see docs/webgpu.md)")
    target_sources(gx_objects PRIVATE ${PROJECT_SOURCE_DIR}/backends/webgpu/absent.c)
    return()
endif()

file(GLOB_RECURSE webgpu_sources CONFIGURE_DEPENDS
     ${PROJECT_SOURCE_DIR}/backends/webgpu/runtime/*.c ${PROJECT_SOURCE_DIR}/backends/webgpu/wgsl/*.c)
gx_choose_sources(webgpu_sources)
file(GLOB webgpu_kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/backends/webgpu/kernels/*.wgsl)
target_sources(gx_objects PRIVATE ${webgpu_sources})
gx_embed(gx_objects ${webgpu_kernels})
set(wgpu_options -isystem${GX_WGPU_HEADER_FOLDER} -isystem${GX_WEBGPU_HEADER_FOLDER})
set_property(SOURCE ${webgpu_sources} APPEND PROPERTY COMPILE_OPTIONS ${wgpu_options})
if(GX_WGPU_LIBRARY AND NOT SKBUILD)
    set_property(SOURCE ${PROJECT_SOURCE_DIR}/backends/webgpu/runtime/api.c APPEND PROPERTY
                 COMPILE_DEFINITIONS GX_WGPU_LIBRARY="${GX_WGPU_LIBRARY}")
endif()

# These tests play an application that calls wgpu-native itself.
set_property(SOURCE ${PROJECT_SOURCE_DIR}/tests/c/test_webgpu_adopted.c
             ${PROJECT_SOURCE_DIR}/tests/c/test_webgpu_subgroups.c
             ${PROJECT_SOURCE_DIR}/tests/c/test_blockwise.c APPEND PROPERTY
             COMPILE_OPTIONS ${wgpu_options} -DGX_HAS_WEBGPU)
