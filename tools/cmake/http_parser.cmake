# The parser of HTTP/1 heads: llhttp, or where that is not packaged its unmaintained predecessor.
# Only src/io/http/head_parser.c sees which.
set(KVR_LLHTTP_SOURCES "" CACHE PATH
    "Build llhttp from the C files in this folder; node-llhttp puts them in /usr/share/llhttp")
pkg_check_modules(LLHTTP QUIET IMPORTED_TARGET libllhttp)

if(KVR_LLHTTP_SOURCES)
  find_path(LLHTTP_HEADERS llhttp.h HINTS ${KVR_LLHTTP_SOURCES} ${KVR_LLHTTP_SOURCES}/../include
            PATH_SUFFIXES llhttp REQUIRED)
  file(GLOB llhttp_sources ${KVR_LLHTTP_SOURCES}/*.c)
  add_library(llhttp STATIC ${llhttp_sources})
  target_include_directories(llhttp SYSTEM PUBLIC ${LLHTTP_HEADERS})
  target_compile_options(llhttp PRIVATE -w)
  target_link_libraries(kvr_io PRIVATE llhttp)
elseif(LLHTTP_FOUND)
  target_link_libraries(kvr_io PRIVATE PkgConfig::LLHTTP)
else()
  find_library(HTTP_PARSER http_parser REQUIRED)
  target_link_libraries(kvr_io PRIVATE ${HTTP_PARSER})
  set_source_files_properties(src/io/http/head_parser.c PROPERTIES
                              COMPILE_DEFINITIONS KVR_NO_LLHTTP)
endif()
