# The package for browsers, in package/ of the build folder. The WebAssembly stands alone: web/src
# is all the JavaScript that it needs.
set(package ${PROJECT_BINARY_DIR}/package)

file(GLOB web_sources CONFIGURE_DEPENDS web/native/*.c)
add_executable(graphexec_web ${web_sources} $<TARGET_OBJECTS:gx_objects>)
target_link_libraries(graphexec_web PRIVATE gx_common)
set_target_properties(graphexec_web PROPERTIES OUTPUT_NAME graphexec SUFFIX .wasm
                      RUNTIME_OUTPUT_DIRECTORY ${package})

# The page calls these as they are. web/native marks its own.
set(exports
    aligned_alloc free _emscripten_stack_restore emscripten_stack_get_current
    gx_model_load gx_model_free gx_check_free
    gx_executor_close gx_executor_set_input gx_executor_want_output gx_executor_run
    gx_executor_plan gx_executor_output gx_executor_output_shape
    gx_decoder_close gx_decoder_append gx_decoder_rewind gx_decoder_tokens)
list(TRANSFORM exports PREPEND _)
list(JOIN exports , exports)

# conda-forge's Binaryen is older than Emscripten expects, and -O1 does without its optimiser.
# The memory's limit is GX_PAGE_MEMORY_END.
target_link_options(graphexec_web PRIVATE
    -O1 -Wl,--strip-all -Wno-version-check --no-entry -sSTANDALONE_WASM -sASSERTIONS=0
    -sSUPPORT_LONGJMP=wasm -sALLOW_MEMORY_GROWTH -sMAXIMUM_MEMORY=3840MB -sINITIAL_HEAP=1MB
    -sEXPORTED_FUNCTIONS=${exports})

file(GLOB web_modules CONFIGURE_DEPENDS web/src/*.mjs web/src/graphexec.d.mts)
foreach(file ${web_modules} LICENSE web/README.md)
    get_filename_component(name ${file} NAME)
    configure_file(${file} ${package}/${name} COPYONLY)
endforeach()
configure_file(web/package.json.in ${package}/package.json @ONLY)
configure_file(${GX_PROTOBUF_C_SOURCE}/LICENSE ${package}/LICENSE.protobuf-c COPYONLY)
configure_file(${GX_JSON_C_SOURCE}/COPYING ${package}/LICENSE.json-c COPYONLY)
configure_file(${EMSCRIPTEN_ROOT_PATH}/LICENSE ${package}/LICENSE.emscripten COPYONLY)
configure_file(${EMSCRIPTEN_ROOT_PATH}/system/lib/libc/musl/COPYRIGHT ${package}/LICENSE.musl COPYONLY)
if(GX_UNICODE_LICENCE)
    configure_file(${GX_UNICODE_LICENCE} ${package}/LICENSE.unicode COPYONLY)
endif()

# The example page, beside the package that it imports.
file(GLOB example_files CONFIGURE_DEPENDS web/example/*)
foreach(file ${example_files} models/digits/digits.onnx)
    get_filename_component(name ${file} NAME)
    configure_file(${file} ${PROJECT_BINARY_DIR}/example/${name} COPYONLY)
endforeach()
