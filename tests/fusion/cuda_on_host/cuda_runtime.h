// The subset of the CUDA runtime that runs csrc/cuda/driver.cu, unchanged, on the host.
//
// Blocks run sequentially. Each thread is a coroutine that yields at a barrier or a shuffle, so a missing
// barrier causes stale reads, and a divergent barrier is reported as a deadlock.
#pragma once

#undef _FORTIFY_SOURCE  // which forbids jumping between stacks
#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};
inline dim3 threadIdx, blockIdx, gridDim;

namespace host {

constexpr unsigned kMaxThreads = 1024, kWarp = 32;

struct Barrier {
  unsigned arrived_count, generation;
};

struct Thread {
  jmp_buf context;
  bool has_stack, is_finished;
  unsigned shuffle_count;
  alignas(64) char stack[1 << 15];
};

inline Thread threads[kMaxThreads];
inline jmp_buf scheduler;
inline std::function<void()> body;
inline unsigned block_size, event_count;
inline Barrier block_barrier, warp_barriers[kMaxThreads / kWarp];
inline double shuffle_buffers[2][kMaxThreads];

__attribute__((noinline)) inline void yield() {
  if (!_setjmp(threads[threadIdx.x].context)) _longjmp(scheduler, 1);
}

inline void wait(Barrier& barrier, unsigned party_count) {
  const unsigned generation = barrier.generation;
  ++event_count;
  if (++barrier.arrived_count == party_count) barrier = {0, generation + 1};
  while (barrier.generation == generation) yield();
}

inline void run_thread() {
  for (;;) {
    body();
    threads[threadIdx.x].is_finished = true;
    ++event_count;
    yield();
  }
}

__attribute__((noinline)) inline void resume(Thread& thread) {
  if (_setjmp(scheduler)) return;
  if (thread.has_stack) _longjmp(thread.context, 1);
  thread.has_stack = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {thread.stack, 0, sizeof thread.stack};
  makecontext(&start, run_thread, 0);
  setcontext(&start);
}

// Returns false on a deadlock. Odd blocks run their threads backwards, to expose races in both directions.
inline bool run_block() {
  for (unsigned i = 0; i < block_size; ++i) threads[i].is_finished = false, threads[i].shuffle_count = 0;
  for (;;) {
    const unsigned previous_event_count = event_count;
    bool all_finished = true;
    for (unsigned i = 0; i < block_size; ++i) {
      threadIdx.x = blockIdx.x % 2 ? block_size - 1 - i : i;
      if (!threads[threadIdx.x].is_finished) resume(threads[threadIdx.x]);
      all_finished &= threads[threadIdx.x].is_finished;
    }
    if (all_finished || event_count == previous_event_count) return all_finished;
  }
}

}  // namespace host

inline void __syncthreads() { host::wait(host::block_barrier, host::block_size); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int lanes) {
  double* values = host::shuffle_buffers[host::threads[threadIdx.x].shuffle_count++ % 2];
  values[threadIdx.x] = value;
  host::wait(host::warp_barriers[threadIdx.x / host::kWarp], host::kWarp);
  return values[threadIdx.x ^ lanes];
}

template <class T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorLaunchFailure };
using cudaStream_t = void*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchFailure ? "deadlock" : "invalid configuration";
}
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaMemsetAsync(void* memory, int byte, size_t size, cudaStream_t) {
  return memset(memory, byte, size), cudaSuccess;
}
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* configuration, Kernel kernel,
                               Arguments... arguments) {
  gridDim = configuration->gridDim;
  host::block_size = configuration->blockDim.x;
  if (configuration->gridDim.x == 0 || host::block_size > host::kMaxThreads)
    return cudaErrorInvalidConfiguration;
  host::body = [&] { kernel(arguments...); };
  for (blockIdx.x = 0; blockIdx.x < configuration->gridDim.x; ++blockIdx.x) {
    if (!host::run_block()) return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}
