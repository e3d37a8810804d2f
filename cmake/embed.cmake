# Writes the text file SOURCE to OUTPUT as a C array called NAME that ends in a zero byte.
file(READ "${SOURCE}" hex HEX)
string(REGEX REPLACE "(................................)" "\\1\n" hex "${hex}")
string(REGEX REPLACE "([0-9a-f][0-9a-f])" "'\\\\x\\1'," bytes "${hex}")
file(WRITE "${OUTPUT}" "const char ${NAME}[] = {\n${bytes}0};\n")
