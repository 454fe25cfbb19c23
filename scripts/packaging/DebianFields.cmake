# What the .deb of an ordinary build and the portable one have in common.
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The ddprun project")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS dataset-fashion-mnist)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
    "Starts one worker per GPU on each node, as torchrun does. When a job fails,\nevery node names the same root cause and no process is left behind.")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA "${CMAKE_CURRENT_LIST_DIR}/postinst")
set(CPACK_PRE_BUILD_SCRIPTS "${CMAKE_CURRENT_LIST_DIR}/DebianLayout.cmake")
