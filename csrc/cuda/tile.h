// Presents a thread's pixels to an operation as float32 values in registers.
//
// Neighbouring threads take neighbouring pixels, so accesses coalesce at any alignment. Each tensor's dtype
// is tested once for all its values, and nothing is decoded until every load is in flight.
#pragma once

#include "fragment.h"
// The operations need `Real` first.
#include "../ops/op.h"

namespace sigmadepth {

// The `Resizer` (see `Column` in resize.h) for calls in which all tensors have the same size.
struct IdentityResizer {
  static constexpr int kInputs = 0;
  static constexpr bool kAreAllResized = false;
};

// A thread's `kPixels` pixels are `step` apart. With capacity 0 the stacks stay in memory, and each use of a
// member goes through the cache.
template <class Op, int kPixels, int kCapacity, class Resizer = IdentityResizer>
struct Tile {
  static constexpr int kStacks = Op::kInputLayout.stacks;
  static constexpr int kMaps = Op::kInputLayout.maps;
  static constexpr int kArraySize = kCapacity ? kCapacity : 1;
  static constexpr int kPixelsPerAccess = 1;
  const Call& call;
  const int64_t image, index;
  const int member_count, step;
  Resizer* const resizer;
  RegisterFragment<kPixels, kArraySize> stacks[kStacks ? kStacks : 1];
  RegisterFragment<kPixels, 1> maps[kMaps ? kMaps : 1], targets, mask;

  struct Pixel {
    static constexpr int kCachedMemberCount = kCapacity;
    const Tile& tile;
    int i;

    INLINE char* address(const View& view, int member = 0) const {
      return view.get_address(tile.image, member, tile.index) + i * (tile.step * view.pixel_stride);
    }

    INLINE Real target() const { return tile.targets.get(i); }
    INLINE Real weight() const { return tile.mask.get(i); }

    INLINE Real load(int input, int member = 0) const {
      if (input >= kStacks) return tile.maps[input - kStacks].get(i);
      if (kCapacity) return tile.stacks[input].get(i, member);
      if constexpr (Resizer::kInputs > 0) {
        if (tile.is_input_resized(input)) return tile.resizer->read(input, member);
      }
      return load_scalar(tile.call.in[input], address(tile.call.in[input], member));
    }

    INLINE void store(int output, Real value, int member = 0) const {
      if constexpr (Resizer::kInputs > 0) {
        if (tile.is_output_resized(output)) return tile.resizer->add(output, member, value);
      }
      store_scalar(tile.call.out[output], address(tile.call.out[output], member), value);
    }

    template <class GetValue>
    INLINE void store_stack(int output, GetValue get_value) const {
      if constexpr (kCapacity == 0) {
        for_each_member([&](int k) { store(output, get_value(k), k); });
      } else {
        RegisterFragment<1, kCapacity> fragment;
        for_each_member([&](int k) { fragment.set(0, k, get_value(k)); });
        if (tile.is_output_resized(output))
          for_each_member([&](int k) { store(output, fragment.get(0, k), k); });
        else fragment.store(tile.call.out[output], address(tile.call.out[output]), tile.member_count);
      }
    }

    template <class Body>
    INLINE void for_each_member(Body body) const {
      iterate_members<kCapacity>(tile.member_count, body);
    }
  };

  INLINE Tile(const Call& call, int64_t image, int64_t index, int step = kThreads, Resizer* resizer = nullptr)
      : call(call),
        image(image),
        index(index),
        member_count(get_member_count<Op>(call)),
        step(step),
        resizer(resizer) {}

  INLINE bool is_input_resized(int input) const {
    return input < Resizer::kInputs && (Resizer::kAreAllResized || call.in[input].is_resized());
  }

  INLINE bool is_output_resized(int output) const {
    return output < Resizer::kInputs && output < Op::kResizedOutputCount &&
           (Resizer::kAreAllResized || call.out[output].is_resized());
  }

  INLINE char* get_base_address(const View& view) const { return view.get_address(image, 0, index); }

  template <class Body>
  INLINE void for_each_loaded_input(Body body) {
#pragma unroll
    for (int input = 0; input < kStacks + kMaps; ++input) {
      if (!call.in[input].data || is_input_resized(input)) continue;
      if (input >= kStacks) body(maps[input - kStacks], call.in[input]);
      else if (kCapacity) body(stacks[input], call.in[input]);
    }
  }

  INLINE void interpolate_inputs(int i) {
    resizer->next_row();
#pragma unroll
    for (int input = 0; input < Resizer::kInputs; ++input) {
      if (!is_input_resized(input)) continue;
      if constexpr (kStacks == 0) {
        maps[input].set(i, 0, resizer->read(input, 0));
      } else if constexpr (kCapacity > 0) {
        iterate_members<kCapacity>(member_count,
                                   [&](int k) { stacks[input].set(i, k, resizer->read(input, k)); });
      }
    }
  }

  template <class Variant>
  INLINE void run(const Variant& op, Accumulator<Op>* accumulators) {
    if (call.target.data) targets.load(call.target, get_base_address(call.target), step, 1);
    mask.load_weights(call.mask, get_base_address(call.mask), step);
    for_each_loaded_input([&](auto& fragment, const View& view) {
      fragment.load(view, get_base_address(view), step, member_count);
    });
    if constexpr (Resizer::kInputs > 0) interpolate_inputs(0);  // while those loads are in flight

    if (call.target.data) targets.decode(call.target, 1);
    mask.decode_weights(call.mask);
    for_each_loaded_input([&](auto& fragment, const View& view) { fragment.decode(view, member_count); });
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      if constexpr (Resizer::kInputs > 0) {
        if (i > 0) interpolate_inputs(i);
      }
      op.apply(Pixel{*this, i}, accumulators);
    }
  }
};

}  // namespace sigmadepth
