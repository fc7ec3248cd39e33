// The arguments of a kernel. `fusion/backends/native.py` packs the same fields in the same order.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define INLINE __host__ __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define GPU_UNROLL UNROLL
#else
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
// For loops over arrays that fit in the registers of a GPU, but not of a CPU.
#define GPU_UNROLL _Pragma("GCC unroll 1")
#endif

namespace sigmadepth {

enum class Dtype : int64_t { kFloat32, kBfloat16, kFloat16, kUint8, kInt64, kFloat64 };

// A tensor as [images, members, pixels], with strides in bytes. `data` is null for an absent tensor.
struct View {
  char* data;
  Dtype dtype;
  int64_t image_stride, member_stride, pixel_stride;
  int32_t height, width;  // 0 unless they differ from the call's

  INLINE bool is_resized() const { return width != 0; }

  INLINE char* get_address(int64_t image, int member = 0, int64_t pixel = 0) const {
    return data + image * image_stride + pixel * pixel_stride + member * member_stride;
  }

  // Returns the entries of a per-image tensor at index `image`. A scalar is broadcast to every image.
  template <class T = float>
  INLINE T* get_entries(int64_t image) const {
    return reinterpret_cast<T*>(get_address(image));
  }

  INLINE float value_or(int64_t image, float fallback) const { return data ? *get_entries(image) : fallback; }
};

struct Call {
  int64_t image_count, member_count, pixel_count, height, width;
  float settings[16];
  // `mask` has the pixels' weights: floats, or bytes that count as 0 or 1.
  View target, mask, in[8], out[6];
};

// A histogram's sums are fixed-point integers, so the order of addition does not change them.
struct HistogramFormat {
  static constexpr int kBinCount = 1024;
  static constexpr float kFixedPointOne = 0x1p42f;
};

// The execution resources of a call.
struct Resources {
  char* scratch;
  int thread_count;  // on the CPU
  int device;        // on a GPU
  void* stream;      // on a GPU
};

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE int clamp(int value, int low, int high) { return value < low ? low : value > high ? high : value; }

template <class To, class From>
INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Adds to Σw, Σwx and Σwx² the moments that were accumulated about `pivot`. In double precision the square of
// a float is exact, so a large mean does not cancel the variance.
INLINE void add_moments(double* totals, double weight, double pivot, double first, double second) {
  totals[0] += weight;
  totals[1] += first + weight * pivot;
  totals[2] += second + pivot * (2 * first + weight * pivot);
}

INLINE float from_bfloat16(uint32_t bits) { return bit_cast<float>(bits << 16); }

// Rounds to the nearest, ties to even.
INLINE uint16_t to_bfloat16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace sigmadepth
