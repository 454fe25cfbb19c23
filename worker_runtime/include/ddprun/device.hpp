#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "ddprun/error.hpp"

struct CUstream_st;  // NOLINT(readability-identifier-naming): a cudaStream_t points to this

namespace ddprun {

// What a rank computes on: its GPU, or the host.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;

  // The stream for the program's own kernels; null on the host.
  virtual CUstream_st* stream() const = 0;

  // Waits for that stream. Unlike cudaStreamSynchronize it gives up, and notices a lost peer.
  virtual void wait() = 0;

  // Filled with zeros. Releasing waits for every collective that has been started.
  virtual void* allocate(std::size_t bytes) = 0;
  virtual void release(void* memory) noexcept = 0;

  // These wait for the stream, and for the copy.
  virtual void upload(void* to_device, const void* from_host, std::size_t bytes) = 0;
  virtual void download(void* to_host, const void* from_device, std::size_t bytes) = 0;
};

template <class T>
class DeviceArray {
 public:
  DeviceArray(Device& device, std::size_t size)
      : memory_(static_cast<T*>(device.allocate(size * sizeof(T))), Release{&device}),
        size_(size) {}

  DeviceArray(Device& device, const std::vector<T>& values) : DeviceArray(device, values.size()) {
    upload(values);
  }

  T* data() const { return memory_.get(); }
  std::size_t size() const { return size_; }

  void upload(const std::vector<T>& values) {
    check_range(0, values.size());
    device().upload(data(), values.data(), values.size() * sizeof(T));
  }

  std::vector<T> download() const { return download(0, size_); }

  std::vector<T> download(std::size_t first, std::size_t count) const {
    check_range(first, count);
    std::vector<T> values(count);
    device().download(values.data(), data() + first, count * sizeof(T));
    return values;
  }

 private:
  struct Release {
    void operator()(T* memory) const { device->release(memory); }

    Device* device;
  };

  Device& device() const { return *memory_.get_deleter().device; }

  void check_range(std::size_t first, std::size_t count) const {
    if (first > size_ || count > size_ - first)
      throw Error("a copy goes past the end of an array of " + std::to_string(size_) + " values");
  }

  std::unique_ptr<T, Release> memory_;
  std::size_t size_;
};

}  // namespace ddprun
