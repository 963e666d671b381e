// Tests that run on a GPU, or on each kind of device in turn.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include "core/error.hpp"

#if SPMUL_HAS_CUDA
#include "cuda/runtime.hpp"
#endif

namespace spmul::test {

/// Call from SetUp. Without a GPU the test is skipped, or fails if SPMUL_REQUIRE_GPU is 1.
inline void skip_without_gpu() {
  if (build_info().cuda_devices > 0) return;
  const char* required = std::getenv("SPMUL_REQUIRE_GPU");
  if (required != nullptr && std::string_view(required) == "1") FAIL() << "SPMUL_REQUIRE_GPU is 1, but there is no GPU";
  GTEST_SKIP() << "needs a GPU";
}

class GpuTest : public testing::Test {
  void SetUp() override { skip_without_gpu(); }
};

/// Instantiate with `host` under the prefix Cpu, and with `gpu()` under Gpu.
class DeviceTest : public testing::TestWithParam<Device> {
  void SetUp() override {
    if (GetParam().kind == SPMUL_CUDA) skip_without_gpu();
  }
};

using Bytes = std::vector<std::byte>;

/// Memory of exactly its size, so that the sanitizers see any access beyond it.
class Buffer {
 public:
  Buffer(Device device, std::size_t size) : device_(device), size_(size) {
    void* data = nullptr;
    if (device.kind == SPMUL_CPU) data_.reset(static_cast<std::byte*>(std::malloc(size)), std::free);
#if SPMUL_HAS_CUDA
    if (device.kind == SPMUL_CUDA) {
      cuda::check(cudaMalloc(&data, size), "allocating for a test");
      data_.reset(static_cast<std::byte*>(data), cudaFree);
    }
#endif
    static_cast<void>(data);
  }

  Buffer(Device device, std::span<const std::byte> bytes) : Buffer(device, bytes.size()) { write(bytes); }

  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] Device device() const { return device_; }

  void write(std::span<const std::byte> bytes, std::size_t offset = 0) const {
    copy(data() + offset, bytes.data(), bytes.size());
  }

  [[nodiscard]] Bytes read() const {
    Bytes bytes(size_);
    copy(bytes.data(), data(), size_);
    return bytes;
  }

 private:
  void copy(void* to, const void* from, std::size_t size) const {
    if (size == 0) return;
    if (device_.kind == SPMUL_CPU) std::memcpy(to, from, size);
#if SPMUL_HAS_CUDA
    if (device_.kind == SPMUL_CUDA) {
      cuda::check(cudaMemcpy(to, from, size, cudaMemcpyDefault), "copying for a test");
      cuda::check(cudaStreamSynchronize(nullptr), "waiting for a copy");
    }
#endif
  }

  Device device_;
  std::size_t size_;
  std::shared_ptr<std::byte> data_;
};

}  // namespace spmul::test
