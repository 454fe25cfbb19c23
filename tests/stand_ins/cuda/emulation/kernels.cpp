// The product's kernels, as they are, for a host compiler.

#include "worker_runtime/kernels/cuda_launches.cu"
