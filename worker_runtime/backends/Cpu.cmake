find_path(GLOO_INCLUDE_DIR gloo/allreduce.h)
find_library(GLOO_LIBRARY gloo)
find_path(OPENBLAS_INCLUDE_DIR cblas.h PATH_SUFFIXES openblas-pthread openblas)
find_library(OPENBLAS_LIBRARY openblas)

if(NOT OPENBLAS_INCLUDE_DIR OR NOT OPENBLAS_LIBRARY)
  ddprun_leave_out("the CPU back end of the worker runtime" "OpenBLAS was not found")
  return()
endif()
if(NOT GLOO_INCLUDE_DIR OR NOT GLOO_LIBRARY)
  ddprun_leave_out("the CPU back end of the worker runtime" "Gloo was not found (add its prefix to CMAKE_PREFIX_PATH)")
  return()
endif()

ddprun_add_backend(cpu
  backends/cpu_backend.cpp
  collectives/gloo_mesh.cpp
  collectives/gloo_operations.cpp
  collectives/gloo_transport.cpp
  collectives/host_reductions.cpp
  kernels/cpu_kernels.cpp)
target_include_directories(ddprun_backend_cpu SYSTEM PRIVATE "${GLOO_INCLUDE_DIR}" "${OPENBLAS_INCLUDE_DIR}")
target_link_libraries(ddprun_backend_cpu PRIVATE "${GLOO_LIBRARY}" "${OPENBLAS_LIBRARY}" Threads::Threads)
target_link_options(ddprun_backend_cpu PRIVATE ${DDPRUN_NO_UNDEFINED})
# Lets the compiler vectorise the square root in AdamW, and keeps results alike on all processors.
target_compile_options(ddprun_backend_cpu PRIVATE -fno-math-errno -fopenmp-simd -ffp-contract=off $<$<CONFIG:Release>:-O3>)
