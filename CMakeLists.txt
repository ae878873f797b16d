cmake_minimum_required(VERSION 3.18)
project(kvroute VERSION 0.2.0 LANGUAGES C
        DESCRIPTION "A KV-cache-aware router for LLM serving, with policies in Lua")

option(KVR_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(KVR_WERROR "Treat warnings as errors, as tools/test does" OFF)
option(KVR_TSAN "Build with ThreadSanitizer" OFF)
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
                    -Wstrict-prototypes -Wmissing-prototypes $<$<BOOL:${KVR_WERROR}>:-Werror>
                    $<$<C_COMPILER_ID:GNU>:-Wno-format-truncation>)
if(KVR_SANITIZE OR KVR_FUZZ)
  add_compile_options(-O1 -UNDEBUG -fsanitize=address,undefined -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()
if(KVR_TSAN)
  add_compile_options(-O1 -UNDEBUG -fsanitize=thread)
  add_link_options(-fsanitize=thread)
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
pkg_check_modules(NETWORK REQUIRED IMPORTED_TARGET libzmq libevent)
pkg_check_modules(HIREDIS REQUIRED IMPORTED_TARGET hiredis)
pkg_check_modules(OPENSSL REQUIRED IMPORTED_TARGET openssl)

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

# add_layer(NAME [LIBRARY...]) builds src/NAME as kvr_NAME, on top of the layer before it. Its
# include path has a link to its own folder, not src/ itself, so it cannot include a later layer.
function(add_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${name}/*.c)
  list(FILTER sources EXCLUDE REGEX "/src/cli/main\\.c$")
  set(root ${PROJECT_BINARY_DIR}/layers/${name}/src)
  file(MAKE_DIRECTORY ${root})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/src/${name} ${root}/${name} SYMBOLIC)
  add_library(kvr_${name} STATIC ${sources})
  target_include_directories(kvr_${name} PUBLIC ${root})
  target_link_libraries(kvr_${name} PUBLIC ${top_layer} ${ARGN})
  set(top_layer kvr_${name} PARENT_SCOPE)
endfunction()

add_layer(core ${MSGPACK_LIBRARY} PkgConfig::LUAJIT PkgConfig::XXHASH Threads::Threads
          ${CMAKE_DL_LIBS} m)
add_layer(io PkgConfig::NETWORK PkgConfig::OPENSSL resolv)
include(tools/cmake/http_parser.cmake)
add_layer(fleet)
add_layer(dispatch)
add_layer(ha PkgConfig::HIREDIS)
add_layer(ports)
include(tools/cmake/picker.cmake OPTIONAL)
add_layer(daemon)
add_layer(sim)
add_layer(cli)

# The first layer is libkvroute.
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/src/kvroute.h
     ${PROJECT_BINARY_DIR}/layers/core/src/kvroute.h SYMBOLIC)
target_sources(kvr_core PRIVATE assets.c)
set_source_files_properties(src/core/base/status.c PROPERTIES
                            COMPILE_DEFINITIONS KVR_VERSION="${PROJECT_VERSION}")
add_library(kvr_shared SHARED $<TARGET_OBJECTS:kvr_core>)
target_link_libraries(kvr_shared PRIVATE kvr_core)
set_target_properties(kvr_shared PROPERTIES OUTPUT_NAME kvroute VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR})

add_executable(kvroute src/cli/main.c)
target_link_libraries(kvroute PRIVATE kvr_cli)

if(KVR_TESTS OR KVR_FUZZ)
  enable_testing()
  add_subdirectory(tests)
endif()
include(tools/cmake/install.cmake OPTIONAL)
