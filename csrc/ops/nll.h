// weight (error_term / spread + ln spread): Gaussian with the squared error, Laplace with the absolute one.
#pragma once

#include "op.h"

namespace sigmadepth {

struct Nll : LossOp {
  enum Input { kDepth, kSpread, kUpstreamMap };
  enum Output { kDepthGradient, kSpreadGradient, kLossMap };
  enum Setting { kLikelihood, kEps, kFloor, kBeta, kWeight, kConstant };
  // `kTorch` matches torch's function: every target is valid, and the clamp has a straight-through gradient.
  enum Likelihood { kGaussian, kLogVariance, kLaplace, kTorch };
  static constexpr Layout kInputLayout{0, 3};
  static constexpr Layout kOutputLayout{0, 3};
  static constexpr int kResizedInputCount = 2;
  static constexpr int kResizedOutputCount = 2;
  int likelihood;
  bool has_upstream_map, needs_depth, needs_spread, needs_map;
  float eps, floor, beta, base_weight, constant;  // the floor is eps in the units of the input

  INLINE Nll(const Call& call, int64_t)
      : LossOp(call),
        likelihood(call.settings[kLikelihood]),
        has_upstream_map(call.in[kUpstreamMap].data),
        needs_depth(call.out[kDepthGradient].data),
        needs_spread(call.out[kSpreadGradient].data),
        needs_map(call.out[kLossMap].data),
        eps(call.settings[kEps]),
        floor(call.settings[kFloor]),
        beta(call.settings[kBeta]),
        base_weight(call.settings[kWeight]),
        constant(call.settings[kConstant]) {}
};

template <Nll::Likelihood kKind>
struct NllVariant : Nll {
  template <class Pixel>
  INLINE void apply(const Pixel& pixel, Accumulator<Nll>* accumulator) const {
    const Predicate valid = kKind == kTorch ? pixel.weight() > 0.f : is_valid(pixel);
    const Real error = pixel.load(kDepth) - pixel.target();
    const Real raw_spread = pixel.load(kSpread);
    const Real error_term = kKind == kLaplace ? abs(error) : error * error;
    Real clamped = clamp_min(raw_spread, floor);
    if (kKind == kTorch) clamped = select(raw_spread < 0.f, splat(NAN), clamped);
    const Real log_spread = kKind == kLogVariance ? clamped : log(clamped);
    const Real inverse = kKind == kLogVariance ? exp(-clamped) : reciprocal(clamped);
    Real weight = base_weight * pixel.weight();
    if (kKind != kTorch && kKind != kLaplace && beta != 0) weight = weight * exp(beta * log_spread);

    Real loss = weight * (error_term * inverse + log_spread);
    loss = zero_unless(valid, kKind == kTorch ? loss + constant : loss);
    accumulator->sums[0] += loss;
    accumulator->sums[1] += zero_unless(valid, pixel.weight());
    if (needs_map) pixel.store(kLossMap, loss);

    Real scale = gradient_scale * weight;
    if (has_upstream_map) scale = scale * pixel.load(kUpstreamMap);
    if (needs_depth) {
      const Real slope = kKind == kLaplace ? sign(error) : 2.f * error;
      pixel.store(kDepthGradient, zero_unless(valid, scale * inverse * slope));
    }
    if (!needs_spread) return;
    Real gradient = (kKind == kLogVariance ? scale : scale * inverse) * (1.f - error_term * inverse);
    if (kKind != kTorch && any(raw_spread < floor)) {
      // Below `floor`, the gradient is kept only if descent would increase the spread.
      if (kKind == kLogVariance)
        gradient = select(raw_spread < floor, gradient * exp(raw_spread - floor), gradient);
      gradient = zero_if((raw_spread < floor) & (error_term <= eps), gradient);
    }
    pixel.store(kSpreadGradient, zero_unless(valid, gradient));
  }
};

template <class Body>
INLINE void specialise(const Nll& op, Body body) {
  switch (op.likelihood) {
    case Nll::kGaussian:
      return body(NllVariant<Nll::kGaussian>{op});
    case Nll::kLogVariance:
      return body(NllVariant<Nll::kLogVariance>{op});
    case Nll::kLaplace:
      return body(NllVariant<Nll::kLaplace>{op});
    default:
      return body(NllVariant<Nll::kTorch>{op});
  }
}

}  // namespace sigmadepth
