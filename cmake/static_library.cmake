# Gives the static library lib<name>.a, if there is one that can be a part of a shared library.
# `function` is one that it defines.
function(gx_find_static_library result name function)
    string(MAKE_C_IDENTIFIER "GX_${name}_ARCHIVE" archive)
    string(TOUPPER ${archive} archive)
    find_library(${archive} lib${name}.a)
    set(${result} "" PARENT_SCOPE)
    if(${archive})
        include(CheckCSourceCompiles)
        set(CMAKE_REQUIRED_LINK_OPTIONS -shared -Wl,--exclude-libs,ALL)
        set(CMAKE_REQUIRED_LIBRARIES ${${archive}})
        check_c_source_compiles("void ${function}(void); int main(void) { ${function}(); }"
                                ${archive}_FITS)
        if(${archive}_FITS)
            set(${result} ${${archive}} PARENT_SCOPE)
        endif()
    endif()
endfunction()
