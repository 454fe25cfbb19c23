# CPack's settings for the .deb of a portable installation. `pack` adds the files and the version.
include("${CMAKE_CURRENT_LIST_DIR}/DebianFields.cmake")
set(CPACK_PACKAGE_NAME ddprun)
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Multi-node launcher for distributed training")
set(CPACK_PACKAGE_DESCRIPTION "${CPACK_DEBIAN_PACKAGE_DESCRIPTION}")
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libc6 (>= 2.17)")
