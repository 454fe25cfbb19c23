# What find_package(ddprun) finds. install(EXPORT) would write a wheel's staging path into it.
include(CMakePackageConfigHelpers)
set(version_file "${CMAKE_CURRENT_BINARY_DIR}/ddprunConfigVersion.cmake")
write_basic_package_version_file("${version_file}" COMPATIBILITY AnyNewerVersion)
install(FILES package/ddprunConfig.cmake "${version_file}" DESTINATION "${DDPRUN_ROOT}lib/cmake/ddprun")
install(DIRECTORY include/ddprun DESTINATION "${DDPRUN_ROOT}include")
install(DIRECTORY example DESTINATION "${DDPRUN_ROOT}share/doc/ddprun")
