#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace ddprun::runtime {

// The memory that kernels and collectives work on: a GPU's, or the host's.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;

  // Filled with zeros.
  virtual void* allocate(std::size_t bytes) = 0;
  virtual void release(void* memory) noexcept = 0;

  // These wait for the work before them, and for the copy.
  virtual void upload(void* to_device, const void* from_host, std::size_t bytes) = 0;
  virtual void download(void* to_host, const void* from_device, std::size_t bytes) = 0;
};

template <class T>
class DeviceArray {
 public:
  DeviceArray(Device& device, std::size_t size)
      : device_(&device),
        memory_(static_cast<T*>(device.allocate(size * sizeof(T))), Release{&device}),
        size_(size) {}

  DeviceArray(Device& device, const std::vector<T>& values) : DeviceArray(device, values.size()) {
    upload(values);
  }

  T* data() const { return memory_.get(); }
  std::size_t size() const { return size_; }

  void upload(std::span<const T> values) {
    device_->upload(data(), values.data(), values.size_bytes());
  }

  std::vector<T> download(std::size_t first, std::size_t count) const {
    std::vector<T> values(count);
    device_->download(values.data(), data() + first, count * sizeof(T));
    return values;
  }

 private:
  struct Release {
    void operator()(T* memory) const { device->release(memory); }

    Device* device;
  };

  Device* device_;
  std::unique_ptr<T, Release> memory_;
  std::size_t size_;
};

}  // namespace ddprun::runtime
