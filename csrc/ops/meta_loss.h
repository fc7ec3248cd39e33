// α (d̂ − target)² − β ln λ_oracle + γ H(λ), with its gradient.
#pragma once

#include "blend.h"
#include "oracle.h"

namespace sigmadepth {

struct MetaLoss : LossOp {
  enum Input { kUpstreamMap = 3 };
  enum Output { kLossMap = 3 };
  enum Setting { kWeighting, kAlpha = Weighting::kSettingCount, kBeta, kGamma };
  static constexpr Layout kInputLayout{3, 1};
  static constexpr Layout kOutputLayout{3, 1};
  static constexpr int kResizedInputCount = 3;
  static constexpr int kResizedOutputCount = 3;
  Weighting weighting;
  StackGradients needs_gradient;
  bool has_upstream_map, needs_map;
  float alpha, beta, gamma;

  INLINE MetaLoss(const Call& call, int64_t)
      : LossOp(call),
        weighting(call.settings + kWeighting),
        needs_gradient(call),
        has_upstream_map(call.in[kUpstreamMap].data),
        needs_map(call.out[kLossMap].data),
        alpha(call.settings[kAlpha]),
        beta(call.settings[kBeta]),
        gamma(call.settings[kGamma]) {}

  template <class Pixel>
  INLINE void apply(const Pixel& pixel, Accumulator<MetaLoss>* accumulator) const {
    const Predicate valid = is_valid(pixel);
    const Blend blend(pixel, weighting);
    const Real depth = weighting.is_log_space ? exp(blend.depth) : blend.depth;
    const Real member_target = weighting.is_log_space ? log(pixel.target()) : pixel.target();
    const ClosestMember oracle(pixel, kDepths, member_target, [&](int k) { return blend.score(k); });
    const Real error = depth - pixel.target();
    const Real log_exp_sum = log(blend.exp_sum);
    const Real cross_entropy = log_exp_sum - (oracle.payload - blend.max_score);
    const Real entropy = log_exp_sum - blend.mean_shift;
    const Real loss =
        zero_unless(valid, pixel.weight() * (alpha * error * error + beta * cross_entropy + gamma * entropy));
    accumulator->sums[0] += loss;
    accumulator->sums[1] += zero_unless(valid, pixel.weight());
    if (needs_map) pixel.store(kLossMap, loss);

    // The scores' gradient is λ (2α error (d − d̂) − γ (ln λ + H)) + β (λ − [k is the oracle]).
    Real scale = gradient_scale * pixel.weight();
    if (has_upstream_map) scale = scale * pixel.load(kUpstreamMap);
    const Real grad_depth = 2 * alpha * scale * (weighting.is_log_space ? error * depth : error);
    const Real grad_cross_entropy = beta * scale;
    const Real grad_entropy = gamma * scale;
    const auto grad_score = [&](int k) {
      const Real weight = blend.weight(k);
      const Real centred_score = (blend.score(k) - blend.max_score) - blend.mean_shift;
      return weight * (grad_depth * blend.deviation(k) - grad_entropy * centred_score) +
             grad_cross_entropy * (weight - indicator(oracle.index == k));
    };
    const auto store = [&](int output, auto compute_gradient) {
      pixel.store_stack(output, [&](int k) { return zero_unless(valid, compute_gradient(k)); });
    };
    if (needs_gradient.logits) {
      weighting.unswitch([&](const Weighting& constant) {
        store(kLogits, [&](int k) { return constant.compute_logit_gradient(pixel, k, grad_score(k)); });
      });
    }
    if (needs_gradient.depths) store(kDepths, [&](int k) { return blend.weight(k) * grad_depth; });
    if (needs_gradient.variances) {
      const auto centred_grad_score = blend.centre_gradients(grad_score);
      store(kVariances, [&](int k) {
        return weighting.compute_variance_gradient(pixel, k, blend.score(k), centred_grad_score(k));
      });
    }
  }
};

}  // namespace sigmadepth
