# The tests build these a second time, against stand-ins.
set(cuda_sources
  backends/cuda_backend.cpp
  collectives/nccl_link.cpp
  collectives/nccl_transport.cpp
  kernels/cuda_device.cpp
  kernels/cuda_events.cpp
  kernels/cuda_kernels.cpp)

set(left_out "the NCCL back end of the worker runtime")
if(NOT DDPRUN_CUDA)
  ddprun_leave_out("${left_out}" "DDPRUN_CUDA is off")
  return()
endif()

if(DDPRUN_PORTABLE_CUDA)
  set(CMAKE_CUDA_COMPILER "${DDPRUN_PORTABLE_CUDA}/bin/nvcc")
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE nvcc_says COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX REPLACE ".*release ([0-9.]+).*" "\\1" CUDAToolkit_VERSION "${nvcc_says}")
  set(toolkit "${DDPRUN_PORTABLE_CUDA}/targets/x86_64-linux")
  set(cuda_headers "${DDPRUN_PORTABLE_CUDA}/include" "${toolkit}/include")
  # cuBLAS and NCCL stay undefined, for the runtime to find on the machine that has the GPU.
  set(cuda_libraries "${toolkit}/lib/libcudart_static.a" ${CMAKE_DL_LIBS} rt)
else()
  find_package(CUDAToolkit 11.8 QUIET)
  if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT TARGET CUDA::cublas)
    ddprun_leave_out("${left_out}" "no CUDA toolkit with cuBLAS was found (put nvcc on PATH)")
    return()
  endif()
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_HOME PATH_SUFFIXES include)
  find_library(NCCL_LIBRARY nccl HINTS "${CUDAToolkit_LIBRARY_DIR}" ENV NCCL_HOME PATH_SUFFIXES lib)
  if(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
    ddprun_leave_out("${left_out}" "NCCL was not found (set NCCL_HOME)")
    return()
  endif()
  set(cuda_headers "${NCCL_INCLUDE_DIR}")
  set(cuda_libraries CUDA::cudart CUDA::cublas "${NCCL_LIBRARY}")
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  include("${CMAKE_CURRENT_LIST_DIR}/CudaArchitectures.cmake")
  ddprun_cuda_architectures("${CUDAToolkit_VERSION}" CMAKE_CUDA_ARCHITECTURES)
endif()
enable_language(CUDA)

# CMake 3.25 cannot ask nvcc for C++20, so the kernels are a C++17 target that includes only the
# two plain headers beside them.
add_library(ddprun_cuda_launches STATIC kernels/cuda_launches.cu)
set_target_properties(ddprun_cuda_launches PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY None)
target_compile_options(ddprun_cuda_launches PRIVATE -Wno-deprecated-gpu-targets)
if(DDPRUN_WERROR)
  target_compile_options(ddprun_cuda_launches PRIVATE --Werror all-warnings)
endif()

ddprun_add_backend(cuda ${cuda_sources})
set_target_properties(ddprun_backend_cuda PROPERTIES CUDA_RUNTIME_LIBRARY None)
target_include_directories(ddprun_backend_cuda SYSTEM PRIVATE ${cuda_headers})
target_link_libraries(ddprun_backend_cuda PRIVATE ddprun_cuda_launches ${cuda_libraries})
if(NOT DDPRUN_PORTABLE_CUDA)
  target_link_options(ddprun_backend_cuda PRIVATE ${DDPRUN_NO_UNDEFINED})
endif()
