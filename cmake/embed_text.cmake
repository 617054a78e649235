# Writes the text file INPUT to OUTPUT as a C string called NAME.
file(READ ${INPUT} bytes HEX)
string(REGEX REPLACE "(................................)" "\\1\"\n\"" bytes "${bytes}")
string(REGEX REPLACE "([0-9a-f][0-9a-f])" "\\\\x\\1" bytes "${bytes}")
file(WRITE ${OUTPUT} "const char ${NAME}[] =\n\"${bytes}\";\n")
