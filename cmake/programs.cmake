# The command-line tool and the examples.

# Programs bring jemalloc and hand it to the library through gx_allocator. The sanitizers have an
# allocator of their own, and the gx in a wheel must need nothing but the C library.
add_library(gx_program INTERFACE)
target_link_libraries(gx_program INTERFACE graphexec_static)
if(NOT GX_SANITIZE AND NOT GX_SANITIZE_THREADS AND NOT SKBUILD)
    pkg_check_modules(JEMALLOC REQUIRED IMPORTED_TARGET jemalloc)
    target_link_libraries(gx_program INTERFACE PkgConfig::JEMALLOC)
    target_compile_definitions(gx_program INTERFACE GX_JEMALLOC)
endif()

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS cli/*.c)
add_executable(gx ${cli_sources})
target_link_libraries(gx PRIVATE gx_program)
file(GLOB page_sources CONFIGURE_DEPENDS cli/page/*)
gx_embed(gx ${page_sources})
add_custom_command(TARGET gx POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E create_symlink gx ${PROJECT_BINARY_DIR}/exec)

# Examples see only what a user sees: the public header and the shared library.
file(GLOB example_sources CONFIGURE_DEPENDS examples/*.c)
foreach(source ${example_sources})
    get_filename_component(name ${source} NAME_WE)
    add_executable(example_${name} ${source})
    target_link_libraries(example_${name} PRIVATE graphexec Threads::Threads)
endforeach()

# A plug-in is a library that sees only the public headers, and links nothing.
function(gx_add_plugin name source)
    add_library(${name} MODULE ${source})
    target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include)
    set_target_properties(${name} PROPERTIES PREFIX "")
endfunction()

gx_add_plugin(moving_average examples/plugin/moving_average.c)
