// Moves a tensor's values between memory and a thread's registers, for any dtype.
#pragma once

#include "real.h"

namespace sigmadepth {

constexpr int kThreads = 256;

// A kernel of capacity C supports from C / 2 + 1 to C members, or from 1 to C if C is at most 6. Capacity 0
// supports any member count.
template <int kCapacity, class Body>
INLINE void iterate_members(int member_count, Body body) {
  if constexpr (kCapacity == 0) {
#pragma unroll 1
    for (int k = 0; k < member_count; ++k) body(k);
  } else {
    constexpr int kMinMemberCount = kCapacity <= 6 ? 1 : kCapacity / 2 + 1;
#pragma unroll
    for (int k = 0; k < kCapacity; ++k) {
      if (k >= kMinMemberCount && k >= member_count) break;
      body(k);
    }
  }
}

INLINE float from_float16(uint32_t bits) { return __half2float(__ushort_as_half(bits)); }

// Calls `body(encode)`, where `encode` converts a float to the storage type of `dtype`. Only maps can be
// uint8.
template <bool kIsMap, class Body>
INLINE void with_encoder(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat32) body([](float x) { return x; });
  else if (kIsMap && dtype == Dtype::kUint8) body([](float x) { return uint8_t(int(x)); });
  else if (dtype == Dtype::kBfloat16) body([](float x) { return to_bfloat16(x); });
  else body([](float x) { return __half_as_ushort(__float2half_rn(x)); });
}

// One tensor's values at `kPixels` pixels, `step` pixels apart, for up to `kCapacity` members.
template <int kPixels, int kCapacity>
struct RegisterFragment {
  uint32_t bits[kPixels][kCapacity] = {};  // if uninitialised, they would stay live across the whole loop

  INLINE float get(int i, int k = 0) const { return bit_cast<float>(bits[i][k]); }
  INLINE void set(int i, int k, float value) { bits[i][k] = bit_cast<uint32_t>(value); }

  template <class T>
  INLINE void load_as(const View& view, const char* first, int step, int member_count) {
    const int64_t stride = step * view.pixel_stride;
    iterate_members<kCapacity>(member_count, [&](int k) {
      const char* address = first;
#pragma unroll
      for (int i = 0; i < kPixels; ++i, address += stride) bits[i][k] = *reinterpret_cast<const T*>(address);
      first += view.member_stride;
    });
  }

  INLINE void load(const View& view, const char* first, int step, int member_count) {
    if (view.dtype == Dtype::kFloat32) load_as<uint32_t>(view, first, step, member_count);
    else load_as<uint16_t>(view, first, step, member_count);
  }

  template <class Convert>
  INLINE void convert(int member_count, Convert convert_value) {
    iterate_members<kCapacity>(member_count, [&](int k) {
#pragma unroll
      for (int i = 0; i < kPixels; ++i) set(i, k, convert_value(bits[i][k]));
    });
  }

  INLINE void decode(const View& view, int member_count) {
    if (view.dtype == Dtype::kBfloat16)
      convert(member_count, [](uint32_t half) { return from_bfloat16(half); });
    else if (view.dtype == Dtype::kFloat16)
      convert(member_count, [](uint32_t half) { return from_float16(half); });
  }

  // `load` and `decode` for a mask, which may also be bytes or absent.
  INLINE void load_weights(const View& view, const char* first, int step) {
    if (!view.data) convert(1, [](uint32_t) { return 1.f; });
    else if (view.dtype == Dtype::kUint8) load_as<uint8_t>(view, first, step, 1);
    else load(view, first, step, 1);
  }

  // `load_weights` of the pixels `step` times `indices` from `first`.
  INLINE void gather_weights(const View& view, const char* first, int step, const int* indices) {
    const auto gather_as = [&](auto element) {
#pragma unroll
      for (int i = 0; i < kPixels; ++i)
        bits[i][0] =
            *reinterpret_cast<const decltype(element)*>(first + indices[i] * step * view.pixel_stride);
    };
    if (!view.data) convert(1, [](uint32_t) { return 1.f; });
    else if (view.dtype == Dtype::kFloat32) gather_as(uint32_t{});
    else if (view.dtype == Dtype::kUint8) gather_as(uint8_t{});
    else gather_as(uint16_t{});
  }

  INLINE void decode_weights(const View& view) {
    if (view.dtype == Dtype::kUint8) convert(1, [](uint32_t byte) { return byte ? 1.f : 0.f; });
    else decode(view, 1);
  }

  INLINE void store(const View& view, char* first, int member_count) const {
    static_assert(kPixels == 1);
    with_encoder<kCapacity == 1>(view.dtype, [&](auto encode) {
      iterate_members<kCapacity>(member_count, [&](int k) {
        *reinterpret_cast<decltype(encode(0.f))*>(first) = encode(get(0, k));
        first += view.member_stride;
      });
    });
  }
};

INLINE float load_scalar(const View& view, const char* address) {
  RegisterFragment<1, 1> fragment;
  fragment.load(view, address, 0, 1);
  fragment.decode(view, 1);
  return fragment.get(0);
}

INLINE void store_scalar(const View& view, char* address, float value) {
  RegisterFragment<1, 1>{{{bit_cast<uint32_t>(value)}}}.store(view, address, 1);
}

}  // namespace sigmadepth
