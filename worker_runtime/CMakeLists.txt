find_package(ZLIB QUIET)
if(NOT ZLIB_FOUND)
  ddprun_leave_out("the worker runtime and `train`" "zlib was not found")
  return()
endif()

# Each back end is a module that the runtime loads when it is chosen, so one program runs on
# machines with and without NVIDIA's libraries.
add_library(ddprun_runtime SHARED
  context/agent_link.cpp
  context/backend_loader.cpp
  context/context.cpp
  context/placement.cpp)
ddprun_expose_headers(ddprun_runtime worker_runtime)
target_link_libraries(ddprun_runtime PUBLIC ddprun_protocol PRIVATE ${CMAKE_DL_LIBS})

function(ddprun_install_library target)
  set_target_properties(${target} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${DDPRUN_LIB}" INSTALL_RPATH "$ORIGIN")
  install(TARGETS ${target} DESTINATION "${DDPRUN_ROOT}${DDPRUN_LIB}")
endfunction()

function(ddprun_add_backend name)
  add_library(ddprun_backend_${name} MODULE ${ARGN})
  target_link_libraries(ddprun_backend_${name} PRIVATE ddprun_runtime)
  target_link_options(ddprun_backend_${name} PRIVATE $<$<NOT:$<BOOL:${DDPRUN_SANITIZE}>>:LINKER:--no-undefined>)
  ddprun_install_library(ddprun_backend_${name})
endfunction()

ddprun_install_library(ddprun_runtime)
include(backends/Cpu.cmake)
include(backends/Cuda.cmake)

add_library(ddprun_training STATIC
  training/dataset.cpp
  training/idx_file.cpp
  training/mlp.cpp
  training/progress.cpp
  training/trainer.cpp)
target_link_libraries(ddprun_training PUBLIC ddprun_runtime PRIVATE ZLIB::ZLIB)

add_executable(train programs/train/main.cpp programs/train/options.cpp)
target_link_libraries(train PRIVATE ddprun_training CLI11::CLI11)
set_target_properties(train PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${DDPRUN_LIBEXEC}"
  INSTALL_RPATH "$ORIGIN/../../${DDPRUN_LIB}")
install(TARGETS train DESTINATION "${DDPRUN_ROOT}${DDPRUN_LIBEXEC}")
