# Each tests/c/test_*.c is a cmocka program. One that exits with 77 was skipped.
enable_testing()
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

add_library(gx_test INTERFACE)
target_link_libraries(gx_test INTERFACE gx_program PkgConfig::CMOCKA)
target_compile_definitions(gx_test INTERFACE GX_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                                             GX_BINARY_DIR="${PROJECT_BINARY_DIR}")

set(test_libraries gx_test)
file(GLOB support_sources CONFIGURE_DEPENDS tests/c/support/*.c)
if(support_sources)
    add_library(gx_test_support STATIC ${support_sources})
    target_link_libraries(gx_test_support PUBLIC gx_test)
    set(test_libraries gx_test_support)
endif()

file(GLOB test_sources CONFIGURE_DEPENDS tests/c/test_*.c)
foreach(source ${test_sources})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE ${test_libraries})
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
endforeach()
set_tests_properties(test_exhaustion test_soak PROPERTIES TIMEOUT 7200) # for scripts/test --long

gx_add_plugin(plugin_quirks tests/c/plugins/quirks.c)
gx_add_plugin(plugin_from_the_future tests/c/plugins/quirks.c)
target_compile_definitions(plugin_quirks PRIVATE VERSION_SHIFT=0)
target_compile_definitions(plugin_from_the_future PRIVATE VERSION_SHIFT=1)
gx_add_plugin(old_nvrtc tests/c/plugins/old_nvrtc.c)
gx_add_plugin(instant_nvrtc tests/c/plugins/instant_nvrtc.c)
gx_add_plugin(recording_driver tests/c/plugins/recording_driver.c)
target_include_directories(recording_driver PRIVATE ${PROJECT_SOURCE_DIR})
set_target_properties(recording_driver PROPERTIES OUTPUT_NAME libcuda SUFFIX .so.1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/recording_driver)
# The loader runs this one before any sanitizer's library is there.
gx_add_plugin(hide_nvrtc tests/c/plugins/hide_nvrtc.c)
target_compile_options(hide_nvrtc PRIVATE -fno-sanitize=all)
target_link_options(hide_nvrtc PRIVATE -fno-sanitize=all)
add_dependencies(test_plugins graphexec moving_average plugin_quirks plugin_from_the_future)
add_dependencies(test_shared_library graphexec)
add_test(NAME example_classify
         COMMAND example_classify ${PROJECT_SOURCE_DIR}/models/digits/digits.onnx)
set_tests_properties(example_classify PROPERTIES PASS_REGULAR_EXPRESSION "digit: 1\n"
                     FAIL_REGULAR_EXPRESSION "Sanitizer")

include(cmake/fuzz.cmake)
