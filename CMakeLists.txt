cmake_minimum_required(VERSION 3.18)
project(graphexec VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "Runs ONNX models on CUDA, WebGPU or the CPU")

option(GX_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(GX_SANITIZE_THREADS "Build with ThreadSanitizer" OFF)
option(GX_COVERAGE "Count the lines that run, for gcov" OFF)
option(GX_FUZZ "Build the libFuzzer targets, with the sanitizers; needs clang" OFF)
option(GX_WERROR "Make warnings errors" ON)
option(GX_BUILD_TESTS "Build the cmocka tests" ON)
set(GX_WGPU_ROOT "" CACHE PATH "A folder that holds wgpu-native's headers and library")
set(GX_ONNXRUNTIME_ROOT "" CACHE PATH "A folder that holds ONNX Runtime's headers, for the provider")

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
if(NOT EMSCRIPTEN)
    set(CMAKE_POSITION_INDEPENDENT_CODE ON)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
string(REPLACE "-O3" "-O2" CMAKE_C_FLAGS_RELEASE "${CMAKE_C_FLAGS_RELEASE}")

add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wstrict-prototypes -Wvla
                    $<$<BOOL:${GX_WERROR}>:-Werror> -Wno-missing-field-initializers)
if(GX_FUZZ)
    set(GX_SANITIZE ON)
    add_compile_options(-fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp)
    add_link_options(-fsanitize=fuzzer-no-link)
endif()
if(GX_SANITIZE)
    add_compile_options(-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all
                        -fno-omit-frame-pointer)
    add_link_options(-fsanitize=address,undefined)
endif()
if(GX_SANITIZE_THREADS)
    add_compile_options(-O1 -g -fsanitize=thread)
    add_link_options(-fsanitize=thread)
endif()
if(GX_COVERAGE)
    # The counters hide from the compiler which paths set a variable.
    add_compile_options(-O1 --coverage -fprofile-abs-path -Wno-maybe-uninitialized)
    add_link_options(--coverage -Wl,--exclude-libs,libgcov.a)
endif()

# With paths taken from the tree's root, a wheel's build reuses the objects of any other.
find_program(GX_CCACHE ccache)
if(GX_CCACHE AND NOT CMAKE_C_COMPILER_LAUNCHER)
    set(CMAKE_C_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${GX_CCACHE})
endif()

set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})

if(EMSCRIPTEN)
    include(cmake/web_libraries.cmake)
else()
    find_package(Threads REQUIRED)
    include(cmake/static_library.cmake)
    include(cmake/protobuf.cmake)
    include(cmake/json_c.cmake)
    include(cmake/xxhash.cmake)
    set(libraries PkgConfig::PROTOBUF_C gx_json_c Threads::Threads ${CMAKE_DL_LIBS})
endif()

# What every part of the project compiles and links with.
add_library(gx_common INTERFACE)
target_include_directories(gx_common INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(gx_common SYSTEM INTERFACE ${generated} ${GX_XXHASH_HEADERS})
target_link_libraries(gx_common INTERFACE ${libraries} m)

# For the web, each file in a folder browser/ takes the place of its namesake in the folder above.
function(gx_choose_sources list)
    set(for_browser ${${list}})
    list(FILTER for_browser INCLUDE REGEX "/browser/[^/]*$")
    if(EMSCRIPTEN)
        list(TRANSFORM for_browser REPLACE "/browser(/[^/]*)$" "\\1")
    endif()
    list(REMOVE_ITEM ${list} ${for_browser})
    set(${list} ${${list}} PARENT_SCOPE)
endfunction()

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS
     base/*.c ir/*.c core/*.c backends/codegen/*.c backends/cpu_ref/*.c)
gx_choose_sources(library_sources)
file(GLOB backend_sources CONFIGURE_DEPENDS backends/*.c)
add_library(gx_objects OBJECT ${library_sources} ${backend_sources})
target_link_libraries(gx_objects PUBLIC gx_common)
target_compile_definitions(gx_objects PRIVATE GX_VERSION="${PROJECT_VERSION}")

# Builds each text file into a target: backends/cuda/kernels/map.cu is gx_source_map_cu.
function(gx_embed target)
    foreach(source ${ARGN})
        get_filename_component(file ${source} NAME)
        string(MAKE_C_IDENTIFIER "gx_source_${file}" name)
        add_custom_command(
            OUTPUT ${generated}/${name}.c
            COMMAND ${CMAKE_COMMAND} -DSOURCE=${source} -DNAME=${name}
                    -DOUTPUT=${generated}/${name}.c -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
            DEPENDS ${source} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake)
        target_sources(${target} PRIVATE ${generated}/${name}.c)
    endforeach()
endfunction()

include(cmake/onnx.cmake)
include(cmake/unicode.cmake)
include(cmake/webgpu.cmake)
include(cmake/cpu.cmake)
if(EMSCRIPTEN)
    include(cmake/web.cmake)
    return()
endif()

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS backends/cuda/*.c)
file(GLOB cuda_kernels CONFIGURE_DEPENDS backends/cuda/kernels/*)
target_sources(gx_objects PRIVATE ${cuda_sources})
gx_embed(gx_objects ${cuda_kernels})

add_library(graphexec_static STATIC $<TARGET_OBJECTS:gx_objects>)
set(static_dependencies protobuf-c json-c pthread ${CMAKE_DL_LIBS} m)
target_link_libraries(graphexec_static PUBLIC $<BUILD_INTERFACE:gx_common>
                      "$<INSTALL_INTERFACE:${static_dependencies}>")
set_target_properties(graphexec_static PROPERTIES OUTPUT_NAME graphexec EXPORT_NAME static)

add_library(graphexec SHARED $<TARGET_OBJECTS:gx_objects>)
target_link_libraries(graphexec PRIVATE gx_common)
target_include_directories(graphexec PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(graphexec PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

include(cmake/programs.cmake)
if(NOT SKBUILD)
    include(cmake/install.cmake)
endif()
include(cmake/python.cmake)
include(cmake/provider.cmake)
if(GX_BUILD_TESTS)
    include(cmake/tests.cmake)
endif()
