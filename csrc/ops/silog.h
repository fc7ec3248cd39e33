// α sqrt(mean g² − λ (mean g)²) of each image, with g = ln (depth / target).
#pragma once

#include "op.h"

namespace sigmadepth {

INLINE Real compute_log_error(Real depth, Real target, float floor) {
  return log(divide(clamp_min(depth, floor), target));
}

// `moments` are Σw, Σwg and Σwg².
INLINE double compute_silog(const double* moments, double weight, double lambda) {
  const double mean = moments[1] / weight;
  const double square = moments[2] / weight - lambda * mean * mean;
  return ::sqrt(square < 0 ? 0 : square);
}

// The per-image statistics for backward: the gradient with respect to g is w slope (g − centre).
enum Statistic { kCentre, kSlope, kImageDivisor };

// One image's loss, which has a weight of 0 if there is no valid pixel.
INLINE WeightedValue finalize_image_loss(const double* moments, double alpha, double lambda,
                                         const View& statistics, int64_t image) {
  const double divisor = to_divisor(moments[0]);
  const double spread = compute_silog(moments, divisor, lambda);
  if (statistics.data) {
    statistics.get_entries(image)[kCentre] = lambda * moments[1] / divisor;
    statistics.get_entries(image)[kSlope] = spread == 0 ? 0 : alpha / (divisor * spread);
    statistics.get_entries(image)[kImageDivisor] = divisor;
  }
  return {alpha * spread, moments[0] > 0 ? 1.0 : 0.0};
}

struct SilogOp : PixelOp {
  enum Setting { kEps, kAlpha, kLambda };
  static constexpr Layout kInputLayout{0, 1};
  static constexpr int kResizedInputCount = 1;
  static constexpr bool kIsWeighted = true;
};

struct Silog : SilogOp {
  enum Input { kDepth, kNormaliser };
  enum Output { kPerImage, kStatistics, kMean };
  static constexpr int kNormaliserInput = kNormaliser;
  static constexpr int kReducedOutput = kMean;
  static constexpr bool kHasMoments = true;
  static constexpr bool kHasFinalizer = true;
  float eps;

  INLINE Silog(const Call& call, int64_t) : eps(call.settings[kEps]) {}

  template <class Pixel>
  INLINE void apply(const Pixel& pixel, Accumulator<Silog>* accumulator) const {
    const Predicate valid = is_valid(pixel);
    const Real error = compute_log_error(pixel.load(kDepth), pixel.target(), eps);
    accumulator->moments.add(zero_unless(valid, error), zero_unless(valid, pixel.weight()));
  }

  INLINE static WeightedValue finalize(const double* totals, const Call& call, int64_t image, int) {
    const WeightedValue loss = finalize_image_loss(totals, call.settings[kAlpha], call.settings[kLambda],
                                                   call.out[kStatistics], image);
    if (call.out[kPerImage].data) *call.out[kPerImage].get_entries(image) = loss.value;
    return loss;
  }
};

struct SilogBackward : SilogOp {
  enum Input { kDepth, kStatistics, kUpstream, kDivisor };
  enum Output { kGradient };
  static constexpr Layout kOutputLayout{0, 1};
  static constexpr int kResizedOutputCount = 1;
  float eps, centre, slope;

  INLINE SilogBackward(const Call& call, int64_t image)
      : eps(call.settings[kEps]),
        centre(call.in[kStatistics].get_entries(image)[kCentre]),
        slope(call.in[kStatistics].get_entries(image)[kSlope] * *call.in[kUpstream].get_entries(image) /
              call.in[kDivisor].value_or(0, 1)) {}

  template <class Pixel>
  INLINE void apply(const Pixel& pixel, Accumulator<SilogBackward>*) const {
    const Real depth = pixel.load(kDepth);
    const Real gradient =
        slope * pixel.weight() * (compute_log_error(depth, pixel.target(), eps) - centre) * reciprocal(depth);
    pixel.store(kGradient, zero_unless(is_valid(pixel), zero_if(depth < eps, gradient)));
  }
};

}  // namespace sigmadepth
