# `cpack` in the build directory makes a .deb.
include("${CMAKE_CURRENT_LIST_DIR}/DebianFields.cmake")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libssl3 | libssl3t64")
include(CPack)
