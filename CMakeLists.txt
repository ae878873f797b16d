cmake_minimum_required(VERSION 3.18)
project(kvroute VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "A KV-cache-aware router for LLM serving, with policies in Lua")

option(KVR_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(KVR_TESTS "Build the tests and benchmarks, which need cmocka and jansson" OFF)
option(KVR_FUZZ "Build the libFuzzer targets; needs clang, and implies the two above" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "The build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wformat=2 -Wvla
                    -Wstrict-prototypes -Wmissing-prototypes -Werror
                    $<$<C_COMPILER_ID:GNU>:-Wno-format-truncation>)
if(KVR_SANITIZE OR KVR_FUZZ)
  add_compile_options(-O1 -UNDEBUG -fsanitize=address,undefined -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()
if(KVR_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
# Debian 13's msgpack-c.pc names a relative include path, which CMake refuses.
find_library(MSGPACK_LIBRARY NAMES msgpack-c msgpackc REQUIRED)
pkg_check_modules(LUAJIT REQUIRED IMPORTED_TARGET luajit)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(NETWORK REQUIRED IMPORTED_TARGET libzmq libevent hiredis)
find_library(HTTP_PARSER http_parser REQUIRED)

# The library opens no socket. Everything else under src/ belongs to the executable.
file(GLOB_RECURSE all_sources CONFIGURE_DEPENDS src/*.c)
set(library_pattern "^src/core/")
foreach(source IN LISTS all_sources)
  file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
  if(path MATCHES ${library_pattern})
    list(APPEND library_sources ${path})
  elseif(NOT path MATCHES "^src/cli/")
    list(APPEND service_sources ${path})
  else()
    list(APPEND cli_sources ${path})
  endif()
endforeach()

file(GLOB_RECURSE assets CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
     lua/* policies/*.lua src/*)
list(FILTER assets INCLUDE REGEX "^(lua/|policies/|src/.+/assets/)")
list(FILTER assets EXCLUDE REGEX "^policies/.*_spec\\.lua$")
add_custom_command(
  OUTPUT assets.c
  COMMAND ${CMAKE_COMMAND} "-DFILES=${assets}" -DOUTPUT=${PROJECT_BINARY_DIR}/assets.c
          -P tools/cmake/embed.cmake
  DEPENDS ${assets} tools/cmake/embed.cmake
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  COMMENT "Embedding the Lua modules, policies and pages"
  VERBATIM)

add_library(kvr_core STATIC ${library_sources} assets.c)
target_include_directories(kvr_core PUBLIC src)
target_link_libraries(kvr_core PUBLIC ${MSGPACK_LIBRARY} PkgConfig::LUAJIT PkgConfig::XXHASH
                      Threads::Threads ${CMAKE_DL_LIBS} m)
set_source_files_properties(src/core/base/status.c PROPERTIES
                            COMPILE_DEFINITIONS KVR_VERSION="${PROJECT_VERSION}")

add_library(kvr_shared SHARED $<TARGET_OBJECTS:kvr_core>)
target_link_libraries(kvr_shared PRIVATE kvr_core)
set_target_properties(kvr_shared PROPERTIES OUTPUT_NAME kvroute VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR})

add_library(kvr_service STATIC ${service_sources} src/cli/flags.c)
target_link_libraries(kvr_service PUBLIC kvr_core PkgConfig::NETWORK ${HTTP_PARSER} resolv)

add_executable(kvroute ${cli_sources})
target_link_libraries(kvroute PRIVATE kvr_service)

if(KVR_TESTS OR KVR_FUZZ)
  enable_testing()
  add_subdirectory(tests)
endif()
include(tools/cmake/install.cmake OPTIONAL)
