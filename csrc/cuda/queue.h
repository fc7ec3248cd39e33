// Kernel launches, and sums over a warp.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace sigmadepth {

constexpr int kWarp = 32;

// Every thread of the warp must call it, and gets the same sum.
template <class T>
__device__ __forceinline__ T sum_over_warp(T value) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

// Queues work on one stream of one device, and records the first error.
class Queue {
  cudaStream_t stream_;
  cudaError_t status_;

 public:
  // This module links the CUDA runtime statically, so its current device may differ from torch's.
  Queue(int device, void* stream) : stream_(static_cast<cudaStream_t>(stream)) {
    int current = -1;
    status_ = cudaGetDevice(&current);
    if (status_ == cudaSuccess && current != device) status_ = cudaSetDevice(device);
  }

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), int64_t blocks, int thread_count,
              const Arguments&... arguments) {
    if (blocks > INT32_MAX) status_ = cudaErrorInvalidConfiguration;
    if (status_ != cudaSuccess) return;
    cudaLaunchConfig_t configuration = {};
    configuration.gridDim = dim3(blocks);
    configuration.blockDim = dim3(thread_count);
    configuration.stream = stream_;
    status_ = cudaLaunchKernelEx(&configuration, kernel, arguments...);
  }

  void fill_zeros(void* memory, int64_t bytes) {
    if (status_ == cudaSuccess) status_ = cudaMemsetAsync(memory, 0, bytes, stream_);
  }

  // Fails if the driver is too old, or if none of the compiled architectures matches the device.
  template <class Kernel>
  void probe_kernel(Kernel kernel) {
    cudaFuncAttributes attributes;
    if (status_ == cudaSuccess) status_ = cudaFuncGetAttributes(&attributes, kernel);
  }

  const char* error() const { return status_ == cudaSuccess ? nullptr : cudaGetErrorString(status_); }
};

}  // namespace sigmadepth
