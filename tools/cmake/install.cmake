# What `cmake --install` installs, and how CPack packs it.
include(GNUInstallDirs)

install(TARGETS kvroute kvr_shared)
install(FILES src/kvroute.h TYPE INCLUDE)
# LuaJIT searches share/lua/5.1 under both /usr and /usr/local.
install(DIRECTORY lua/ DESTINATION ${CMAKE_INSTALL_DATADIR}/lua/5.1 FILES_MATCHING PATTERN *.lua)
install(DIRECTORY policies DESTINATION ${CMAKE_INSTALL_DATADIR}/kvroute)
install(DIRECTORY docs examples DESTINATION ${CMAKE_INSTALL_DOCDIR} PATTERN *.in EXCLUDE)

# Its paths are relative to the file itself, so they hold under any --prefix and in the package.
set(pkgconfig_dir ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
file(RELATIVE_PATH pkgconfig_to_include ${pkgconfig_dir} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(tools/cmake/kvroute.pc.in kvroute.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/kvroute.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# The man page quotes the executable's own --help, which a cross build cannot run.
if(NOT CMAKE_CROSSCOMPILING)
  add_custom_command(
    OUTPUT kvroute.1
    COMMAND ${CMAKE_COMMAND} -DKVROUTE=$<TARGET_FILE:kvroute> -DVERSION=${PROJECT_VERSION}
            -DOUTPUT=${PROJECT_BINARY_DIR}/kvroute.1 -P tools/cmake/manual.cmake
    DEPENDS kvroute docs/kvroute.1.in tools/cmake/manual.cmake
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    COMMENT "Writing the man page"
    VERBATIM)
  add_custom_target(manual ALL DEPENDS kvroute.1)
  install(FILES ${PROJECT_BINARY_DIR}/kvroute.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
endif()

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The kvroute project")
set(CPACK_PACKAGE_DESCRIPTION
    "kvroute follows the KV-cache events of vLLM and SGLang engines, and sends each
request to the engine that can answer it soonest. This package has the daemon,
the C library with its header, the LuaJIT modules and the shipped policies.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "luajit, lua-busted")
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON) # which also makes the package run ldconfig
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(CPack)
