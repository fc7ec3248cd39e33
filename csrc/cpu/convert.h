// Copies a run of pixels between a tensor of any dtype and stride and a dense row of float32.
#pragma once

#include <algorithm>

#include "lanes.h"

namespace sigmadepth {

// The float16 conversions have no branches, so that their loops vectorise on any target.
INLINE float from_float16(uint32_t half) {
  const uint32_t magnitude = half & 0x7fff;
  const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224 : 112) << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(int32_t(magnitude) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
}

INLINE uint16_t to_float16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  const int32_t magnitude = bits & 0x7fffffff;
  // The ULP of 0.5 is 2⁻²⁴, so adding it rounds to an integer number of subnormal steps.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
  const uint32_t normal = (uint32_t(magnitude) - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const uint32_t overflow = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  const uint32_t half = magnitude >= 143 << 23 ? overflow : magnitude < 113 << 23 ? subnormal : normal;
  return half | (bits >> 16 & 0x8000);
}

template <class From, class To, class Convert>
INLINE void copy_run(const void* from, int64_t from_stride, void* to, int64_t to_stride, int count,
                     Convert convert) {
  const From* __restrict source = static_cast<const From*>(from);
  To* __restrict destination = static_cast<To*>(to);
  const int64_t from_step = from_stride / sizeof(From);
  const int64_t to_step = to_stride / sizeof(To);
  constexpr int kLine = 32;  // half-precision values in a cache line
  int offset = 0;
  for (; from_step == 1 && to_step == 1 && offset + kLine <= count; offset += kLine) {
    // Prefetches the same offset in the next run of the tensor, whose dtype is the narrower.
    if constexpr (sizeof(To) < sizeof(From)) __builtin_prefetch(destination + offset + count);
    else __builtin_prefetch(source + offset + count);
#pragma GCC unroll 4
    for (int i = 0; i < kLine; ++i) destination[offset + i] = convert(source[offset + i]);
  }
  for (int i = offset; i < count; ++i) destination[i * to_step] = convert(source[i * from_step]);
}

inline void read_run(Dtype dtype, const char* from, int64_t stride, float* to, int count) {
  switch (dtype) {
    case Dtype::kBfloat16:
      return copy_run<uint16_t, float>(from, stride, to, 4, count,
                                       [](uint16_t x) { return from_bfloat16(x); });
    case Dtype::kFloat16:
      return copy_run<uint16_t, float>(from, stride, to, 4, count,
                                       [](uint16_t x) { return from_float16(x); });
    case Dtype::kUint8:
      return copy_run<uint8_t, float>(from, stride, to, 4, count, [](uint8_t x) { return x ? 1.f : 0.f; });
    default:
      return copy_run<float, float>(from, stride, to, 4, count, [](float x) { return x; });
  }
}

inline void write_run(Dtype dtype, const float* from, char* to, int64_t stride, int count) {
  switch (dtype) {
    case Dtype::kBfloat16:
      return copy_run<float, uint16_t>(from, 4, to, stride, count, [](float x) { return to_bfloat16(x); });
    case Dtype::kFloat16:
      return copy_run<float, uint16_t>(from, 4, to, stride, count, [](float x) { return to_float16(x); });
    case Dtype::kUint8:
      return copy_run<float, uint8_t>(from, 4, to, stride, count, [](float x) { return int32_t(x); });
    default:
      return copy_run<float, float>(from, 4, to, stride, count, [](float x) { return x; });
  }
}

typedef float Quad __attribute__((vector_size(16)));
typedef float UnalignedQuad __attribute__((vector_size(16), aligned(4)));
INLINE UnalignedQuad& quad_at(float* first) { return *reinterpret_cast<UnalignedQuad*>(first); }
INLINE Quad quad_at(const float* first) { return *reinterpret_cast<const UnalignedQuad*>(first); }

INLINE void transpose(Quad (&rows)[4]) {
  const auto low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
  const Quad a = low(rows[0], rows[2]);
  const Quad b = low(rows[1], rows[3]);
  const Quad c = high(rows[0], rows[2]);
  const Quad d = high(rows[1], rows[3]);
  rows[0] = low(a, b);
  rows[1] = high(a, b);
  rows[2] = low(c, d);
  rows[3] = high(c, d);
}

INLINE void transpose_4x4(const float* from, int from_step, float* to, int to_step) {
  Quad rows[4];
  for (int i = 0; i < 4; ++i) rows[i] = quad_at(from + i * from_step);
  transpose(rows);
  for (int i = 0; i < 4; ++i) quad_at(to + i * to_step) = rows[i];
}

// Between [pixels, members] and a row for each member. Both sizes are at least 4: the last blocks overlap.
template <bool kInterleave>
inline void transpose(float* interleaved, float* rows, int row_step, int pixel_count, int member_count) {
  for (int next_pixel = 0; next_pixel < pixel_count; next_pixel += 4) {
    for (int next_member = 0; next_member < member_count; next_member += 4) {
      const int pixel = std::min(next_pixel, pixel_count - 4);
      const int member = std::min(next_member, member_count - 4);
      float* block = interleaved + pixel * member_count + member;
      float* row = rows + member * row_step + pixel;
      __builtin_prefetch(block + 512);
      if (kInterleave) transpose_4x4(row, row_step, block, member_count);
      else transpose_4x4(block, member_count, row, row_step);
    }
  }
}

}  // namespace sigmadepth
