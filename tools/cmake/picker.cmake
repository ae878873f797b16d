# The endpoint picker's HTTP/2 and protobuf. Its message code is generated, and kept out of src/ so
# that neither the linters nor the project's warnings apply to it.
pkg_check_modules(PICKER REQUIRED IMPORTED_TARGET libnghttp2 libprotobuf-c)
find_program(PROTOC_C protoc-c REQUIRED)

set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
# At configure time, since clang-tidy reads the header without building anything.
set(proto_dir ${PROJECT_SOURCE_DIR}/src/ports/picker)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${proto_dir}/picker.proto)
if(${proto_dir}/picker.proto IS_NEWER_THAN ${generated}/picker.pb-c.c)
  execute_process(COMMAND ${PROTOC_C} --c_out=${generated} picker.proto
                  WORKING_DIRECTORY ${proto_dir} RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "protoc-c could not compile picker.proto")
  endif()
endif()
set_source_files_properties(${generated}/picker.pb-c.c PROPERTIES COMPILE_OPTIONS -w)
target_sources(kvr_ports PRIVATE ${generated}/picker.pb-c.c)
target_include_directories(kvr_ports SYSTEM PUBLIC ${generated})
target_link_libraries(kvr_ports PUBLIC PkgConfig::PICKER)
