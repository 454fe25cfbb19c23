cmake_minimum_required(VERSION 3.25)
project(ddprun VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Multi-node launcher for distributed training")

option(DDPRUN_TESTS "Build the tests" OFF)
option(DDPRUN_CUDA "Build the NCCL back end where a CUDA toolkit is found" ON)
option(DDPRUN_WORKER_RUNTIME "Build the worker runtime and the bundled programs" ON)
option(DDPRUN_SELF_CONTAINED "Link the launcher against nothing but glibc, which starts sooner" ON)
set(DDPRUN_SANITIZE "" CACHE STRING "Sanitizers to build with, as in address,undefined")
option(CMAKE_UNITY_BUILD "Compile sources together" ON)
set(DDPRUN_UNIT target CACHE STRING "What is compiled together: a target, or a folder for quicker changes")
option(DDPRUN_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/scripts/cmake")
include(Components)
include(Dependencies)

add_subdirectory(rendezvous)
add_subdirectory(agent)
add_subdirectory(launcher)
if(DDPRUN_WORKER_RUNTIME)
  add_subdirectory(worker_runtime)
endif()
if(DDPRUN_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

install(FILES README.md DESTINATION "${DDPRUN_ROOT}share/doc/ddprun")
install(DIRECTORY docs DESTINATION "${DDPRUN_ROOT}share/doc/ddprun")
include(scripts/packaging/Debian.cmake)

ddprun_unify("${PROJECT_SOURCE_DIR}")
ddprun_report_left_out()
