// The uncertainty metrics, in two passes: sums, and then histograms whose bins and units depend on those
// sums.
#pragma once

#include "metrics.h"

namespace sigmadepth {

// A pixel's errors, which are 0 if it is invalid, and its variances, which are then 1.
struct PixelErrors {
  static constexpr float kMinVariance = 1e-24f;
  Predicate valid, is_accurate;
  Real depth, target, variance, relative_variance, relative, squared;

  template <class Pixel>
  INLINE PixelErrors(const PredictionOp& op, const Pixel& pixel) : valid(is_valid(pixel)) {
    depth = clamp_min(select(valid, op.load_depth(pixel), splat(1)), kDepthFloor);
    target = select(valid, pixel.target(), splat(1));
    variance = clamp_min(select(valid, op.load_variance(pixel), splat(1)), kMinVariance);
    relative_variance = variance * reciprocal(depth * depth);
    relative = abs(depth - target) * reciprocal(target);
    squared = (depth - target) * (depth - target);
    is_accurate = is_within_ratio(depth, target, kDelta);
  }

  INLINE Real compute_absolute_log() const { return abs(log(divide(depth, target))); }
};

// Writes each image's sums as doubles.
struct UncertaintySums : PredictionOp {
  enum Setting { kLevelCount = 1, kZScores };
  static constexpr int kMaxLevelCount = 12;
  enum Total {
    kRelative,
    kInaccurate,
    kSquared,
    kAbsoluteLog,
    kCount,
    kStandardisedSquared,
    kRelativeSigma,
    kLogRelativeVariance,
    kLogVariance,
    kSquaredLogRelativeVariance,
    kSquaredLogVariance,
    kMissCounts,
    kMissDistances = kMissCounts + kMaxLevelCount
  };
  static constexpr int kSumCount = kMissDistances + kMaxLevelCount;
  static constexpr bool kHasFinalizer = true;
  int level_count;
  const float* z_scores;

  INLINE UncertaintySums(const Call& call, int64_t)
      : PredictionOp(call), level_count(call.settings[kLevelCount]), z_scores(call.settings + kZScores) {}

  template <class Pixel>
  INLINE void apply(const Pixel& pixel, Accumulator<UncertaintySums>* accumulator) const {
    const PixelErrors errors(*this, pixel);
    const Real absolute_log = errors.compute_absolute_log();
    const Real relative_sigma = sqrt(errors.relative_variance);
    const Real log_variance = log(errors.variance);
    const Real log_relative_variance = log(errors.relative_variance);
    Sum* sums = accumulator->sums;
    sums[kRelative] += errors.relative;
    sums[kInaccurate] += zero_if(errors.is_accurate, splat(1));
    sums[kSquared] += errors.squared;
    sums[kAbsoluteLog] += absolute_log;
    sums[kCount] += indicator(errors.valid);
    sums[kStandardisedSquared] += errors.squared * reciprocal(errors.variance);
    sums[kRelativeSigma] += zero_unless(errors.valid, relative_sigma);
    sums[kLogRelativeVariance] += log_relative_variance;
    sums[kLogVariance] += log_variance;
    sums[kSquaredLogRelativeVariance] += log_relative_variance * log_relative_variance;
    sums[kSquaredLogVariance] += log_variance * log_variance;
    UNROLL
    for (int level = 0; level < kMaxLevelCount; ++level) {
      if (level >= level_count) break;
      const Real distance = absolute_log - z_scores[level] * relative_sigma;
      sums[kMissCounts + level] += indicator(distance > 0.f);
      sums[kMissDistances + level] += clamp_min(distance, 0);
    }
  }

  INLINE static WeightedValue finalize(const double* totals, const Call& call, int64_t image, int) {
    for (int j = 0; j < kSumCount; ++j) call.out[0].get_entries<double>(image)[j] = totals[j];
    return {};
  }
};

// Each histogram bins the pixels by the leading bits of a positive key, and sums one of their errors as a
// fraction of the image's total. Histograms 0 and 1 have the accurate and the inaccurate pixels.
struct UncertaintyHistograms : PredictionOp {
  // int64 [B, histograms, (origin, shift)], and the results of `UncertaintySums`.
  enum PerImageInput { kBinnings = 2, kTotals };
  enum Setting { kHasLogErrors = 1 };
  static constexpr int kHistogramCount = 6;
  static constexpr int kErrorCount = 4;
  bool has_log_errors;
  int origins[kHistogramCount], shifts[kHistogramCount];
  float inverse_totals[kErrorCount];

  INLINE UncertaintyHistograms(const Call& call, int64_t image)
      : PredictionOp(call), has_log_errors(call.settings[kHasLogErrors] != 0) {
    UNROLL
    for (int i = 0; i < kHistogramCount; ++i) {
      origins[i] = call.in[kBinnings].get_entries<int64_t>(image)[2 * i];
      shifts[i] = call.in[kBinnings].get_entries<int64_t>(image)[2 * i + 1];
      if (i < kErrorCount) inverse_totals[i] = 1.f / float(call.in[kTotals].get_entries<double>(image)[i]);
    }
  }

  template <class Pixel>
  INLINE void apply(const Pixel& pixel, Accumulator<UncertaintyHistograms>* accumulator) const {
    const PixelErrors errors(*this, pixel);
    if (!any(errors.valid)) return;
    const auto add = [&](int histogram, Real key, Real error, int total, Index bin_offset = {}) {
      const Index offset = reinterpret<Index>(reinterpret<Bits>(key) - uint32_t(origins[histogram]));
      const Index bin = clamp(offset >> shifts[histogram], 0, Histograms::kBinCount - 1) + bin_offset;
      const Real fraction = error * inverse_totals[total];
      accumulator->histograms.add(bin + histogram * Histograms::kBinCount,
                                  zero_unless(fraction < 2.f, fraction), errors.valid);
    };
    add(0, errors.relative_variance, errors.relative, UncertaintySums::kRelative,
        select(errors.is_accurate, Index{}, Index{} + Histograms::kBinCount));
    add(2, errors.variance, errors.squared, UncertaintySums::kSquared);
    add(3, errors.relative, errors.relative, UncertaintySums::kRelative);
    add(4, errors.squared, errors.squared, UncertaintySums::kSquared);
    if (has_log_errors) {
      const Real absolute_log = errors.compute_absolute_log();
      add(5, absolute_log, absolute_log, UncertaintySums::kAbsoluteLog);
    }
  }
};

}  // namespace sigmadepth
