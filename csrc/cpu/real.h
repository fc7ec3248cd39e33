// `Real` on the CPU: a pack of the widest vectors that the compiler's target has.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "pack.h"

namespace sigmadepth {

using Real = Pack<Floats>;
using Predicate = Pack<Ints>;
using Index = Pack<Ints>;
using Bits = Pack<Words>;

INLINE Real to_real(Index x) {
  return partwise([](Ints part) { return __builtin_convertvector(part, Floats); }, x);
}

// Rounds towards 0.
INLINE Index to_index(Real x) {
  return partwise([](Floats part) { return __builtin_convertvector(part, Ints); }, x);
}

INLINE Real divide(Real a, Real b) { return a / b; }
INLINE Real reciprocal(Real x) { return 1.f / x; }
INLINE Real abs(Real x) { return reinterpret<Real>(reinterpret<Bits>(x) & 0x7fffffffu); }

// Both return `b` if either is NaN. Without the intrinsics, GCC compares and blends when one side is a
// constant.
INLINE Real maximum(Real a, Real b) {
  return partwise(
      [](Floats x, Floats y) -> Floats {
#if defined(__AVX512F__)
        return _mm512_max_ps(x, y);
#elif defined(__AVX2__)
        return _mm256_max_ps(x, y);
#else
        return x > y ? x : y;
#endif
      },
      a, b);
}

INLINE Real minimum(Real a, Real b) {
  return partwise(
      [](Floats x, Floats y) -> Floats {
#if defined(__AVX512F__)
        return _mm512_min_ps(x, y);
#elif defined(__AVX2__)
        return _mm256_min_ps(x, y);
#else
        return x < y ? x : y;
#endif
      },
      a, b);
}

// A bit for each lane.
INLINE uint32_t get_lane_bits(Predicate flag) {
  uint32_t bits = 0;
  for (int i = 0; i < kParts; ++i) {
    const Ints lanes = flag.part[i];
#if defined(__AVX512F__)
    bits |= uint32_t(_mm512_movepi32_mask(__m512i(lanes))) << i * kVectorLanes;
#elif defined(__AVX2__)
    bits |= _mm256_movemask_ps(__m256(lanes)) << i * kVectorLanes;
#else
    bits |= ((lanes[0] & 1) | (lanes[1] & 2) | (lanes[2] & 4) | (lanes[3] & 8)) << i * kVectorLanes;
#endif
  }
  return bits;
}

INLINE bool any(Predicate flag) {
  Ints lanes = flag.part[0];
  for (int i = 1; i < kParts; ++i) lanes |= flag.part[i];
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(lanes));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(lanes));
#else
  return lanes[0] | lanes[1] | lanes[2] | lanes[3];
#endif
}

// Lane i of the result is `values[lanes[i] % kVectorLanes]`.
#if defined(__AVX512F__)
INLINE Floats permute(Floats values, Ints lanes) { return _mm512_permutexvar_ps(__m512i(lanes), values); }
#elif defined(__AVX2__)
INLINE Floats permute(Floats values, Ints lanes) { return _mm256_permutevar8x32_ps(values, __m256i(lanes)); }
#endif

INLINE Real sqrt(Real x) {
  return partwise(
      [](Floats part) -> Floats {
#if defined(__AVX512F__)
        return _mm512_sqrt_ps(part);
#elif defined(__AVX2__)
        return _mm256_sqrt_ps(part);
#else
        return Floats{sqrtf(part[0]), sqrtf(part[1]), sqrtf(part[2]), sqrtf(part[3])};
#endif
      },
      x);
}

INLINE Index clamp(Index x, int low, int high) {
  return partwise(
      [&](Ints part) {
        const Ints lows = low - Ints{};
        const Ints highs = high - Ints{};
        part = part > lows ? part : lows;
        return part < highs ? part : highs;
      },
      x);
}

INLINE Real multiply_unfused(Real a, Real b) {
  return partwise(
      [](Floats product) {
#if defined(__x86_64__)
        asm("" : "+v"(product));
#else
        asm("" : "+m"(product));
#endif
        return product;
      },
      a * b);
}

// 2ⁿ times a minimax polynomial in the remainder, which is accurate to 1e-7. 2ⁿ is 0 at −88 and infinite
// at 89.
INLINE Real exp(Real x) {
  x = minimum(89.f - Real{}, maximum(-88.f - Real{}, x));
  const float rounder = 0x1.8p23f + 127;  // leaves n + 127 in the low bits
  const Real shifted = x * 1.44269504f + rounder;
  const Real r = x - (shifted - rounder) * 0.693147181f;
  const Real tail = ((0.00831252894f * r + 0.0418901161f) * r + 0.166671144f) * r + 0.499992318f;
  const Real power = reinterpret<Real>(reinterpret<Bits>(shifted) << 23);
  return ((tail * r + 1.f) * r + 1.f) * power;
}

// For x above 0: n ln 2 plus a minimax polynomial in a mantissa near 1, which is accurate to 2e-7.
INLINE Real log(Real x) {
  const Bits bits = reinterpret<Bits>(x);
  const Index n = reinterpret<Index>(bits - 0x3f3504f3u) >> 23;  // the constant is sqrt(½)
  const Real f = reinterpret<Real>(bits - (reinterpret<Bits>(n) << 23)) - 1.f;
  // Estrin's scheme: the loops are limited by the length of this dependency chain.
  const Real f2 = f * f;
  const Real low = (0.333347149f * f - 0.500003234f) * f2 + f;
  const Real middle = 0.199068818f * f - 0.249712281f;
  const Real high = (-0.100823822f * f + 0.161805151f) * f - 0.17243229f;
  const Real polynomial = (high * f2 + middle) * (f2 * f2) + low;
  return select(x < __builtin_inff(), to_real(n) * 0.693147181f + polynomial, x);
}

// A running sum of `Real`s, in one vector to reduce register pressure.
struct Sum {
  Floats lanes;

  INLINE void operator+=(Real x) {
    for (int i = 1; i < kParts; ++i) x.part[0] += x.part[i];
    lanes += x.part[0];
  }
};

// Σw, Σwd and Σwd², where d is the distance from a pivot: each lane's first value with a nonzero weight.
struct Moments {
  Floats weight, pivot, first, second;

  INLINE void add(Real x, Real weights) {
#pragma GCC unroll 4
    for (int i = 0; i < kParts; ++i) {
      pivot = weight > 0.f ? pivot : x.part[i];
      const Floats distance = x.part[i] - pivot;
      const Floats weighted = weights.part[i] * distance;
      weight += weights.part[i];
      first += weighted;
      second += weighted * distance;
    }
  }

  void add_to(double* totals) const {
    for (int i = 0; i < kVectorLanes; ++i) add_moments(totals, weight[i], pivot[i], first[i], second[i]);
  }
};

template <class Vector>
INLINE double sum_lanes(Vector vector) {
  double sum = 0;
  for (unsigned lane = 0; lane < sizeof vector / sizeof vector[0]; ++lane) sum += vector[lane];
  return sum;
}

}  // namespace sigmadepth
