# Defines ddprun::runtime, the library that C++ and CUDA workers link.
if(TARGET ddprun::runtime)
  return()
endif()

# Through a link such as /lib, the headers would be looked for in the wrong place.
get_filename_component(_ddprun_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_ddprun_prefix "${_ddprun_prefix}/../../.." ABSOLUTE)
add_library(ddprun::runtime SHARED IMPORTED)
set_target_properties(ddprun::runtime PROPERTIES
  IMPORTED_LOCATION "${_ddprun_prefix}/lib/ddprun/libddprun_runtime.so"
  IMPORTED_SONAME libddprun_runtime.so
  INTERFACE_INCLUDE_DIRECTORIES "${_ddprun_prefix}/include"
  INTERFACE_COMPILE_FEATURES cxx_std_17)
unset(_ddprun_prefix)
