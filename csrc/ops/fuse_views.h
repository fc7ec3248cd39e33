// Blends a view's depth with that of source views, which each pixel gathers by reprojection.
#pragma once

#include "camera.h"

namespace sigmadepth {

struct FuseViews {
  enum Input { kSourceDepths, kSourceVariances, kPoses, kDepth, kVariance };
  enum Setting { kFx, kFy, kCx, kCy, kMaxDeviation, kCorrelation };
  // As in fusion/constants.py.
  static constexpr float kMaxSurfaceRatio = 1.05f;
  static constexpr float kMinDepthSlope = 0.5f;
  static constexpr float kMaxRelativeWeight = 1e24f;

  struct Source {
    Projection projection;
    float camera_z;  // of its centre, in the target camera
  };

  // A cell for each source.
  struct PrepareSources {
    const float* poses;
    Source* sources;
    Intrinsics intrinsics;

    INLINE void apply(const Cell& cell) const {
      const float* pose = poses + 16 * cell.image;
      const float origin[3] = {};
      sources[cell.image] = {Projection::create(pose, intrinsics, origin, 1), pose[11]};
    }
  };

  // A target pixel in a source.
  struct Footprint {
    Index index;        // of the top left of 2×2 pixels
    Real right, below;  // the distances from that pixel
    Real z, slope;      // the expected source depth, and the derivative of the target camera's z by it
    Predicate is_used;
  };

  struct Sample {
    Real depth, variance;
    Predicate is_valid;
  };

  // Interpolates 2×2 pixels that are valid and on one surface, and otherwise selects the nearest.
  INLINE static Sample sample_surface(const Real* depths, const Real* variances, const Footprint& footprint) {
    const Real right = footprint.right;
    const Real left = 1.f - right;
    const Real below = footprint.below;
    const Real above = 1.f - below;
    const auto interpolate = [&](const Real* values) {
      return above * (left * values[0] + right * values[1]) + below * (left * values[2] + right * values[3]);
    };
    const auto find_minimum = [](const Real* values) {
      return minimum(minimum(values[0], values[1]), minimum(values[2], values[3]));
    };
    const Real depth = interpolate(depths);
    const Real variance = interpolate(variances);
    const Real min_depth = find_minimum(depths);
    const Real max_depth = maximum(maximum(depths[0], depths[1]), maximum(depths[2], depths[3]));
    // A NaN or an infinity at any of the pixels propagates to the interpolated values.
    const Predicate is_surface = (depth + variance < kInfinity) &
                                 (minimum(min_depth, find_minimum(variances)) > 0.f) &
                                 (max_depth <= kMaxSurfaceRatio * min_depth);
    if (!any(footprint.is_used & !is_surface)) return {depth, variance, is_surface};

    const auto select_nearest = [&](const Real* values) {
      return select(below < 0.5f, select(right < 0.5f, values[0], values[1]),
                    select(right < 0.5f, values[2], values[3]));
    };
    Sample sample = {select(is_surface, depth, select_nearest(depths)),
                     select(is_surface, variance, select_nearest(variances)),
                     {}};
    sample.is_valid = is_valid_depth(sample.depth, sample.variance);
    return sample;
  }

  struct Blend {
    Plane depth, variance, fused_depth, fused_variance;
    const float *source_depths, *source_variances;
    const Source* sources;
    int source_count;
    float inverse_fx, inverse_fy, cx, cy, squared_deviation, correlation;

    INLINE Footprint locate_footprint(const Source& source, Real x, Real y, Real z) const {
      const float width = depth.width;
      const float height = depth.height;
      const ImagePoint point = source.projection.project(x, y, z);
      // `maximum` also replaces NaN, so the index is always inside the image.
      const Real column = minimum(maximum(point.u - 0.5f, Real{}), splat(width - 1));
      const Real row = minimum(maximum(point.v - 0.5f, Real{}), splat(height - 1));
      const Index left = to_index(minimum(column, splat(width - 2)));
      const Index top = to_index(minimum(row, splat(height - 2)));
      const Real slope = (z - source.camera_z) * point.inverse_z;
      const Predicate is_used = point.is_visible(width, height) & (kMinDepthSlope <= slope);
      return {top * depth.width + left, column - to_real(left), row - to_real(top), point.z, slope, is_used};
    }

    INLINE Sample sample_source(int64_t source, const Footprint& footprint) const {
      const int width = depth.width;
      const float* depths = source_depths + source * (depth.height * width);
      const float* variances = source_variances + source * (depth.height * width);
      const float* rows[] = {depths, depths + width, variances, variances + width};
      // The sources have more rows in use than the hardware's prefetcher has streams.
      const int first_index = get_first_lane(footprint.index);
      UNROLL
      for (int row = 0; row < 4; ++row) {
        prefetch(rows[row] + first_index + 3 * kLanes);
        if (row % 2) prefetch_to_l2(rows[row] + first_index + 2 * width);
      }
      Real values[8];
      gather_pairs<1>(rows, footprint.index, values);
      return sample_surface(values, values + 4, footprint);
    }

    INLINE void apply(const Cell& cell) const {
      const Real z = cell.load(depth);
      const Real target_variance = cell.load(variance);
      const Real x = z * ((to_real(cell.get_columns()) - cx) * inverse_fx);
      const Real y = z * ((cell.y - cy) * inverse_fy);
      // Weights are relative to the target's, which is therefore 1.
      Real weight_sum = splat(1);
      Real root_sum = splat(1);
      Real difference_sum = {};
      for (int i = 0; i < source_count; ++i) {
        const int64_t source = cell.image * source_count + i;
        const Footprint footprint = locate_footprint(sources[source], x, y, z);
        const Sample sample = sample_source(source, footprint);
        const Real difference = footprint.slope * (sample.depth - footprint.z);
        const Real candidate_variance = sample.variance * (footprint.slope * footprint.slope);
        const Predicate is_used =
            footprint.is_used & sample.is_valid & (z + difference > 0.f) &
            (difference * difference <= squared_deviation * (target_variance + candidate_variance));
        const Real weight = clamp_between(target_variance * reciprocal(candidate_variance),
                                          1 / kMaxRelativeWeight, kMaxRelativeWeight);
        weight_sum += zero_unless(is_used, weight);
        root_sum += zero_unless(is_used, sqrt(weight));
        difference_sum += zero_unless(is_used, weight * difference);
      }
      const Real inverse_sum = divide(splat(1), weight_sum);
      const Real factor = (1.f + correlation * (root_sum * root_sum * inverse_sum - 1.f)) * inverse_sum;
      const Predicate is_valid = is_valid_depth(z, target_variance);
      cell.store(fused_depth, select(is_valid, z + difference_sum * inverse_sum, z));
      cell.store(fused_variance, select(is_valid, target_variance * factor, target_variance));
    }
  };

  // The maps are contiguous, with at least 2×2 pixels, and there is at least one source.
  template <class Executor>
  static void run(const Call& call, Executor& executor) {
    const Extent extent = get_extent(call);
    const float* settings = call.settings;
    const int64_t total_source_count = call.image_count * call.member_count;
    Source* sources = executor.template allocate_array<Source>(total_source_count);
    const Intrinsics intrinsics = {settings[kFx], settings[kFy], settings[kCx], settings[kCy]};
    executor.map(PrepareSources{call.in[kPoses].get_entries(0), sources, intrinsics},
                 {total_source_count, 1, 1});
    const Blend blend = {as_plane(call.in[kDepth], extent),
                         as_plane(call.in[kVariance], extent),
                         as_plane(call.out[0], extent),
                         as_plane(call.out[1], extent),
                         call.in[kSourceDepths].get_entries(0),
                         call.in[kSourceVariances].get_entries(0),
                         sources,
                         int(call.member_count),
                         1 / intrinsics.fx,
                         1 / intrinsics.fy,
                         intrinsics.cx,
                         intrinsics.cy,
                         settings[kMaxDeviation] * settings[kMaxDeviation],
                         settings[kCorrelation]};
    executor.map(blend, extent);
  }
};

}  // namespace sigmadepth
