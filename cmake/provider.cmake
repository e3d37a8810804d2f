# The execution provider for ONNX Runtime. It needs that project's headers here, and links only to us.
find_path(GX_ONNXRUNTIME_HEADERS onnxruntime_ep_c_api.h
          HINTS ${GX_ONNXRUNTIME_ROOT} $ENV{GX_ONNXRUNTIME_ROOT} $ENV{CONDA_PREFIX}
                ${PROJECT_SOURCE_DIR}/.deps/onnxruntime
          PATH_SUFFIXES include include/onnxruntime include/onnxruntime/core/session onnxruntime)
if(NOT GX_ONNXRUNTIME_HEADERS)
    if(GX_ONNXRUNTIME_ROOT OR NOT "$ENV{GX_ONNXRUNTIME_ROOT}" STREQUAL "")
        message(FATAL_ERROR " GX_ONNXRUNTIME_ROOT has no headers of ONNX Runtime 1.23 or newer")
    endif()
    message(STATUS "The provider for ONNX Runtime is left out: set GX_ONNXRUNTIME_ROOT (see docs/provider.md)")
    return()
endif()

file(GLOB provider_sources CONFIGURE_DEPENDS provider/*.c)
add_library(gx_provider_objects OBJECT ${provider_sources})
target_include_directories(gx_provider_objects PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(gx_provider_objects SYSTEM PRIVATE ${GX_ONNXRUNTIME_HEADERS})

# `library` is the copy of graphexec that lies beside it.
function(gx_add_provider name library)
    add_library(${name} MODULE ${ARGN})
    target_link_libraries(${name} PRIVATE gx_provider_objects ${library} Threads::Threads)
    set_target_properties(${name} PROPERTIES INSTALL_RPATH $ORIGIN)
endfunction()

if(NOT SKBUILD)
    gx_add_provider(graphexec_provider graphexec)
    install(TARGETS graphexec_provider LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT Runtime)
endif()

if(TARGET gx_packaged)
    gx_add_provider(gx_packaged_provider gx_packaged)
    set_target_properties(gx_packaged_provider PROPERTIES
        OUTPUT_NAME graphexec_provider LIBRARY_OUTPUT_DIRECTORY ${package} BUILD_WITH_INSTALL_RPATH ON)
    add_dependencies(python gx_packaged_provider)
    if(SKBUILD)
        install(TARGETS gx_packaged_provider LIBRARY DESTINATION graphexec COMPONENT python)
    endif()
endif()

if(GX_BUILD_TESTS)
    gx_add_provider(provider_on_simulated_gpu graphexec tests/c/plugins/simulated_gpu.c)
    foreach(name backend_probe executor_open executor_set_input executor_copy_output dlpack_new
                 dlpack_view tensor_copy)
        target_link_options(provider_on_simulated_gpu PRIVATE -Wl,--wrap=gx_${name})
    endforeach()
endif()
