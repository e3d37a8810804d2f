# Finds json-c. It is linked statically where it can be, and its licence is at hand to go with it.
find_path(GX_JSON_C_HEADERS json-c/json.h)
find_library(GX_JSON_C_LIBRARY json-c)
if(NOT GX_JSON_C_HEADERS OR NOT GX_JSON_C_LIBRARY)
    message(FATAL_ERROR " graphexec needs json-c to build. Install it, then try again:\n"
                        "   apt-get install libjson-c-dev  # Debian, Ubuntu\n"
                        "   dnf install json-c-devel       # Fedora")
endif()

find_file(GX_JSON_C_LICENCE copyright PATHS ${GX_JSON_C_HEADERS}/../share/doc/libjson-c-dev
          NO_DEFAULT_PATH)
if(GX_JSON_C_LICENCE)
    gx_find_static_library(static_json_c json-c json_tokener_new)
endif()

add_library(gx_json_c UNKNOWN IMPORTED)
set_target_properties(gx_json_c PROPERTIES
    IMPORTED_LOCATION ${GX_JSON_C_LIBRARY}
    INTERFACE_INCLUDE_DIRECTORIES ${GX_JSON_C_HEADERS})
if(static_json_c)
    set_target_properties(gx_json_c PROPERTIES
        IMPORTED_LOCATION ${static_json_c}
        INTERFACE_LINK_OPTIONS LINKER:--exclude-libs,libjson-c.a)
endif()
