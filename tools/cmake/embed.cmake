# Writes OUTPUT, a C file that defines the table of src/core/base/assets.h from the list FILES.
list(SORT FILES)
set(arrays "")
set(rows "")
set(count 0)
foreach(path IN LISTS FILES)
  file(READ "${path}" hex HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
  string(APPEND arrays "static const unsigned char file${count}[] = {${bytes}0};\n")
  string(APPEND rows "    {\"${path}\", {(const char *)file${count}, sizeof file${count} - 1}},\n")
  math(EXPR count "${count} + 1")
endforeach()
file(WRITE "${OUTPUT}" "#include \"core/base/assets.h\"\n${arrays}"
     "const kvr_asset kvr_assets[] = {\n${rows}    {0}};\n"
     "const size_t kvr_asset_count = ${count};\n")
