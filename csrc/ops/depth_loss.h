// β-NLL of log depth plus the scale-invariant RMSE, from a network's log depth and log variance.
//
// The second term's gradient depends on each image's mean and standard deviation, so backward is a separate
// pass.
#pragma once

#include "silog.h"

namespace sigmadepth {

struct DepthLossOp : PixelOp {
  enum Input { kLogDepth, kLogVariance };
  enum Setting { kBeta, kNllWeight, kSirmseWeight };
  static constexpr Layout kInputLayout{0, 2};
  static constexpr int kResizedInputCount = 2;
  static constexpr bool kIsWeighted = true;

  // With s the log variance, the likelihood term is ½ (error² precision + s beta_weight).
  struct Factors {
    Real error, beta_weight, precision;

    template <class Pixel>
    INLINE Factors(const Pixel& pixel, float beta)
        : error(pixel.load(kLogDepth) - log(pixel.target())),
          beta_weight(exp(beta * pixel.load(kLogVariance))),
          precision(exp((beta - 1) * pixel.load(kLogVariance))) {}
  };
};

struct DepthLoss : DepthLossOp {
  // If `kPerImageSirmse` is absent, that term is added to `kPerImage`.
  enum Output { kStatistics, kPerImage, kPerImageSirmse, kLoss };
  static constexpr int kNormaliserInput = 2;
  static constexpr int kSumCount = 1;
  static constexpr int kReducedOutput = kLoss;
  static constexpr int kTermCount = 2;
  static constexpr bool kHasMoments = true;
  static constexpr bool kHasFinalizer = true;
  float beta;

  INLINE DepthLoss(const Call& call, int64_t) : beta(call.settings[kBeta]) {}

  template <class Pixel>
  INLINE void apply(const Pixel& pixel, Accumulator<DepthLoss>* accumulator) const {
    const Predicate valid = is_valid(pixel);
    const Factors factors(pixel, beta);
    const Real nll =
        factors.error * factors.error * factors.precision + pixel.load(kLogVariance) * factors.beta_weight;
    accumulator->sums[0] += zero_unless(valid, pixel.weight() * nll);
    accumulator->moments.add(zero_unless(valid, factors.error), zero_unless(valid, pixel.weight()));
  }

  struct Terms {
    WeightedValue nll, sirmse;
  };

  INLINE static Terms finalize(const double* totals, const Call& call, int64_t image, int) {
    const double* moments = totals + kSumCount;
    const WeightedValue nll = {0.5 * call.settings[kNllWeight] * totals[0], moments[0]};
    const WeightedValue sirmse =
        finalize_image_loss(moments, call.settings[kSirmseWeight], 1, call.out[kStatistics], image);
    const bool splits_terms = call.out[kPerImageSirmse].data;
    if (splits_terms) *call.out[kPerImageSirmse].get_entries(image) = sirmse.value;
    if (call.out[kPerImage].data)
      *call.out[kPerImage].get_entries(image) =
          nll.value / to_divisor(nll.weight) + (splits_terms ? 0 : sirmse.value);
    return {nll, sirmse};
  }
};

// Without `kDivisors`, the upstream gradients are those of the per-image losses.
struct DepthLossBackward : DepthLossOp {
  enum PerImageInput { kStatistics = 2, kUpstreamNll, kUpstreamSirmse, kDivisors };
  static constexpr Layout kOutputLayout{0, 2};
  static constexpr int kResizedOutputCount = 2;
  bool needs_depth, needs_variance;
  float beta, grad_nll, centre, slope;

  INLINE DepthLossBackward(const Call& call, int64_t image)
      : needs_depth(call.out[kLogDepth].data),
        needs_variance(call.out[kLogVariance].data),
        beta(call.settings[kBeta]),
        grad_nll(call.settings[kNllWeight] * *call.in[kUpstreamNll].get_entries(image) /
                 call.in[kDivisors].value_or(0, call.in[kStatistics].get_entries(image)[kImageDivisor])),
        centre(call.in[kStatistics].get_entries(image)[kCentre]),
        slope(call.in[kStatistics].get_entries(image)[kSlope] * *call.in[kUpstreamSirmse].get_entries(image) /
              call.in[kDivisors].value_or(1, 1)) {}

  template <class Pixel>
  INLINE void apply(const Pixel& pixel, Accumulator<DepthLossBackward>*) const {
    const Predicate valid = is_valid(pixel);
    const Factors factors(pixel, beta);
    const Real scaled_error = factors.error * factors.precision;
    const Real grad_depth = grad_nll * scaled_error + slope * (factors.error - centre);
    const Real grad_variance = 0.5f * grad_nll * (factors.beta_weight - factors.error * scaled_error);
    if (needs_depth) pixel.store(kLogDepth, zero_unless(valid, pixel.weight() * grad_depth));
    if (needs_variance) pixel.store(kLogVariance, zero_unless(valid, pixel.weight() * grad_variance));
  }
};

}  // namespace sigmadepth
