# What `cmake --install` and CPack give. Nothing installed names its prefix, so it can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/graphexec)
set(pkgconfig_folder ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

install(TARGETS graphexec graphexec_static EXPORT graphexec_targets
        LIBRARY COMPONENT Runtime NAMELINK_COMPONENT Development
        ARCHIVE COMPONENT Development
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS gx RUNTIME COMPONENT Runtime)
install(DIRECTORY include/ TYPE INCLUDE COMPONENT Development FILES_MATCHING PATTERN "*.h")
install(FILES LICENSE TYPE DOC COMPONENT Runtime)
if(static_json_c)
    install(FILES ${GX_JSON_C_LICENCE} RENAME LICENSE.json-c TYPE DOC COMPONENT Runtime)
endif()
if(GX_UNICODE_LICENCE)
    install(FILES ${GX_UNICODE_LICENCE} RENAME LICENSE.unicode TYPE DOC COMPONENT Runtime)
endif()

install(EXPORT graphexec_targets FILE graphexecConfig.cmake NAMESPACE graphexec::
        DESTINATION ${package_folder} COMPONENT Development)
write_basic_package_version_file(graphexecConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/graphexecConfigVersion.cmake DESTINATION ${package_folder}
        COMPONENT Development)

file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN static_dependencies " -l" pc_private_libraries)
configure_file(cmake/graphexec.pc.in graphexec.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/graphexec.pc DESTINATION ${pkgconfig_folder}
        COMPONENT Development)

# The manual page takes its commands and options from the program, which so must be able to run.
if(NOT CMAKE_CROSSCOMPILING)
    add_custom_command(
        OUTPUT gx.1
        COMMAND ${CMAKE_COMMAND} -DGX=$<TARGET_FILE:gx> -DVERSION=${PROJECT_VERSION}
                -DTEMPLATE=${PROJECT_SOURCE_DIR}/cli/gx.1.in -DOUTPUT=${PROJECT_BINARY_DIR}/gx.1
                -P ${PROJECT_SOURCE_DIR}/cmake/manual.cmake
        DEPENDS gx cli/gx.1.in cmake/manual.cmake)
    add_custom_target(manual ALL DEPENDS gx.1)
    install(FILES ${PROJECT_BINARY_DIR}/gx.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1
            COMPONENT Runtime)
endif()

if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
    set(CPACK_GENERATOR TGZ)
    set(CPACK_STRIP_FILES ON)
    set(CPACK_PACKAGE_CONTACT graphexec)
    set(CPACK_PACKAGE_VENDOR graphexec)
    set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
    set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
    set(CPACK_DEBIAN_PACKAGE_DEPENDS "libc6, libprotobuf-c1, libjemalloc2")
    if(NOT static_json_c)
        string(APPEND CPACK_DEBIAN_PACKAGE_DEPENDS ", libjson-c5")
    endif()
    include(CPack)
endif()
