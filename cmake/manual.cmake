# Writes OUTPUT: the manual page TEMPLATE, with the commands and options that `GX --help` lists.
execute_process(COMMAND ${GX} --help OUTPUT_VARIABLE help RESULT_VARIABLE status)
if(NOT status EQUAL 0 OR NOT help MATCHES "\nUsage:(\n.*)\n\nOptions:(\n.*)\n\nExit status")
    message(FATAL_ERROR "gx --help does not list the commands and options")
endif()
set(COMMANDS "${CMAKE_MATCH_1}")
set(OPTIONS "${CMAKE_MATCH_2}")

# On each line, two spaces or more part the term from its meaning.
foreach(part COMMANDS OPTIONS)
    string(REGEX REPLACE "\n +" "\n.TP\n.B " ${part} "${${part}}")
    string(REGEX REPLACE "  +" "\n\\\\&" ${part} "${${part}}")
    string(REPLACE "-" "\\-" ${part} "${${part}}")
    string(STRIP "${${part}}" ${part})
endforeach()
configure_file(${TEMPLATE} ${OUTPUT} @ONLY)
file(TOUCH ${OUTPUT})
