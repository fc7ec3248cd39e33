// d̂ = Σ λ d, the weights λ, and the mixture's variance: its noise Σ λ σ² and its disagreement Σ λ (d − d̂)².
// In log space these are of log depth, and the results are exp d̂ and the variance times the square of that.
#pragma once

#include "blend.h"

namespace sigmadepth {

struct MixtureVariance {
  Real noise, disagreement;
};

template <class Pixel>
INLINE MixtureVariance compute_mixture_variance(const Pixel& pixel, const Weighting& weighting,
                                                const Blend<Pixel, Weighting>& blend) {
  Real noise = {};
  Real disagreement = {};
  pixel.for_each_member([&](int k) {
    const Real weight = blend.weight(k);
    const Real deviation = blend.deviation(k);
    noise += weight * weighting.load_variance(pixel, k);
    disagreement += weight * deviation * deviation;
  });
  return {noise, disagreement};
}

// If the `kDisagreement` output is absent, the disagreement is added to the noise.
struct Fuse : PixelOp {
  enum Output { kWeights, kDepth, kNoise, kDisagreement };
  static constexpr Layout kInputLayout{3, 0};
  static constexpr Layout kOutputLayout{1, 3};
  static constexpr int kResizedInputCount = 3;
  Weighting weighting;
  bool needs_weights, needs_variance, splits_variance;

  INLINE Fuse(const Call& call, int64_t)
      : weighting(call.settings),
        needs_weights(call.out[kWeights].data),
        needs_variance(call.out[kNoise].data),
        splits_variance(call.out[kDisagreement].data) {}

  template <class Pixel>
  INLINE void apply(const Pixel& pixel, Accumulator<Fuse>*) const {
    const Blend blend(pixel, weighting);
    const Real depth = weighting.is_log_space ? exp(blend.depth) : blend.depth;
    pixel.store(kDepth, depth);
    if (needs_weights) pixel.store_stack(kWeights, [&](int k) { return blend.weight(k); });
    if (!needs_variance) return;
    auto [noise, disagreement] = compute_mixture_variance(pixel, weighting, blend);
    if (weighting.is_log_space) {
      noise = noise * depth * depth;
      disagreement = disagreement * depth * depth;
    }
    pixel.store(kNoise, splits_variance ? noise : noise + disagreement);
    if (splits_variance) pixel.store(kDisagreement, disagreement);
  }
};

// With u the gradient with respect to each weight, the scores' gradient is λ (u − Σ λ u).
// The disagreement does not depend on d̂ to first order, because Σ λ (d − d̂) = 0.
struct FuseBackward : PixelOp {
  enum Input { kUpstreamWeights = 3, kUpstreamDepth, kUpstreamNoise, kUpstreamDisagreement };
  static constexpr Layout kInputLayout{4, 3};
  static constexpr Layout kOutputLayout{3, 0};
  static constexpr int kResizedInputCount = 3;
  static constexpr int kResizedOutputCount = 3;
  Weighting weighting;
  StackGradients needs_gradient;
  bool has_weights, has_depth, has_noise, has_disagreement;

  INLINE FuseBackward(const Call& call, int64_t)
      : weighting(call.settings),
        needs_gradient(call),
        has_weights(call.in[kUpstreamWeights].data),
        has_depth(call.in[kUpstreamDepth].data),
        has_noise(call.in[kUpstreamNoise].data),
        has_disagreement(call.in[kUpstreamDisagreement].data) {}

  template <class Pixel>
  INLINE void apply(const Pixel& pixel, Accumulator<FuseBackward>*) const {
    const Blend blend(pixel, weighting);
    Real grad_depth = has_depth ? pixel.load(kUpstreamDepth) : Real{};
    Real grad_noise = has_noise ? pixel.load(kUpstreamNoise) : Real{};
    Real grad_disagreement = has_disagreement ? pixel.load(kUpstreamDisagreement) : Real{};
    if (weighting.is_log_space) {
      const Real depth = exp(blend.depth);
      const MixtureVariance variance = compute_mixture_variance(pixel, weighting, blend);
      grad_noise = grad_noise * depth * depth;
      grad_disagreement = grad_disagreement * depth * depth;
      grad_depth = grad_depth * depth +
                   2.f * (grad_noise * variance.noise + grad_disagreement * variance.disagreement);
    }
    const auto grad_weight = [&](int k) {
      Real value = (grad_depth + grad_disagreement * blend.deviation(k)) * blend.deviation(k);
      if (has_weights) value += pixel.load(kUpstreamWeights, k);
      if (has_noise) value += grad_noise * weighting.load_variance(pixel, k);
      return value;
    };
    Real mean_grad_weight = {};
    pixel.for_each_member([&](int k) { mean_grad_weight += blend.weight(k) * grad_weight(k); });
    const auto grad_score = [&](int k) { return blend.weight(k) * (grad_weight(k) - mean_grad_weight); };
    if (needs_gradient.logits) {
      pixel.store_stack(kLogits,
                        [&](int k) { return weighting.compute_logit_gradient(pixel, k, grad_score(k)); });
    }
    if (needs_gradient.depths) {
      pixel.store_stack(kDepths, [&](int k) {
        return blend.weight(k) * (grad_depth + 2.f * grad_disagreement * blend.deviation(k));
      });
    }
    if (needs_gradient.variances) {
      const auto centred_grad_score = blend.centre_gradients(grad_score);
      pixel.store_stack(kVariances, [&](int k) {
        Real through_noise = grad_noise * blend.weight(k);
        if (weighting.is_log_space) through_noise = through_noise * weighting.load_variance(pixel, k);
        return weighting.compute_variance_gradient(pixel, k, blend.score(k), centred_grad_score(k)) +
               through_noise;
      });
    }
  }
};

}  // namespace sigmadepth
