#pragma once

// The GPU behind the stand-ins for CUDA, cuBLAS and NCCL, which are written from NVIDIA's
// documentation. It is as unhelpful as that allows. Work on a stream runs only when something that
// depends on it is polled, so a missing wait always gives stale data. Its memory cannot be touched
// at any other time, and comes full of NaNs.

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <string>

#include <cuda_runtime_api.h>

// A step returns whether it has finished, and is tried again until it has.
struct CUstream_st {  // NOLINT(readability-identifier-naming)
  int device = 0;
  std::deque<std::function<bool()>> steps;
  bool has_unsettled_call = false;  // NCCL has yet to put something here
};

namespace stand_in {

// Ends the process, since a program that breaks a rule may seem to work on a real GPU.
[[noreturn]] void breach(const std::string& rule);
void require(bool holds, const std::string& rule);

// Whether STAND_IN_FAULT, a list between commas, has this entry.
bool has_fault(const std::string& name);

int& current_device();
// The UUID behind an ordinal; empty if there is none.
std::string uuid_of(int device);

void* allocate(std::size_t bytes);
void release(void* memory);
bool is_device_memory(const void* pointer);
void require_device_range(const void* pointer, std::size_t bytes, const std::string& what);

void enqueue(cudaStream_t stream, const std::string& what, std::function<bool()> step);
// Stops early once `is_enough`.
void run(cudaStream_t stream, const std::function<bool()>& is_enough);

int& collectives_in_flight();

}  // namespace stand_in
