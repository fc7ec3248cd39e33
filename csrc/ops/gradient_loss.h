// The mean absolute difference between neighbouring errors in log depth, over a pyramid of scales, with its
// gradient. The finest scale is the prediction's, to which the target's valid pixels are resampled.
#pragma once

#include "stencil.h"

namespace sigmadepth {

struct GradientLoss : PixelOp {
  enum Input { kLogDepth, kNormaliser };
  // The gradient is that of the sum of the per-image losses.
  enum Output { kGradient, kPerImage, kMean };
  enum Setting { kScaleCount, kWeight };
  static constexpr int kReducedOutput = kMean;
  static constexpr int kNormaliserInput = kNormaliser;
  static constexpr int kMaxScaleCount = 8;
  static constexpr float kMinCoverage = 1e-6f;

  // Σ weight |difference| and Σ weight over the vertical and the horizontal pairs, and Σ weight over the
  // cells.
  enum Total { kVertical, kVerticalWeight, kHorizontal, kHorizontalWeight, kCellWeight, kTotalCount };

  // One scale. `mass` is the weighted fraction of a cell that valid pixels cover, `error` their mean error,
  // and `weight` their mean weight. All are 0 in an empty cell.
  struct Level {
    Plane error, mass, weight;
  };

  // The outputs are Σ w ln target, Σ w, and, if the weights are not binary, the unweighted coverage.
  template <int kOutputs>
  struct TargetSource : ResampleSource<2, kOutputs> {
    INLINE static void transform(const Real* inputs, Real* outputs) {
      const Predicate valid = is_valid(inputs[0], inputs[1]);
      outputs[0] = zero_unless(valid, inputs[1] * log(inputs[0]));
      outputs[1] = zero_unless(valid, inputs[1]);
      if constexpr (kOutputs == 3) outputs[2] = indicator(valid);
    }
  };

  struct ComputeErrors {
    Plane log_depth, log_target, mass, coverage;
    Level level;

    INLINE void apply(const Cell& cell) const {
      const Real cell_mass = cell.load(mass);
      const Real cell_coverage = cell.load(coverage);
      const Predicate is_covered = (cell_coverage > kMinCoverage) & (cell_mass > 0.f);
      const Real error = cell.load(log_depth) - divide(cell.load(log_target), cell_mass);
      cell.store(level.error, zero_unless(is_covered, error));
      cell.store(level.mass, zero_unless(is_covered, cell_mass));
      cell.store(level.weight, zero_unless(is_covered, divide(cell_mass, cell_coverage)));
    }
  };

  struct Pool {
    Level fine, coarse;

    INLINE void apply(const Cell& cell) const {
      Real mass = {};
      Real error = {};
      Real weight = {};
      UNROLL
      for (int child = 0; child < 4; ++child) {
        const Real child_mass = cell.load_child(fine.mass, child / 2, child % 2);
        mass += child_mass;
        error += child_mass * cell.load_child(fine.error, child / 2, child % 2);
        weight += child_mass * cell.load_child(fine.weight, child / 2, child % 2);
      }
      cell.store(coarse.mass, 0.25f * mass);
      cell.store(coarse.error, zero_unless(mass > 0.f, divide(error, mass)));
      cell.store(coarse.weight, zero_unless(mass > 0.f, divide(weight, mass)));
    }
  };

  // A pair has the smaller of its cells' weights. `row_totals` has a row for each `Total`.
  struct SumPairs {
    static constexpr int kSumCount = kTotalCount;
    Level level;
    Plane row_totals;

    INLINE void apply(const Cell& cell, Sum* sums) const {
      const Real error = cell.load(level.error);
      const Real weight = zero_unless(cell.get_columns() < level.error.width, cell.load(level.weight));
      const auto add_pairs = [&](int total, int dy, int dx, Real own_weight) {
        const Real pair_weight = minimum(own_weight, cell.load(level.weight, dy, dx));
        sums[total] += pair_weight * abs(error - cell.load(level.error, dy, dx));
        sums[total + 1] += pair_weight;
      };
      if (cell.y + 1 < level.error.height) add_pairs(kVertical, 1, 0, weight);
      add_pairs(kHorizontal, 0, 1, zero_unless(cell.get_columns() < level.error.width - 1, weight));
      sums[kCellWeight] += weight;
    }

    INLINE void finalize(int64_t image, int y, const double* totals) const {
      for (int total = 0; total < kSumCount; ++total) row_totals.get_row(image, total)[y] = totals[total];
    }
  };

  // The rows of `results`, which has a column for each image and a plane for each scale.
  enum Result { kVerticalFactor, kHorizontalFactor, kLoss, kHasValidPixel, kResultCount };

  // Its cells' rows are scales, and their columns are the rows of `SumPairs`.
  struct SumScales {
    static constexpr int kSumCount = kTotalCount;
    Plane row_totals[kMaxScaleCount], results;
    float factor;

    INLINE void apply(const Cell& cell, Sum* sums) const {
      const Plane& plane = row_totals[cell.y];
      UNROLL
      for (int total = 0; total < kSumCount; ++total)
        sums[total] +=
            zero_unless(cell.get_columns() < plane.width, Cell{cell.image, total, cell.x}.load(plane));
    }

    INLINE void finalize(int64_t image, int scale, const double* totals) const {
      const double vertical = factor / to_divisor(totals[kVerticalWeight]);
      const double horizontal = factor / to_divisor(totals[kHorizontalWeight]);
      results.get_row(scale, kVerticalFactor)[image] = vertical;
      results.get_row(scale, kHorizontalFactor)[image] = horizontal;
      results.get_row(scale, kLoss)[image] = vertical * totals[kVertical] + horizontal * totals[kHorizontal];
      results.get_row(scale, kHasValidPixel)[image] = totals[kCellWeight] > 0;
    }
  };

  // Its cells' columns are images.
  struct SumImages {
    static constexpr int kSumCount = 2;
    Call call;
    Plane results, per_image;

    INLINE void apply(const Cell& cell, Sum* sums) const {
      const Predicate is_image = cell.get_columns() < results.width;
      Real loss = {};
      for (int scale = 0; scale < results.image_count; ++scale)
        loss += Cell{scale, kLoss, cell.x}.load(results);
      if (per_image.data) cell.store(per_image, loss);
      sums[0] += zero_unless(is_image, loss);
      sums[1] += zero_unless(is_image, Cell{0, kHasValidPixel, cell.x}.load(results));
    }

    INLINE void finalize(int64_t, int, const double* totals) const {
      store_batch_reduction<GradientLoss>(totals, call);
    }
  };

  // Writes the gradient of a scale's errors, from its own pairs and from the coarser scales. Except at the
  // finest scale, it is divided by the mass, which makes it independent of the child that reads it.
  struct Backpropagate {
    Level level;
    Plane results, coarse_gradient, gradient;
    int scale;

    INLINE void apply(const Cell& cell) const {
      const Real error = cell.load(level.error);
      const Real weight = cell.load(level.weight);
      const Real mass = cell.load(level.mass);
      // Beyond the border, a neighbour is the cell itself.
      const auto compute_slope = [&](int dy, int dx) {
        return minimum(weight, cell.load(level.weight, dy, dx)) *
               sign(error - cell.load(level.error, dy, dx));
      };
      Real total =
          results.get_row(scale, kVerticalFactor)[cell.image] * (compute_slope(-1, 0) + compute_slope(1, 0)) +
          results.get_row(scale, kHorizontalFactor)[cell.image] *
              (compute_slope(0, -1) + compute_slope(0, 1));
      if (coarse_gradient.data) {
        // A cell without a sibling on an axis was pooled twice.
        const float row_fraction = (cell.y | 1) < gradient.height ? 0.5f : 1.f;
        const Real column_fraction = select((cell.get_columns() | 1) < gradient.width, splat(0.5f), splat(1));
        total += row_fraction * column_fraction * mass * cell.load_parent(coarse_gradient);
      }
      cell.store(gradient, scale == 0 ? total : zero_unless(mass > 0.f, total * reciprocal(mass)));
    }
  };

  template <class Executor>
  static void run(const Call& call, Executor& executor) {
    const int scale_count = call.settings[kScaleCount];
    const Plane log_depth = as_plane(call.in[kLogDepth], get_extent(call.in[kLogDepth], call));
    const Plane results = executor.allocate({scale_count, kResultCount, int(call.image_count)});
    SumScales sum_scales = {{}, results, call.settings[kWeight] / scale_count};
    Level levels[kMaxScaleCount];
    Extent extent = log_depth;
    for (int scale = 0; scale < scale_count; ++scale) {
      levels[scale] = {executor.allocate(extent), executor.allocate(extent), executor.allocate(extent)};
      sum_scales.row_totals[scale] = executor.allocate({call.image_count, kTotalCount, extent.height});
      if (scale == 0) compute_finest_level(call, executor, log_depth, levels[0]);
      else executor.map(Pool{levels[scale - 1], levels[scale]}, extent);
      executor.sum_rows(SumPairs{levels[scale], sum_scales.row_totals[scale]}, extent);
      extent = {call.image_count, (extent.height + 1) / 2, (extent.width + 1) / 2};
    }
    executor.sum_rows(sum_scales, {call.image_count, scale_count, log_depth.height});
    const Extent batch = {1, 1, int(call.image_count)};
    executor.sum_rows(SumImages{call, results, as_plane(call.out[kPerImage], batch)}, batch);

    Plane coarse_gradient = {};
    for (int scale = scale_count - 1; scale >= 0 && call.out[kGradient].data; --scale) {
      // Only the cell itself reads its mass, so the gradient can replace it.
      const Plane gradient = scale == 0 ? as_plane(call.out[kGradient], log_depth) : levels[scale].mass;
      executor.map(Backpropagate{levels[scale], results, coarse_gradient, gradient, scale}, gradient);
      coarse_gradient = gradient;
    }
  }

  template <class Executor>
  static void compute_finest_level(const Call& call, Executor& executor, const Plane& log_depth,
                                   const Level& level) {
    const Plane sums[] = {level.error, level.mass, level.weight};
    const bool is_binary = !call.mask.data || call.mask.dtype == Dtype::kUint8;
    if (is_binary) executor.resample(TargetSource<2>{{get_extent(call), {call.target, call.mask}}}, sums);
    else executor.resample(TargetSource<3>{{get_extent(call), {call.target, call.mask}}}, sums);
    executor.map(ComputeErrors{log_depth, sums[0], sums[1], sums[is_binary ? 1 : 2], level}, log_depth);
  }
};

}  // namespace sigmadepth
