if(DDPRUN_PORTABLE)
  set(CMAKE_FIND_LIBRARY_SUFFIXES .a)
  set(ZLIB_USE_STATIC_LIBS ON)
  # The host's own libraries would tie the result to the host's glibc.
  set(CMAKE_FIND_USE_CMAKE_SYSTEM_PATH OFF)
  set(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH OFF)
  add_link_options(-nostdlib++ -static-libgcc)
  string(APPEND CMAKE_CXX_STANDARD_LIBRARIES " -lm")
endif()

find_package(ZLIB QUIET)
if(NOT ZLIB_FOUND)
  ddprun_leave_out("the worker runtime, `train` and `probe`" "zlib was not found")
  return()
endif()

# Each back end is a module that the runtime loads when it is chosen, so one program runs on
# machines with and without NVIDIA's libraries.
add_library(ddprun_runtime SHARED
  collectives/collective_log.cpp
  collectives/communicator.cpp
  collectives/gradients.cpp
  collectives/operation.cpp
  context/agent_link.cpp
  context/backend_loader.cpp
  context/context.cpp
  context/deferred_sigterm.cpp
  context/membership.cpp
  context/nvidia_libraries.cpp
  context/read_placement.cpp
  context/run_worker.cpp
  context/snapshot_link.cpp
  context/state.cpp)
target_include_directories(ddprun_runtime PUBLIC include)

# What the back ends and the bundled programs see beyond the public headers.
add_library(ddprun_runtime_internals INTERFACE)
ddprun_expose_headers(ddprun_runtime_internals worker_runtime INTERFACE)
target_link_libraries(ddprun_runtime_internals INTERFACE ddprun_protocol Threads::Threads)
target_link_libraries(ddprun_runtime
  PRIVATE ddprun_runtime_internals nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
if(DDPRUN_PORTABLE)
  # The runtime holds the whole C++ library for the programs and the back ends. With a copy each,
  # one would not know of an exception that another has thrown.
  target_link_libraries(ddprun_runtime PRIVATE -Wl,--whole-archive -l:libstdc++.a -Wl,--no-whole-archive)
  target_link_options(ddprun_runtime PRIVATE ${DDPRUN_NO_UNDEFINED})
endif()

function(ddprun_install_library target)
  set_target_properties(${target} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${DDPRUN_LIB}" INSTALL_RPATH "$ORIGIN")
  install(TARGETS ${target} DESTINATION "${DDPRUN_ROOT}${DDPRUN_LIB}")
endfunction()

function(ddprun_add_backend name)
  add_library(ddprun_backend_${name} MODULE ${ARGN})
  target_link_libraries(ddprun_backend_${name} PRIVATE ddprun_runtime ddprun_runtime_internals)
  if(DDPRUN_PORTABLE)
    # A program's own BLAS or CUDA runtime must not take the place of parts of these.
    target_link_options(ddprun_backend_${name} PRIVATE LINKER:--exclude-libs,ALL LINKER:--gc-sections)
  endif()
  ddprun_install_library(ddprun_backend_${name})
endfunction()

function(ddprun_add_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ddprun_runtime ddprun_runtime_internals CLI11::CLI11)
  set_target_properties(${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${DDPRUN_LIBEXEC}"
    INSTALL_RPATH "$ORIGIN/../../${DDPRUN_LIB}")
  install(TARGETS ${name} DESTINATION "${DDPRUN_ROOT}${DDPRUN_LIBEXEC}")
endfunction()

ddprun_install_library(ddprun_runtime)
include(backends/Cpu.cmake)
include(backends/Cuda.cmake)
include(package/Package.cmake)

add_library(ddprun_training STATIC
  training/checkpoints.cpp
  training/dataset.cpp
  training/idx_file.cpp
  training/mlp.cpp
  training/progress.cpp
  training/safetensors.cpp
  training/trainer.cpp)
target_link_libraries(ddprun_training
  PUBLIC ddprun_runtime ddprun_runtime_internals
  PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB)

ddprun_add_program(train
  programs/train/consensus.cpp
  programs/train/main.cpp
  programs/train/options.cpp
  programs/train/saver.cpp)
target_link_libraries(train PRIVATE ddprun_training)
ddprun_add_program(probe programs/probe/main.cpp)
