// usage: breaches RULE
// Breaks one of CUDA's or NCCL's rules, to show that the stand-ins notice. "none" breaks none.

#include <array>
#include <cstdio>
#include <cstring>
#include <string>

#include <cuda_runtime.h>
#include <nccl.h>

namespace {

// Thread 0 needs what the last one writes.
__global__ void mirror(float* values, bool has_barrier, bool is_divergent) {
  __shared__ float shared[4];  // NOLINT(modernize-avoid-c-arrays)
  shared[threadIdx.x] = static_cast<float>(threadIdx.x);
  if (has_barrier && (!is_divergent || threadIdx.x != 2)) __syncthreads();
  values[threadIdx.x] = shared[3 - threadIdx.x];
}

struct Span {
  const float* values;
  int count;
};

struct Spans {
  Span first;
  Span second;
};

__global__ void ignore(Spans /*spans*/) {}

// The last count and the padding behind it spell a host address, as on a stack that was used.
Spans spans_over(const float* values, const void* old_address) {
  Spans spans{.first = {}, .second = {.values = values, .count = 0}};
  std::memcpy(reinterpret_cast<char*>(&spans) + sizeof(spans) - sizeof(old_address),
              static_cast<const void*>(&old_address), sizeof(old_address));
  return spans;
}

void settle(ncclComm_t communicator) {
  for (ncclResult_t state = ncclInProgress; state == ncclInProgress;)
    ncclCommGetAsyncError(communicator, &state);
}

void drain(cudaStream_t stream) {
  while (cudaStreamQuery(stream) == cudaErrorNotReady) {
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::string rule = argv[argc - 1];
  std::array<float, 4> host{};
  void* memory = nullptr;
  cudaLaunchConfig_t launch{.gridDim = dim3(1), .blockDim = dim3(4)};
  cudaSetDevice(1);
  cudaStreamCreateWithPriority(&launch.stream, cudaStreamNonBlocking, 0);
  cudaMalloc(&memory, rule == "overrun" ? sizeof(float) : sizeof(host));
  auto* const values = static_cast<float*>(memory);

  ncclUniqueId id;
  ncclComm_t communicator = nullptr;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = rule == "blocking" ? 1 : 0;
  ncclGetUniqueId(&id);
  ncclCommInitRankConfig(&communicator, 1, id, 0, &config);
  if (rule != "call-before-polling") settle(communicator);
  if (rule == "wrong-device") cudaSetDevice(0);

  cudaLaunchKernelEx(&launch, mirror, rule == "host-pointer-in-kernel" ? host.data() : values,
                     rule != "no-barrier", rule == "divergent-barrier");
  if (rule == "host-pointer-in-struct")
    cudaLaunchKernelEx(&launch, ignore, spans_over(host.data(), nullptr));
  if (rule == "old-padding") cudaLaunchKernelEx(&launch, ignore, spans_over(values, host.data()));
  if (rule == "overrun") drain(launch.stream);
  float* const reduced = rule == "host-pointer" ? host.data() : values;
  ncclAllReduce(reduced, reduced, host.size(), ncclFloat32, ncclSum, communicator, launch.stream);
  if (rule == "work-before-polling") cudaMemsetAsync(values, 0, 1, launch.stream);
  settle(communicator);
  if (rule == "free-in-flight") cudaFree(values);
  if (rule != "copy-behind-work") drain(launch.stream);

  cudaMemcpyAsync(host.data(), values, sizeof(host), cudaMemcpyDeviceToHost, launch.stream);
  if (rule != "early-read") drain(launch.stream);
  std::printf("%g\n", rule == "host-read" ? values[0] : host[0]);
}
