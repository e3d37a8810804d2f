# What the library needs, compiled for WebAssembly from the sources that scripts/build-web fetches.
set(GX_PROTOBUF_C_SOURCE "" CACHE PATH "The unpacked source of protobuf-c, for the web")
set(GX_JSON_C_SOURCE "" CACHE PATH "The unpacked source of json-c, for the web")
if(NOT EXISTS ${GX_PROTOBUF_C_SOURCE}/protobuf-c/protobuf-c.c
   OR NOT EXISTS ${GX_JSON_C_SOURCE}/json_object.c)
    message(FATAL_ERROR " A build for the web needs the sources of protobuf-c and json-c.\n"
                        " Run scripts/build-web, or set GX_PROTOBUF_C_SOURCE and GX_JSON_C_SOURCE.")
endif()

# Headers and programs come from this machine, and not from Emscripten's root.
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE NEVER)
list(APPEND CMAKE_SYSTEM_PREFIX_PATH /usr/local /usr)
find_program(PROTOC_C protoc-c REQUIRED)
include(cmake/xxhash.cmake)
configure_file(${GX_XXHASH_HEADERS}/xxhash.h ${generated}/xxhash.h COPYONLY)
set(GX_XXHASH_HEADERS ${generated}) # apart from the headers of the machine's C library

# ccache does not know emcc by its name, and spares a second run of it if it need not preprocess.
if(GX_CCACHE)
    set(CMAKE_C_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_COMPILERTYPE=clang
        CCACHE_DEPEND=1 ${GX_CCACHE})
endif()

# All but the CPU backend is compiled for size.
set(GX_SPEED_OPTIONS -O2)
string(REPLACE "-O2" "-Os" CMAKE_C_FLAGS_RELEASE "${CMAKE_C_FLAGS_RELEASE}")
add_compile_options(-msimd128 -sSUPPORT_LONGJMP=wasm)

add_library(gx_protobuf_c STATIC ${GX_PROTOBUF_C_SOURCE}/protobuf-c/protobuf-c.c)
target_include_directories(gx_protobuf_c SYSTEM PUBLIC ${GX_PROTOBUF_C_SOURCE})
target_compile_options(gx_protobuf_c PRIVATE -w)

# json-c's own configuration would link a program to learn each of these facts about the C library.
function(gx_configure_json_c folder)
    foreach(fact DECL_INFINITY DECL_ISINF DECL_ISNAN DECL_NAN FCNTL_H INTTYPES_H LIMITS_H OPEN
                 REALLOC SNPRINTF STDARG_H STDINT_H STDLIB_H STRCASECMP STRDUP STRERROR STRING_H
                 STRINGS_H STRNCASECMP STRTOLL STRTOULL SYS_TYPES_H UNISTD_H VASPRINTF VPRINTF
                 VSNPRINTF)
        set(HAVE_${fact} 1)
    endforeach()
    foreach(size INT=4 INT64_T=8 LONG=4 LONG_LONG=8 SIZE_T=4 SSIZE_T=4)
        string(REPLACE "=" ";" size SIZEOF_${size})
        list(GET size 0 name)
        list(GET size 1 ${name})
    endforeach()
    set(JSON_C_HAVE_INTTYPES_H 1)
    set(JSON_C_HAVE_STDINT_H 1)
    set(STDC_HEADERS 1)
    set(OVERRIDE_GET_RANDOM_SEED "do { int seed = 0; getentropy(&seed, 3); return seed; } while (0)")
    configure_file(${GX_JSON_C_SOURCE}/cmake/config.h.in ${folder}/config.h)
    configure_file(${GX_JSON_C_SOURCE}/cmake/json_config.h.in ${folder}/json_config.h)
    configure_file(${GX_JSON_C_SOURCE}/json.h.cmakein ${folder}/json.h @ONLY)
    file(GLOB headers ${GX_JSON_C_SOURCE}/*.h)
    file(COPY ${headers} DESTINATION ${folder})
endfunction()

gx_configure_json_c(${generated}/json-c)
set(json_c_sources arraylist debug json_object json_object_iterator json_tokener json_util linkhash
    printbuf random_seed strerror_override)
list(TRANSFORM json_c_sources REPLACE "(.+)" "${GX_JSON_C_SOURCE}/\\1.c")
add_library(gx_json_c STATIC ${json_c_sources})
target_include_directories(gx_json_c PRIVATE ${generated}/json-c)
target_compile_options(gx_json_c PRIVATE -w -include unistd.h)

set(libraries gx_protobuf_c gx_json_c)
