// The softmax over members, the weighted depth, and the backward pass from scores to their inputs.
#pragma once

#include "op.h"

namespace sigmadepth {

// The indices of the three stacks in the inputs, and of their gradients in the outputs.
enum { kLogits, kDepths, kVariances };

constexpr float kVarianceFloor = 1e-12f;
constexpr float kLogVarianceFloor = -27.6310211f;

template <class Pixel>
INLINE Real load_clamped_variance(const Pixel& pixel, int k) {
  return clamp_min(pixel.load(kVariances, k), kVarianceFloor);
}

// Scores are z / (σ² τ) if scaled, and z / τ − ln σ² if not. In log space, the stacks hold log depth and the
// logarithm of its variance.
struct Weighting {
  static constexpr int kSettingCount = 3;
  float inverse_tau;
  bool scaled, is_log_space;

  INLINE explicit Weighting(const float* settings)
      : inverse_tau(settings[0]), scaled(settings[1] != 0), is_log_space(settings[2] != 0) {}

  // Calls `body` with a copy whose flags are constants, so that a loop over members in it has no branch.
  template <class Body>
  INLINE void unswitch(Body body) const {
    const auto call_with = [&](bool is_scaled, bool has_logarithms) {
      Weighting copy = *this;
      copy.scaled = is_scaled;
      copy.is_log_space = has_logarithms;
      body(copy);
    };
    if (scaled) is_log_space ? call_with(true, true) : call_with(true, false);
    else is_log_space ? call_with(false, true) : call_with(false, false);
  }

  template <class Pixel>
  INLINE Real load_variance(const Pixel& pixel, int k) const {
    return is_log_space ? exp(pixel.load(kVariances, k)) : pixel.load(kVariances, k);
  }

  template <class Pixel>
  INLINE Real compute_precision(const Pixel& pixel, int k) const {
    return reciprocal(clamp_min(load_variance(pixel, k), kVarianceFloor));
  }

  // A score can reach 1e11. An FMA in `score − max_score` would leave the maximum a large rounding error.
  template <class Pixel>
  INLINE Real score(const Pixel& pixel, int k) const {
    const Real logit = multiply_unfused(pixel.load(kLogits, k), splat(inverse_tau));
    if (scaled) return multiply_unfused(logit, compute_precision(pixel, k));
    if (is_log_space) return logit - clamp_min(pixel.load(kVariances, k), kLogVarianceFloor);
    return logit - log(load_clamped_variance(pixel, k));
  }

  template <class Pixel>
  INLINE Real compute_logit_gradient(const Pixel& pixel, int k, Real score_gradient) const {
    const Real gradient = score_gradient * inverse_tau;
    return scaled ? gradient * compute_precision(pixel, k) : gradient;
  }

  // The gradient of the `kVariances` input, through the score.
  template <class Pixel>
  INLINE Real compute_variance_gradient(const Pixel& pixel, int k, Real score, Real score_gradient) const {
    const Real input = pixel.load(kVariances, k);
    const Real gradient = -(scaled ? score_gradient * score : score_gradient);
    if (is_log_space) return zero_if(input < kLogVarianceFloor, gradient);
    return zero_if(input < kVarianceFloor, gradient * reciprocal(input));
  }
};

// Caches the scores and exponentials of the first `kCachedMemberCount` members, and recomputes the others.
template <class Pixel, class Scorer>
class Blend {
  static constexpr int kCachedMemberCount = Pixel::kCachedMemberCount;
  const Pixel& pixel_;
  const Scorer& scorer_;
  Real scores_[kCachedMemberCount ? kCachedMemberCount : 1],
      exponentials_[kCachedMemberCount ? kCachedMemberCount : 1], inverse_exp_sum_;

 public:
  Real max_score;
  Real exp_sum;     // Σ exp(score − max_score)
  Real depth;       // Σ λ d
  Real mean_shift;  // Σ λ (score − max_score)

  INLINE Blend(const Pixel& pixel, const Scorer& scorer) : pixel_(pixel), scorer_(scorer) {
    Real running_max = splat(-kInfinity);
    Real sum = {};
    Real depth_sum = {};
    Real shift_sum = {};
    scorer.unswitch([&](const Scorer& constant_scorer) {
      pixel.for_each_member([&](int k) {
        const Real value = constant_scorer.score(pixel, k);
        if (k < kCachedMemberCount) scores_[k] = value;
        running_max = maximum(value, running_max);
      });
    });
    pixel.for_each_member([&](int k) {
      const Real shift = score(k) - running_max;
      const Real exponential = exp(shift);
      if (k < kCachedMemberCount) exponentials_[k] = exponential;
      sum += exponential;
      depth_sum += exponential * pixel.load(kDepths, k);
      shift_sum += exponential * shift;
    });
    max_score = running_max;
    exp_sum = sum;
    inverse_exp_sum_ = reciprocal(sum);
    depth = depth_sum * inverse_exp_sum_;
    mean_shift = shift_sum * inverse_exp_sum_;
  }

  INLINE Real score(int k) const { return k < kCachedMemberCount ? scores_[k] : scorer_.score(pixel_, k); }
  INLINE Real weight(int k) const {
    return (k < kCachedMemberCount ? exponentials_[k] : exp(score(k) - max_score)) * inverse_exp_sum_;
  }
  INLINE Real deviation(int k) const { return pixel_.load(kDepths, k) - depth; }

  // Returns `grad_score` without its rounding error along the weights: exact gradients of scores sum to 0. If
  // one member has nearly all the weight, that error is as large as its gradient, and its small variance then
  // magnifies it.
  template <class GradScore>
  INLINE auto centre_gradients(GradScore grad_score) const {
    Real residual = {};
    pixel_.for_each_member([&](int k) { residual += grad_score(k); });
    return [this, grad_score, residual](int k) { return grad_score(k) - weight(k) * residual; };
  }
};

// Which of the three stacks require a gradient.
struct StackGradients {
  bool logits, depths, variances;

  INLINE explicit StackGradients(const Call& call)
      : logits(call.out[kLogits].data),
        depths(call.out[kDepths].data),
        variances(call.out[kVariances].data) {}
};

}  // namespace sigmadepth
