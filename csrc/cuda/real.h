// `Real` on a GPU: one float, with the hardware's approximate elementary functions.
#pragma once

#include <cuda_fp16.h>

#include <cmath>

#include "../call.h"

namespace sigmadepth {

using Real = float;
using Sum = float;
using Predicate = bool;
using Index = int;
using Bits = uint32_t;

// The host versions exist only because the shared maths is compiled for both sides.
#ifdef __CUDA_ARCH__
INLINE Real reciprocal(Real x) { return __fdividef(1.f, x); }
INLINE Real multiply_unfused(Real a, Real b) { return __fmul_rn(a, b); }
INLINE Real exp(Real x) { return __expf(x); }
INLINE Real log(Real x) { return __logf(x); }
INLINE Real sqrt(Real x) { return x * rsqrtf(x); }  // for finite x above 0
#else
INLINE Real reciprocal(Real x) { return 1.f / x; }
INLINE Real multiply_unfused(Real a, Real b) { return a * b; }
INLINE Real exp(Real x) { return expf(x); }
INLINE Real log(Real x) { return logf(x); }
INLINE Real sqrt(Real x) { return sqrtf(x); }
#endif
INLINE Real abs(Real x) { return fabsf(x); }
INLINE Real to_real(Index x) { return x; }
INLINE Index to_index(Real x) { return x; }
INLINE bool any(Predicate flag) { return flag; }
INLINE Real maximum(Real a, Real b) { return a > b ? a : b; }
INLINE Real minimum(Real a, Real b) { return a < b ? a : b; }

template <class T>
INLINE T select(Predicate condition, T a, T b) {
  return condition ? a : b;
}

template <class To, class From>
INLINE To reinterpret(From from) {
  return bit_cast<To>(from);
}

// One Newton step makes x / x exactly 1. IEEE division would branch to a slow path at every target of 0.
INLINE Real divide(Real a, Real b) {
  const Real inverse = reciprocal(b);
  const Real estimate = a * inverse;
  return fmaf(fmaf(-estimate, b, a), inverse, estimate);
}

// Σw, Σwd and Σwd², where d is the distance from a pivot: the first value with a nonzero weight.
struct Moments {
  float weight, pivot, first, second;

  INLINE void add(Real x, Real pixel_weight) {
    pivot = weight > 0 ? pivot : x;
    const float distance = x - pivot;
    const float weighted = pixel_weight * distance;
    weight += pixel_weight;
    first += weighted;
    second += weighted * distance;
  }
};

constexpr int kLanes = 1;
INLINE Index get_lane_indices() { return 0; }
INLINE int get_first_lane(Index index) { return index; }
INLINE Real load_lanes(const float* first) { return *first; }
INLINE Real gather(const float* row, Index column) { return row[column]; }

template <int kStep>
INLINE Real gather_sorted(const float* row, int, Index column) {
  return row[column];
}

INLINE void store_lanes(float* first, Real value, int) { *first = value; }

struct alignas(8) Pair {
  float first, second;
};

INLINE void store_pairs(float* pairs, Real first, Real second, int) {
  *reinterpret_cast<Pair*>(pairs) = {first, second};
}

template <int kStride, int kArrayCount>
INLINE void gather_pairs(const float* const (&arrays)[kArrayCount], Index index, Real* results) {
  UNROLL
  for (int i = 0; i < kArrayCount; ++i) {
    const float* first = arrays[i] + kStride * int64_t(index);
    const Pair pair = kStride % 2 == 0 ? *reinterpret_cast<const Pair*>(first) : Pair{first[0], first[1]};
    results[2 * i] = pair.first;
    results[2 * i + 1] = pair.second;
  }
}

// Other warps hide the latency.
INLINE void prefetch(const float*) {}
INLINE void prefetch_to_l2(const float*) {}

// One block's histograms, in shared memory. Only 32-bit atomics are fast there, so a sum's rare carries go
// directly to `totals`.
struct Histograms : HistogramFormat {
  unsigned *counts, *sums;
  unsigned long long* totals;  // [histograms, bins, (count, sum)]

  // The bins are numbered through all histograms.
  INLINE void add(Index bin, Real fraction, Predicate valid) const {
#if defined(__CUDA_ARCH__) || !defined(__CUDACC__)
    if (!valid) return;
    const unsigned long long increment = fraction * kFixedPointOne;
    atomicAdd(&counts[bin], 1u);
    const unsigned long long carry = (atomicAdd(&sums[bin], unsigned(increment)) + increment) >> 32;
    if (carry) atomicAdd(&totals[2 * bin + 1], carry << 32);
#endif
  }
};

}  // namespace sigmadepth
