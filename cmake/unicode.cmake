# Writes the tables of Unicode's general categories and scripts, from the Unicode Character Database.
# Without it they are empty, and a pattern that names a class is refused.
find_path(GX_UNICODE_DATA Scripts.txt PATHS /usr/share/unicode /usr/share/unicode/ucd
          DOC "The folder of the Unicode Character Database" NO_CMAKE_FIND_ROOT_PATH)
find_file(GX_UNICODE_LICENCE copyright PATHS ${GX_UNICODE_DATA}/../doc/unicode-data
          NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)

# A line of these files is "0041..005A ; Lu # ...", and the lines of one class are together.
function(gx_unicode_rows result file)
    file(READ ${file} text)
    string(REGEX REPLACE "#[^\n]*" "" text "${text}")
    string(REPLACE ";" " " text "${text}")
    string(REGEX MATCHALL "[0-9A-F.]+ +[A-Za-z_]+" lines "${text}")
    set(rows "")
    set(name "")
    foreach(line IN LISTS lines)
        string(REGEX MATCH "([0-9A-F]+)\\.*([0-9A-F]*) +(.+)" line "${line}")
        set(last "${CMAKE_MATCH_2}")
        if(last STREQUAL "")
            set(last ${CMAKE_MATCH_1})
        endif()
        if(NOT name STREQUAL CMAKE_MATCH_3)
            set(name ${CMAKE_MATCH_3})
            string(APPEND rows "-1}},\n{\"${name}\", (const int32_t[]){\n")
        endif()
        string(APPEND rows "0x${CMAKE_MATCH_1}, 0x${last},\n")
    endforeach()
    string(REGEX REPLACE "^-1}},\n" "" rows "${rows}-1}},\n")
    set(${result} "${rows}" PARENT_SCOPE)
endfunction()

if(GX_UNICODE_DATA)
    gx_unicode_rows(unicode_categories ${GX_UNICODE_DATA}/extracted/DerivedGeneralCategory.txt)
    gx_unicode_rows(unicode_scripts ${GX_UNICODE_DATA}/Scripts.txt)
else()
    message(STATUS "Patterns will lack Unicode classes; to have them, apt-get install unicode-data")
endif()
file(CONFIGURE OUTPUT ${generated}/gx_unicode_classes.c CONTENT [[
#include "base/unicode_classes.h"

const gx_unicode_class gx_unicode_categories[] = {
@unicode_categories@{0}};

const gx_unicode_class gx_unicode_scripts[] = {
@unicode_scripts@{0}};
]] @ONLY)
target_sources(gx_objects PRIVATE ${generated}/gx_unicode_classes.c)
