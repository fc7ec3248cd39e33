// Reads resized inputs for a tile, and gathers their gradients from it. See ../resize.h.
//
// A thread iterates over the rows of one column of one band. For each resized input it caches the two
// adjacent input rows, interpolated horizontally, so it loads only when the input row changes. Their
// gradients are accumulated likewise. Threads write disjoint addresses and need no synchronisation.
#pragma once

#include "../resize.h"
#include "tile.h"

namespace sigmadepth {

// Short bands give more threads. Tall ones amortise the per-column setup, which dominates cheap operations.
template <class Op>
constexpr int kBandRows = Op::kInputLayout.stacks && Op::kResizedOutputCount ? 16 : 32;

// Only the first `kResized` inputs can differ from the call's size. With `kHaveOneSize`, they all do, and
// have the same size.
template <class Op, int kCapacity, int kResized, bool kHaveOneSize = false>
class Column {
  static constexpr int kCachedMemberCount = Op::kInputLayout.stacks ? kCapacity : 1;  // in registers
  static constexpr int kArraySize = kCachedMemberCount ? kCachedMemberCount : 1;
  // Operations without stacks have enough registers to prefetch each row one iteration ahead.
  static constexpr bool kPrefetches = Op::kInputLayout.stacks == 0;

  struct InputState {
    int row;                       // the input's row above the pixel
    float offset;                  // the pixel's fixed-point offset from `row`
    float x_fraction, y_fraction;  // the weights of the right column and of the lower row
    const char* last_address;      // the left column's address in the last row that was loaded
    float* sums;                   // the first member's partial sum for `row`
    bool has_right;
    float upper[kArraySize], lower[kArraySize], upper_sum[kArraySize], lower_sum[kArraySize];
    RegisterFragment<2, kArraySize> loaded;
  };

  const Call& call_;
  const GradientSums<Op>& sums_;
  InputState states_[kResized] = {};

  template <class Body>
  INLINE void for_each_resized_input(Body body) {
#pragma unroll
    for (int input = 0; input < kResized; ++input) {
      if (kHaveOneSize || call_.in[input].is_resized()) body(input, call_.in[input], states_[input]);
    }
  }

  template <class Body>
  INLINE void for_each_cached_member(Body body) const {
    if constexpr (kCachedMemberCount > 0)
      iterate_members<kCachedMemberCount>(get_member_count<Op>(call_), body);
  }

  // Starts to load `row`, which follows the last one. Past the input's end, the last row repeats.
  INLINE void load(const View& view, InputState& state, int row) const {
    if (row < view.height) state.last_address += view.width * view.pixel_stride;
    if constexpr (kCachedMemberCount > 0)
      state.loaded.load(view, state.last_address, state.has_right, get_member_count<Op>(call_));
  }

  // Makes the lower row the upper one, and `row` the lower.
  INLINE void advance_input_row(const View& view, InputState& state, int row) const {
    if (!kPrefetches) load(view, state, row);
    if constexpr (kCachedMemberCount > 0) state.loaded.decode(view, get_member_count<Op>(call_));
    for_each_cached_member([&](int k) {
      state.upper[k] = state.lower[k];
      state.lower[k] = interpolate(state.loaded.get(0, k), state.loaded.get(1, k), state.x_fraction);
    });
    if (kPrefetches) load(view, state, row + 1);
    else state.loaded = {};
  }

  INLINE void flush(int output, float* first, const float* values) const {
    if (!has_register_sums(output) || !call_.out[output].data ||
        !(kHaveOneSize || call_.out[output].is_resized()))
      return;
    for_each_cached_member([&](int k) { first[k * sums_.outputs[output].member_stride()] = values[k]; });
  }

 public:
  static constexpr int kInputs = kResized;
  static constexpr bool kAreAllResized = kHaveOneSize;

  // Only the sums of the logits fit in registers. The other stacks accumulate in zero-filled memory.
  INLINE static constexpr bool has_register_sums(int output) {
    return output < Op::kResizedOutputCount &&
           (Op::kInputLayout.stacks == 0 || (output == 0 && kCapacity > 0));
  }

  INLINE Column(const Call& call, const GradientSums<Op>& sums, int image, int band, int y, int x)
      : call_(call), sums_(sums) {
    for_each_resized_input([&](int input, const View& view, InputState& state) {
      const Axis rows = get_row_axis(view, call);
      const Axis columns = get_column_axis(view, call);
      const int left = columns.floor_index(x);
      state.x_fraction = columns.get_fraction(x, left);
      state.has_right = left + 1 < view.width;
      state.row = rows.floor_index(y);
      state.offset = rows.unclamped_coordinate(y - 1) - state.row * rows.unit();
      if (input < Op::kResizedOutputCount)
        state.sums = sums.outputs[input].get_address(image, 0, band, state.row) + x;
      state.last_address = view.get_address(image, 0, (state.row - 1) * view.width + left);
      if (kPrefetches) load(view, state, state.row);
      advance_input_row(view, state, state.row);
      advance_input_row(view, state, state.row + 1);
    });
  }

  // Must be called before each pixel, including the first.
  INLINE void next_row() {
    for_each_resized_input([&](int first, const View& view, InputState& leader) {
      if (kHaveOneSize && first > 0) return;
      const int end = kHaveOneSize ? kResized : first + 1;
      const float unit = get_row_axis(view, call_).unit();
      leader.offset += 2.f * view.height;
#pragma unroll 1
      while (leader.offset >= unit) {
        leader.offset -= unit;
        const int row = leader.row + 1;
#pragma unroll
        for (int input = first; input < end; ++input) {
          InputState& state = states_[input];
          flush(input, state.sums, state.upper_sum);
          for_each_cached_member(
              [&](int k) { state.upper_sum[k] = state.lower_sum[k], state.lower_sum[k] = 0; });
          state.sums += call_.width;
          state.row = row;
          advance_input_row(call_.in[input], state, row + 1);
        }
      }
#pragma unroll
      for (int input = first; input < end; ++input)
        states_[input].y_fraction = fmaxf(leader.offset, 0) * (1 / unit);
    });
  }

  INLINE float read(int input, int member) const {
    const InputState& state = states_[input];
    if (kCachedMemberCount > 0)
      return interpolate(state.upper[member], state.lower[member], state.y_fraction);
    const View& view = call_.in[input];
    const auto interpolate_x = [&](const char* left) {
      return interpolate(load_scalar(view, left),
                         load_scalar(view, left + state.has_right * view.pixel_stride), state.x_fraction);
    };
    const char* lower = state.last_address + member * view.member_stride;
    const char* upper = state.row + 1 < view.height ? lower - view.width * view.pixel_stride : lower;
    return interpolate(interpolate_x(upper), interpolate_x(lower), state.y_fraction);
  }

  INLINE void add(int output, int member, float gradient) {
    InputState& state = states_[output];
    if (has_register_sums(output)) {
      state.upper_sum[member] += (1 - state.y_fraction) * gradient;
      state.lower_sum[member] += state.y_fraction * gradient;
    } else {
      float* upper = state.sums + member * sums_.outputs[output].member_stride();
      *upper += (1 - state.y_fraction) * gradient;
      upper[state.row + 1 < call_.in[output].height ? call_.width : 0] += state.y_fraction * gradient;
    }
  }

  INLINE void finalize() {
    for_each_resized_input([&](int input, const View& view, InputState& state) {
      if (state.row + 1 < view.height) flush(input, state.sums + call_.width, state.lower_sum);
      else for_each_cached_member([&](int k) { state.upper_sum[k] += state.lower_sum[k]; });
      flush(input, state.sums, state.upper_sum);
    });
  }
};

// A plane is one member of one image. A thread processes several, to amortise computing its pixel's support.
constexpr int kPlanesPerThread = 8;

// The final reduction: each thread sums the bands and columns in the support of one gradient pixel.
__global__ void __launch_bounds__(kThreads)
    add_bands(View gradient, Axis rows, Axis columns, BandSums sums, int band_rows, unsigned plane_count,
              unsigned chunk_count) {
  const unsigned first_plane = blockIdx.x / chunk_count * kPlanesPerThread;
  const unsigned index = blockIdx.x % chunk_count * kThreads + threadIdx.x;
  const int row = index / unsigned(columns.input_size);
  const int column = index % unsigned(columns.input_size);
  if (row >= rows.input_size) return;
  const int top = rows.support_begin(row);
  const int bottom = rows.support_end(row);
  const int left = columns.support_begin(column);
  const int right = columns.support_end(column);
  const unsigned count = plane_count - first_plane;
  float totals[kPlanesPerThread] = {};
  // Planes past the end repeat the first, which needs no test in the loop.
  const float* planes[kPlanesPerThread];
#pragma unroll
  for (unsigned i = 0; i < kPlanesPerThread; ++i)
    planes[i] = sums.get_address(0, 0, 0, row) + (first_plane + (i < count ? i : 0)) * sums.member_stride();
#pragma unroll 1
  for (int band = top / band_rows; top < bottom && band * band_rows < bottom; ++band) {
    const int band_offset = 2 * band * columns.output_size;
#pragma unroll 2
    for (int x = left; x < right; ++x) {
      const float weight = columns.weight(x, column);
#pragma unroll
      for (unsigned i = 0; i < kPlanesPerThread; ++i) totals[i] += weight * planes[i][band_offset + x];
    }
  }
  unsigned image = first_plane / unsigned(sums.member_count);
  unsigned member = first_plane % unsigned(sums.member_count);
#pragma unroll
  for (unsigned i = 0; i < kPlanesPerThread; ++i) {
    if (i < count) store_scalar(gradient, gradient.get_address(image, member, index), totals[i]);
    if (++member == sums.member_count) member = 0, ++image;
  }
}

}  // namespace sigmadepth
