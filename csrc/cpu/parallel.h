// Runs jobs on torch's OpenMP threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <new>

#include "real.h"

namespace sigmadepth {

// Saturated softmaxes give subnormal products, which cost about 100 cycles on some x86 processors.
struct FlushSubnormals {
#ifdef __x86_64__
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

// Partitions the jobs evenly, and calls `work(first, last)` on each partition. Threads take them in turn.
template <class Work>
const char* parallel_for(int64_t job_count, int thread_count, Work work, int partitions_per_thread = 1) {
  const int partition_count = std::min<int64_t>(thread_count * partitions_per_thread, job_count);
  std::atomic<const char*> error = nullptr;
#pragma omp parallel for schedule(static, 1) num_threads(thread_count) if (partition_count > 1)
  for (int partition = 0; partition < partition_count; ++partition) {
    try {
      [[maybe_unused]] const FlushSubnormals flush;
      work(job_count * partition / partition_count, job_count * (partition + 1) / partition_count);
    } catch (const std::bad_alloc&) {
      error = "out of memory";
    }
  }
  return error;
}

}  // namespace sigmadepth
