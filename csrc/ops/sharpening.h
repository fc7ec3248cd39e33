// The joint bilateral filter of log depth, and the steepening of edges in inverse depth.
#pragma once

#include "stencil.h"

namespace sigmadepth {

struct JointBilateralFilter {
  enum Input { kImage, kDepth };
  enum Setting { kColourDistance, kPassCount, kDilations };
  static constexpr int kChannelCount = 3;

  struct ImageSource : ResampleSource<kChannelCount, kChannelCount> {
    INLINE static void transform(const Real* inputs, Real* outputs) {
      UNROLL
      for (int channel = 0; channel < kChannelCount; ++channel) outputs[channel] = inputs[channel];
    }
  };

  // Writes log depth, and each colour's mean over the part of its 3×3 window that is inside the image.
  struct Prepare {
    Plane depth, log_depth, image[kChannelCount], colours[kChannelCount];
    float inverse_distance;

    INLINE void apply(const Cell& cell) const {
      const int top = cell.y > 0 ? -1 : 0;
      const int bottom = cell.y + 1 < depth.height ? 1 : 0;
      const Real has_left = indicator(cell.get_columns() > 0);
      const Real has_right = indicator(cell.get_columns() < depth.width - 1);
      const Real factor =
          inverse_distance * reciprocal(float(1 + bottom - top) * (1.f + has_left + has_right));
      UNROLL
      for (int channel = 0; channel < kChannelCount; ++channel) {
        const Plane& plane = image[channel];
        Real sum = {};
        for (int dy = top; dy <= bottom; ++dy)
          sum += has_left * cell.load(plane, dy, -1) + cell.load(plane, dy, 0) +
                 has_right * cell.load(plane, dy, 1);
        cell.store(colours[channel], factor * sum);
      }
      cell.store(log_depth, log(cell.load(depth)));
    }
  };

  // A neighbour's weight is (1 + its squared colour distance)⁻².
  struct Filter {
    Plane colours[kChannelCount], input, output;
    int dilation;
    bool is_last;

    INLINE void apply(const Cell& cell) const {
      Real centre[kChannelCount];
      UNROLL
      for (int channel = 0; channel < kChannelCount; ++channel) centre[channel] = cell.load(colours[channel]);
      Real sum = cell.load(input);
      Real weight_sum = splat(1);
      UNROLL
      for (int neighbour = 0; neighbour < 9; ++neighbour) {
        if (neighbour == 4) continue;
        const int dy = (neighbour / 3 - 1) * dilation;
        const int dx = (neighbour % 3 - 1) * dilation;
        Real distance = splat(1);
        UNROLL
        for (int channel = 0; channel < kChannelCount; ++channel) {
          const Real difference = cell.load(colours[channel], dy, dx) - centre[channel];
          distance += difference * difference;
        }
        const Real weight = reciprocal(distance * distance);
        sum += weight * cell.load_extrapolated(input, dy, dx);
        weight_sum += weight;
      }
      const Real mean = divide(sum, weight_sum);
      cell.store(output, is_last ? exp(mean) : mean);
    }
  };

  template <class Executor>
  static void run(const Call& call, Executor& executor) {
    const Extent extent = get_extent(call);
    ImageSource source = {{get_extent(call.in[kImage], call), {}}};
    Prepare prepare = {as_plane(call.in[kDepth], extent),
                       executor.allocate(extent),
                       {},
                       {},
                       1 / call.settings[kColourDistance]};
    Filter filter = {};
    for (int channel = 0; channel < kChannelCount; ++channel) {
      source.views[channel] = call.in[kImage];
      source.views[channel].data = call.in[kImage].get_address(0, channel);
      prepare.image[channel] = executor.allocate(extent);
      filter.colours[channel] = prepare.colours[channel] = executor.allocate(extent);
    }
    executor.resample(source, prepare.image);
    executor.map(prepare, extent);

    const Plane buffers[] = {prepare.log_depth, prepare.image[0]};
    const int pass_count = call.settings[kPassCount];
    for (int pass = 0; pass < pass_count; ++pass) {
      filter.dilation = call.settings[kDilations + pass];
      filter.is_last = pass + 1 == pass_count;
      filter.input = buffers[pass % 2];
      filter.output = filter.is_last ? as_plane(call.out[0], extent) : buffers[1 - pass % 2];
      executor.map(filter, extent);
    }
  }
};

// The maps that `BlendEdges` reads. The logit of the farthest value is minus that of the nearest.
enum EdgeMap { kInverseDepth, kNearest, kFarthest, kIdentityLogit, kNearestLogit, kEdgeMapCount };

// Finds each window's extremes in inverse depth, and their logits.
struct EdgeCandidates {
  enum Input { kMaxDepth, kDepth };
  enum Setting { kRadius, kSteepness, kThreshold };

  struct Invert {
    Plane depth, inverse;

    INLINE void apply(const Cell& cell) const { cell.store(inverse, reciprocal(cell.load(depth))); }
  };

  // The results have `radius` extrapolated rows above and below the image.
  struct FindRowExtremes {
    Plane inverse, maxima, minima;
    int radius;

    INLINE void apply(const Cell& cell) const {
      Real high = cell.load_extrapolated(inverse, -radius, -radius);
      Real low = high;
      for (int dx = 1 - radius; dx <= radius; ++dx) {
        const Real value = cell.load_extrapolated(inverse, -radius, dx);
        high = maximum(value, high);
        low = minimum(value, low);
      }
      cell.store(maxima, high);
      cell.store(minima, low);
    }
  };

  struct ComputeLogits {
    Plane maxima, minima, maps[kEdgeMapCount];
    View max_depth;
    int radius;
    float steepness, inverse_threshold;

    INLINE void apply(const Cell& cell) const {
      Real nearest = cell.load(maxima);
      Real farthest = cell.load(minima);
      for (int dy = 1; dy <= 2 * radius; ++dy) {
        nearest = maximum(cell.load(maxima, dy), nearest);
        farthest = minimum(cell.load(minima, dy), farthest);
      }
      // Extrapolation can reach 0. A NaN depth makes this floor, and so its whole image, NaN.
      farthest = maximum(farthest, splat(0.5f / *max_depth.get_entries(cell.image)));
      const Real offset = cell.load(maps[kInverseDepth]) - 0.5f * (nearest + farthest);
      const Real flatness = 1.f - inverse_threshold * log(divide(nearest, farthest));
      cell.store(maps[kNearest], nearest);
      cell.store(maps[kFarthest], farthest);
      cell.store(maps[kIdentityLogit], steepness * clamp_min(flatness, -1));
      cell.store(maps[kNearestLogit],
                 steepness * divide(offset, 2.f * (nearest - farthest) + 1e-6f * nearest));
    }
  };

  template <class Executor>
  static void run(const Call& call, Executor& executor) {
    const Extent extent = get_extent(call);
    const int radius = call.settings[kRadius];
    const Extent padded = {extent.image_count, extent.height + 2 * radius, extent.width};
    ComputeLogits logits = {
        executor.allocate(padded), executor.allocate(padded),    {}, call.in[kMaxDepth], radius,
        call.settings[kSteepness], 1 / call.settings[kThreshold]};
    for (int map = 0; map < kEdgeMapCount; ++map) logits.maps[map] = as_plane(call.out[0], extent, map);
    executor.map(Invert{as_plane(call.in[kDepth], extent), logits.maps[kInverseDepth]}, extent);
    executor.map(FindRowExtremes{logits.maps[kInverseDepth], logits.maxima, logits.minima, radius}, padded);
    executor.map(logits, extent);
  }
};

// The depth of the softmax-weighted mean of a pixel's inverse depth and its window's extremes.
struct BlendEdges : PixelOp {
  static constexpr Layout kInputLayout{1, 0};
  static constexpr Layout kOutputLayout{0, 1};
  static constexpr int kResizedInputCount = 1;
  static constexpr int kFixedMemberCount = kEdgeMapCount;

  INLINE BlendEdges(const Call&, int64_t) {}

  // No logit exceeds the steepness in magnitude, so the softmax needs no shift. It is multiplied through by
  // the nearest value's exponential, which saves the third.
  template <class Pixel>
  INLINE void apply(const Pixel& pixel, Accumulator<BlendEdges>*) const {
    const Real exponential = exp(pixel.load(0, kNearestLogit));
    const Real identity_weight = exp(pixel.load(0, kIdentityLogit)) * exponential;
    const Real nearest_weight = exponential * exponential;
    const Real sum = identity_weight * pixel.load(0, kInverseDepth) +
                     nearest_weight * pixel.load(0, kNearest) + pixel.load(0, kFarthest);
    pixel.store(0, (identity_weight + nearest_weight + 1.f) * reciprocal(sum));
  }
};

}  // namespace sigmadepth
