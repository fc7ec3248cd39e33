// A tile in which a thread takes several neighbouring pixels with each access, if they are aligned.
//
// That saves address arithmetic and tests of dtypes, and it keeps as many bytes of half-precision tensors in
// flight as of float32 ones. Stacks must be in half precision. They stay packed until they are used, so they
// need no more registers than in the plain tile.
#pragma once

#include <type_traits>

#include "tile.h"

namespace sigmadepth {

template <class Op>
constexpr int kWideAccessPixels = Op::kInputLayout.stacks ? 2 : 4;

template <class T, int kCount>
struct alignas(kCount * sizeof(T)) AlignedArray {
  T values[kCount];
};

inline bool is_half(const View& view) {
  return view.dtype == Dtype::kBfloat16 || view.dtype == Dtype::kFloat16;
}

template <class Op>
bool supports_wide_tile(const Call& call) {
  const auto is_aligned = [](const View& view, bool is_stack) {
    const int64_t size = view.dtype == Dtype::kFloat32 ? 4 : is_half(view) ? 2 : 1;
    const int64_t offsets =
        reinterpret_cast<intptr_t>(view.data) | view.image_stride | (is_stack ? view.member_stride : 0);
    return !view.data || (view.pixel_stride == size && offsets % (kWideAccessPixels<Op> * size) == 0);
  };
  bool is_supported = call.pixel_count % kWideAccessPixels<Op> == 0 && is_aligned(call.target, false) &&
                      is_aligned(call.mask, false);
  for (int i = 0; i < Op::kInputLayout.stacks + Op::kInputLayout.maps; ++i) {
    const bool is_stack = i < Op::kInputLayout.stacks;
    is_supported &=
        is_aligned(call.in[i], is_stack) && (!is_stack || !call.in[i].data || is_half(call.in[i]));
  }
  for (int i = 0; i < Op::kOutputLayout.stacks + Op::kOutputLayout.maps; ++i)
    is_supported &= is_aligned(call.out[i], i < Op::kOutputLayout.stacks);
  return is_supported;
}

// A map's values at `kAccesses` runs of `kWidth` pixels, in any dtype.
template <int kAccesses, int kWidth>
struct WideFragment {
  uint32_t bits[kAccesses][kWidth] = {};

  INLINE float get(int i, int element) const { return bit_cast<float>(bits[i][element]); }

  // Loads the words that hold each run's elements of `kSize` bytes.
  template <int kSize>
  INLINE void load_as(const char* first) {
    constexpr int kBytes = kSize * kWidth;
    using Words =
        std::conditional_t<kBytes == 2, AlignedArray<uint16_t, 1>, AlignedArray<uint32_t, (kBytes + 3) / 4>>;
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) {
      const Words words = reinterpret_cast<const Words*>(first)[i * kThreads];
#pragma unroll
      for (int word = 0; word < (kBytes + 3) / 4; ++word) bits[i][word] = words.values[word];
    }
  }

  template <int kSize, class Convert>
  INLINE void unpack(Convert convert) {
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) {
#pragma unroll
      for (int element = kWidth - 1; element >= 0; --element) {
        const uint32_t packed = bits[i][element * kSize / 4] >> element * kSize % 4 * 8;
        bits[i][element] = bit_cast<uint32_t>(convert(packed & ((1 << 8 * kSize) - 1)));
      }
    }
  }

  INLINE void load(const View& view, const char* first) {
    if (view.dtype == Dtype::kFloat32) load_as<4>(first);
    else load_as<2>(first);
  }

  INLINE void decode(const View& view) {
    if (view.dtype == Dtype::kBfloat16) unpack<2>([](uint32_t half) { return from_bfloat16(half); });
    else if (view.dtype == Dtype::kFloat16) unpack<2>([](uint32_t half) { return from_float16(half); });
  }

  // `load` and `decode` for a mask, which may also be bytes or absent.
  INLINE void load_weights(const View& view, const char* first) {
    if (!view.data) unpack<1>([](uint32_t) { return 1.f; });
    else if (view.dtype == Dtype::kUint8) load_as<1>(first);
    else load(view, first);
  }

  INLINE void decode_weights(const View& view) {
    if (view.dtype == Dtype::kUint8) unpack<1>([](uint32_t byte) { return byte ? 1.f : 0.f; });
    else decode(view);
  }
};

template <class Op, int kAccesses, int kCapacity>
struct WideTile {
  static constexpr int kStacks = Op::kInputLayout.stacks;
  static constexpr int kMaps = Op::kInputLayout.maps;
  static constexpr int kArraySize = kCapacity ? kCapacity : 1;
  static constexpr int kPixelsPerAccess = kWideAccessPixels<Op>;
  static constexpr int kStep = kPixelsPerAccess * kThreads;
  const Call& call;
  const int64_t image, index;
  const int member_count;
  RegisterFragment<kAccesses, kArraySize> stacks[kStacks ? kStacks : 1];
  WideFragment<kAccesses, kPixelsPerAccess> maps[kMaps ? kMaps : 1], targets, mask;
  // Buffers a run's results until its last pixel's are computed. Of the output stacks, only the first fits in
  // registers.
  RegisterFragment<kPixelsPerAccess, kArraySize>
      pending[Op::kOutputLayout.stacks + Op::kOutputLayout.maps + 1];

  struct Pixel {
    static constexpr int kCachedMemberCount = kCapacity;
    WideTile& tile;
    int i, element;

    INLINE Real target() const { return tile.targets.get(i, element); }
    INLINE Real weight() const { return tile.mask.get(i, element); }

    INLINE Real load(int input, int member = 0) const {
      if (input >= kStacks) return tile.maps[input - kStacks].get(i, element);
      const uint32_t packed = tile.stacks[input].bits[i][member];
      const uint32_t half = element ? packed >> 16 : packed & 0xffff;
      return tile.call.in[input].dtype == Dtype::kBfloat16 ? from_bfloat16(half) : from_float16(half);
    }

    template <int kCount, class GetValue>
    INLINE void store_members(int output, GetValue get_value) const {
      const View& view = tile.call.out[output];
      char* address = view.get_address(tile.image, 0, tile.index + i * kStep);
      if (0 < output && output < Op::kOutputLayout.stacks) {
        RegisterFragment<1, kCount> fragment;
        iterate_members<kCount>(tile.member_count, [&](int k) { fragment.set(0, k, get_value(k)); });
        return fragment.store(view, address + element * view.pixel_stride, tile.member_count);
      }
      auto& results = tile.pending[output];
      iterate_members<kCount>(tile.member_count, [&](int k) { results.set(element, k, get_value(k)); });
      if (element + 1 < kPixelsPerAccess) return;
      with_encoder<kCount == 1>(view.dtype, [&](auto encode) {
        iterate_members<kCount>(tile.member_count, [&](int k) {
          AlignedArray<decltype(encode(0.f)), kPixelsPerAccess> run;
#pragma unroll
          for (int j = 0; j < kPixelsPerAccess; ++j) run.values[j] = encode(results.get(j, k));
          *reinterpret_cast<decltype(run)*>(address) = run;
          address += view.member_stride;
        });
      });
    }

    INLINE void store(int output, Real value) const {
      store_members<1>(output, [&](int) { return value; });
    }

    template <class GetValue>
    INLINE void store_stack(int output, GetValue get_value) const {
      store_members<kCapacity>(output, get_value);
    }

    template <class Body>
    INLINE void for_each_member(Body body) const {
      iterate_members<kCapacity>(tile.member_count, body);
    }
  };

  INLINE WideTile(const Call& call, int64_t image, int64_t index)
      : call(call), image(image), index(index), member_count(call.member_count) {}

  INLINE char* get_base_address(const View& view) const { return view.get_address(image, 0, index); }

  template <class Variant>
  INLINE void run(const Variant& op, Accumulator<Op>* accumulators) {
    if (call.target.data) targets.load(call.target, get_base_address(call.target));
    mask.load_weights(call.mask, get_base_address(call.mask));
#pragma unroll
    for (int input = 0; input < kStacks + kMaps; ++input) {
      const View& view = call.in[input];
      if (!view.data) continue;
      if (input >= kStacks) maps[input - kStacks].load(view, get_base_address(view));
      else stacks[input].template load_as<uint32_t>(view, get_base_address(view), kStep, member_count);
    }

    targets.decode(call.target);
    mask.decode_weights(call.mask);
#pragma unroll
    for (int input = kStacks; input < kStacks + kMaps; ++input) maps[input - kStacks].decode(call.in[input]);
#pragma unroll
    for (int pixel = 0; pixel < kPixelsPerAccess * kAccesses; ++pixel)
      op.apply(Pixel{*this, pixel / kPixelsPerAccess, pixel % kPixelsPerAccess}, accumulators);
  }
};

}  // namespace sigmadepth
