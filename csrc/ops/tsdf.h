// Integrates depth frames into a truncated signed distance function. The volume is culled in bricks, and a
// voxel's sums over the frames are complete before its memory is accessed.
//
// A `Plane` of the volume has x as its image, y as its row and z as its column.
#pragma once

#include "camera.h"

namespace sigmadepth {

struct IntegrateTsdf {
  enum Input { kAttributes, kPoses, kDepth, kVariance };
  enum Setting { kFx, kFy, kCx, kCy, kOrigin, kVoxelSize = kOrigin + 3, kTruncation, kShape };
  enum Channel { kDistance, kWeight, kFirstAttribute };
  // As in fusion/constants.py.
  static constexpr int kMaxAttributeCount = 4;
  static constexpr float kVarianceFloor = 1e-12f;
  static constexpr int kMaxPairCount = 1 + kMaxAttributeCount / 2;
  static constexpr int kBrickSide = 4;                           // in x and y
  static constexpr int kBrickLength = kLanes > 1 ? kLanes : 32;  // in z: a cell, or a warp
  static constexpr int kFramesPerPass = 32;                      // the bits of a brick's mask

  struct Frame {
    Projection projection;
    float max_z;  // no voxel beyond it is observed
  };

  // Interleaves depth with weight, and the attributes in twos, so that one load reads two values. An invalid
  // pixel has a depth of −∞.
  struct PackPixels {
    Plane depth, variance, attributes[kMaxAttributeCount], pairs[kMaxPairCount], row_maxima;
    int attribute_count;

    INLINE Real apply(const Cell& cell) const {
      const auto store_pair = [&](int pair, Real first, Real second) {
        store_pairs(pairs[pair].get_row(cell.image, cell.y) + 2 * cell.x, first, second,
                    depth.width - cell.x);
      };
      const Real value = cell.load(depth);
      const Real pixel_variance = cell.load(variance);
      Real values[kMaxAttributeCount];
      UNROLL
      for (int j = 0; j < kMaxAttributeCount; ++j)
        values[j] = j < attribute_count ? cell.load(attributes[j]) : Real{};
      const Real valid_depth = select(is_valid_depth(value, pixel_variance), value, splat(-kInfinity));
      store_pair(0, valid_depth, reciprocal(clamp_min(pixel_variance, kVarianceFloor)));
      UNROLL
      for (int j = 0; j < kMaxAttributeCount; j += 2)
        if (j < attribute_count) store_pair(1 + j / 2, values[j], values[j + 1]);
      return valid_depth;
    }

    INLINE void finalize(int64_t frame, int y, float max_depth) const {
      row_maxima.get_row(frame, 0)[y] = max_depth;
    }
  };

  struct PrepareFrames {
    Plane row_maxima;
    const float* poses;
    Frame* frames;
    Intrinsics intrinsics;
    float origin[3], voxel_size, truncation;

    INLINE Real apply(const Cell& cell) const { return cell.load(row_maxima); }

    INLINE void finalize(int64_t frame, int, float max_depth) const {
      frames[frame] = {Projection::create(poses + 16 * frame, intrinsics, origin, voxel_size),
                       max_depth + truncation};
    }
  };

  // The frames of one pass over the volume.
  struct FrameGroup {
    const Frame* frames;
    const float* pairs[kMaxPairCount];
    int count, height, width, attribute_count;
  };

  // Sets a bit of a brick's mask for each frame, unless the brick is outside a plane of its frustum.
  struct CullBricks {
    FrameGroup group;
    Plane masks;

    INLINE void apply(const Cell& cell) const {
      const float x = (cell.image + 0.5f) * kBrickSide - 0.5f;
      const float y = (cell.y + 0.5f) * kBrickSide - 0.5f;
      const Real z = (to_real(cell.get_columns()) + 0.5f) * float(kBrickLength) - 0.5f;
      // The brick extends half a voxel past its voxels' centres, which covers rounding errors.
      const auto is_positive_in_brick = [&](const AffineFunction& plane) -> Predicate {
        const float radius =
            0.5f * (kBrickSide * (fabsf(plane.a) + fabsf(plane.b)) + kBrickLength * fabsf(plane.c));
        return plane.evaluate(x, y, z) > -radius;
      };
      Index mask = {};
      for (int i = 0; i < group.count; ++i) {
        const Frame& frame = group.frames[i];
        const Projection& rows = frame.projection;
        const Predicate is_visible =
            is_positive_in_brick(rows.scaled_u) & is_positive_in_brick(rows.scaled_v) &
            is_positive_in_brick(combine(group.width, rows.z, -1, rows.scaled_u)) &
            is_positive_in_brick(combine(group.height, rows.z, -1, rows.scaled_v)) &
            is_positive_in_brick(rows.z) &
            is_positive_in_brick({-rows.z.a, -rows.z.b, -rows.z.c, frame.max_z - rows.z.d});
        mask = mask | select(is_visible, Index{} + int32_t(1u << i), Index{});
      }
      cell.store(masks, reinterpret<Real>(mask));
    }
  };

  // A cell's sums over the frames. An observation's surface weight is its weight times (1 − distance).
  struct Sums {
    Real weight, surface_weight, attributes[kMaxAttributeCount];
  };

  // A cell covers a brick's `kBrickSide` rows at one x, which overlaps their loads' latencies.
  struct UpdateVoxels {
    FrameGroup group;
    Plane masks, volume;
    int64_t channel_stride;
    float inverse_truncation;

    INLINE Plane get_channel(int channel) const {
      Plane plane = volume;
      plane.data += channel * channel_stride;
      return plane;
    }

    INLINE void add_frame(const Cell& cell, int frame, Sums (&sums)[kBrickSide]) const {
      const Projection projection = group.frames[frame].projection;
      const int64_t offset = int64_t(frame) * (2 * group.height * group.width);
      const Real voxel_z = to_real(cell.get_columns());
      Index indices[kBrickSide];
      Real z[kBrickSide], pixels[kBrickSide][2];
      GPU_UNROLL
      for (int i = 0; i < kBrickSide; ++i) {
        const ImagePoint point =
            projection.project(float(int(cell.image)), float(cell.y * kBrickSide + i), voxel_z);
        const Predicate is_visible = point.is_visible(group.width, group.height);
        indices[i] = to_index(zero_unless(is_visible, point.v)) * group.width +
                     to_index(zero_unless(is_visible, point.u));
        z[i] = select(is_visible, point.z, splat(kInfinity));
      }
      GPU_UNROLL
      for (int i = 0; i < kBrickSide; ++i) gather_pairs<2>({group.pairs[0] + offset}, indices[i], pixels[i]);
      GPU_UNROLL
      for (int i = 0; i < kBrickSide; ++i) {
        const auto& [depth, weight] = pixels[i];
        const Real distance = (depth - z[i]) * inverse_truncation;
        const Predicate is_observed = -1.f <= distance;
        const Predicate is_near_surface = is_observed & (distance < 1.f);
        sums[i].weight += zero_unless(is_observed, weight);
        if (!any(is_near_surface)) continue;
        const Real surface_weight = weight * (1.f - distance);
        sums[i].surface_weight += zero_unless(is_near_surface, surface_weight);
        UNROLL
        for (int j = 0; j < kMaxAttributeCount; j += 2) {
          if (j >= group.attribute_count) break;
          Real values[2];
          gather_pairs<2>({group.pairs[1 + j / 2] + offset}, indices[i], values);
          sums[i].attributes[j] += zero_unless(is_near_surface, surface_weight * values[0]);
          sums[i].attributes[j + 1] += zero_unless(is_near_surface, surface_weight * values[1]);
        }
      }
    }

    // The stored distance and weight determine the previous sum of the surface weights.
    INLINE void store_sums(const Cell& voxels, const Sums& sums) const {
      const Predicate is_observed = (sums.weight > 0.f) & (voxels.get_columns() < volume.width);
      if (!any(is_observed)) return;
      const Real old_distance = voxels.load(get_channel(kDistance));
      const Real old_weight = voxels.load(get_channel(kWeight));
      const Real old_surface_weight = old_weight * (1.f - old_distance);
      const Real weight = old_weight + sums.weight;
      const Real surface_weight = old_surface_weight + sums.surface_weight;
      voxels.store(get_channel(kDistance),
                   select(is_observed, 1.f - divide(surface_weight, weight), old_distance));
      voxels.store(get_channel(kWeight), weight);

      const Predicate is_near_surface = is_observed & (sums.surface_weight > 0.f);
      if (!any(is_near_surface)) return;
      Real old_means[kMaxAttributeCount] = {};
      UNROLL
      for (int j = 0; j < kMaxAttributeCount; ++j)
        if (j < group.attribute_count) old_means[j] = voxels.load(get_channel(kFirstAttribute + j));
      const Real inverse = reciprocal(surface_weight);
      UNROLL
      for (int j = 0; j < kMaxAttributeCount; ++j) {
        if (j >= group.attribute_count) break;
        const Real mean = (old_surface_weight * old_means[j] + sums.attributes[j]) * inverse;
        voxels.store(get_channel(kFirstAttribute + j), select(is_near_surface, mean, old_means[j]));
      }
    }

    INLINE void apply(const Cell& cell) const {
      uint32_t mask =
          bit_cast<uint32_t>(masks.get_row(cell.image / kBrickSide, cell.y)[cell.x / kBrickLength]);
      if (!mask) return;
      Sums sums[kBrickSide];
      UNROLL
      for (int i = 0; i < kBrickSide; ++i) sums[i] = {};
      for (int i = 0; i < kBrickSide; ++i) {
        const float* first =
            volume.get_row(cell.image, clamp(cell.y * kBrickSide + i, 0, volume.height - 1)) + cell.x;
        prefetch(first);
        prefetch(first + channel_stride);
      }
      for (int frame = 0; mask; ++frame, mask >>= 1)
        if (mask & 1) add_frame(cell, frame, sums);
      GPU_UNROLL
      for (int i = 0; i < kBrickSide; ++i) {
        const int y = cell.y * kBrickSide + i;
        if (y < volume.height) store_sums({cell.image, y, cell.x}, sums[i]);
      }
    }
  };

  // All tensors are contiguous.
  template <class Executor>
  static void run(const Call& call, Executor& executor) {
    const Extent extent = get_extent(call);
    const float* settings = call.settings;
    const Extent shape = {int64_t(settings[kShape]), int(settings[kShape + 1]), int(settings[kShape + 2])};
    const Extent bricks = {ceil_div(shape.image_count, kBrickSide), int(ceil_div(shape.height, kBrickSide)),
                           int(ceil_div(shape.width, kBrickLength))};
    PackPixels pack = {};
    pack.depth = as_plane(call.in[kDepth], extent);
    pack.variance = as_plane(call.in[kVariance], extent);
    pack.attribute_count = call.member_count;
    for (int j = 0; j < pack.attribute_count; ++j)
      pack.attributes[j] = as_plane(call.in[kAttributes], extent, j);
    const int pair_count = 1 + ceil_div(pack.attribute_count, 2);

    // In order of decreasing alignment.
    Frame* frames = executor.template allocate_array<Frame>(extent.image_count);
    for (int pair = 0; pair < pair_count; ++pair)
      pack.pairs[pair] = executor.allocate({extent.image_count, extent.height, 2 * extent.width});
    pack.row_maxima = executor.allocate({extent.image_count, 1, extent.height});
    const Plane masks = executor.allocate(bricks);
    if (!executor.scratch) return;

    const PrepareFrames prepare = {pack.row_maxima,
                                   call.in[kPoses].get_entries(0),
                                   frames,
                                   {settings[kFx], settings[kFy], settings[kCx], settings[kCy]},
                                   {settings[kOrigin], settings[kOrigin + 1], settings[kOrigin + 2]},
                                   settings[kVoxelSize],
                                   settings[kTruncation]};
    executor.max_rows(pack, extent);
    executor.max_rows(prepare, pack.row_maxima);

    const Plane volume = {shape, call.out[0].get_entries(0), int64_t(shape.height) * shape.width};
    const int64_t channel_stride = shape.image_count * volume.image_stride;
    for (int64_t first = 0; first < extent.image_count; first += kFramesPerPass) {
      const int count =
          extent.image_count - first < kFramesPerPass ? extent.image_count - first : kFramesPerPass;
      FrameGroup group = {frames + first, {}, count, extent.height, extent.width, pack.attribute_count};
      for (int pair = 0; pair < pair_count; ++pair) group.pairs[pair] = pack.pairs[pair].get_row(first, 0);
      executor.map(CullBricks{group, masks}, bricks);
      executor.map_sparse(UpdateVoxels{group, masks, volume, channel_stride, 1 / settings[kTruncation]},
                          {shape.image_count, bricks.height, shape.width});
    }
  }
};

}  // namespace sigmadepth
