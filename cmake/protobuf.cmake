# Finds protobuf-c. A wheel's build does without pkg-config, and links it statically if it can.
find_program(PROTOC_C protoc-c)
find_path(GX_PROTOBUF_C_HEADERS protobuf-c/protobuf-c.h)
if(SKBUILD)
    find_library(GX_PROTOBUF_C_LIBRARY protobuf-c)
    set(PROTOBUF_C_FOUND ${GX_PROTOBUF_C_LIBRARY})
else()
    find_package(PkgConfig REQUIRED)
    pkg_check_modules(PROTOBUF_C IMPORTED_TARGET libprotobuf-c)
endif()
if(NOT PROTOC_C OR NOT GX_PROTOBUF_C_HEADERS OR NOT PROTOBUF_C_FOUND)
    message(FATAL_ERROR " graphexec needs protobuf-c to build. Install it, then try again:\n"
                        "   apt-get install libprotobuf-c-dev protobuf-c-compiler  # Debian, Ubuntu\n"
                        "   dnf install protobuf-c-devel                           # Fedora")
endif()

gx_find_static_library(static_protobuf_c protobuf-c protobuf_c_version)
if(SKBUILD)
    add_library(PkgConfig::PROTOBUF_C UNKNOWN IMPORTED)
    set_target_properties(PkgConfig::PROTOBUF_C PROPERTIES
        IMPORTED_LOCATION ${GX_PROTOBUF_C_LIBRARY}
        INTERFACE_INCLUDE_DIRECTORIES ${GX_PROTOBUF_C_HEADERS})
    if(static_protobuf_c)
        set_property(TARGET PkgConfig::PROTOBUF_C PROPERTY IMPORTED_LOCATION ${static_protobuf_c})
    endif()
endif()
