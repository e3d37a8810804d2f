# The Python package. The target `python` leaves it in python/graphexec under the build folder, and
# pip's build (SKBUILD) installs it as the component `python`.
if(NOT Python_EXECUTABLE AND DEFINED ENV{GX_PYTHON})
    set(Python_EXECUTABLE $ENV{GX_PYTHON})
endif()
find_program(Python_EXECUTABLE python3)
execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import sys, sysconfig; print(sys.version_info.minor, sysconfig.get_path('include'), int(bool(sysconfig.get_config_var('Py_GIL_DISABLED'))), sep=';', end='')"
    OUTPUT_VARIABLE python_facts ERROR_QUIET)
list(POP_FRONT python_facts python_minor python_headers is_free_threaded)
if(NOT EXISTS "${python_headers}/Python.h" OR python_minor LESS 10)
    if(SKBUILD)
        message(FATAL_ERROR " graphexec needs Python's headers to build: apt-get install python3-dev")
    endif()
    message(STATUS "The Python package is left out: it needs Python 3.10 and its headers")
    return()
endif()

set(package ${PROJECT_BINARY_DIR}/python/graphexec)

# The package's own copy of the library, under a name that no installed release can take.
add_library(gx_packaged SHARED $<TARGET_OBJECTS:gx_objects>)
target_link_libraries(gx_packaged PRIVATE gx_json_c Threads::Threads ${CMAKE_DL_LIBS} m
                      $<IF:$<BOOL:${static_protobuf_c}>,${static_protobuf_c},PkgConfig::PROTOBUF_C>)
target_link_options(gx_packaged PRIVATE -Wl,--exclude-libs,ALL)
set_target_properties(gx_packaged PROPERTIES
    OUTPUT_NAME graphexec-python LIBRARY_OUTPUT_DIRECTORY ${package})

file(GLOB native_sources CONFIGURE_DEPENDS python/native/*.c)
add_library(gx_native MODULE ${native_sources})
target_include_directories(gx_native PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(gx_native SYSTEM PRIVATE ${python_headers})
target_link_libraries(gx_native PRIVATE gx_packaged)
set_target_properties(gx_native PROPERTIES
    OUTPUT_NAME _native PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${package}
    INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON)
# The buffer protocol joined the stable ABI in 3.11. A free-threaded Python has no such ABI.
if(python_minor GREATER 10 AND NOT is_free_threaded)
    target_compile_definitions(gx_native PRIVATE Py_LIMITED_API=0x030B0000)
    set_target_properties(gx_native PROPERTIES SUFFIX .abi3.so)
endif()

add_custom_target(python ALL
    COMMAND ${CMAKE_COMMAND} -E copy_directory ${PROJECT_SOURCE_DIR}/python/graphexec ${package})
add_dependencies(python gx_native)

if(SKBUILD)
    install(TARGETS gx_packaged gx_native LIBRARY DESTINATION graphexec COMPONENT python)
    install(TARGETS gx RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
    if(static_json_c)
        install(FILES ${GX_JSON_C_LICENCE} RENAME json-c.txt
                DESTINATION ${SKBUILD_METADATA_DIR}/licenses COMPONENT python)
    endif()
    if(GX_UNICODE_LICENCE)
        install(FILES ${GX_UNICODE_LICENCE} RENAME unicode.txt
                DESTINATION ${SKBUILD_METADATA_DIR}/licenses COMPONENT python)
    endif()
    if(static_protobuf_c)
        # Its licence, which must go with it, is the first comment of its header.
        file(READ ${GX_PROTOBUF_C_HEADERS}/protobuf-c/protobuf-c.h header)
        string(FIND "${header}" "*/" end)
        string(SUBSTRING "${header}" 0 ${end} licence)
        file(WRITE ${PROJECT_BINARY_DIR}/protobuf-c.txt "${licence}*/\n")
        install(FILES ${PROJECT_BINARY_DIR}/protobuf-c.txt
                DESTINATION ${SKBUILD_METADATA_DIR}/licenses COMPONENT python)
    endif()
endif()
