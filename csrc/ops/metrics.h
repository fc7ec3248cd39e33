// The ten depth metrics, of one prediction or of the seven rules for fusing an ensemble.
#pragma once

#include "blend.h"
#include "oracle.h"
#include "silog.h"

namespace sigmadepth {

constexpr float kDelta = 1.25f;

INLINE Predicate is_within_ratio(Real depth, Real target, float factor) {
  return (depth < factor * target) & (target < factor * depth);
}

// Reads a prediction in metres and m², from maps that hold those or a head's log depth and log variance.
struct PredictionOp : PixelOp {
  enum Input { kDepth, kVariance };
  enum Setting { kIsLogSpace };
  static constexpr Layout kInputLayout{0, 2};
  static constexpr int kResizedInputCount = 2;
  bool is_log_space;

  INLINE explicit PredictionOp(const Call& call) : is_log_space(call.settings[kIsLogSpace] != 0) {}

  template <class Pixel>
  INLINE Real load_depth(const Pixel& pixel) const {
    return is_log_space ? exp(pixel.load(kDepth)) : pixel.load(kDepth);
  }

  template <class Pixel>
  INLINE Real load_variance(const Pixel& pixel) const {
    return is_log_space ? exp(pixel.load(kVariance) + 2.f * pixel.load(kDepth)) : pixel.load(kVariance);
  }
};

constexpr float kDepthFloor = 1e-6f;

template <class Base>
struct MetricsOp : Base {
  enum Sum { kSquared, kAbsolute, kRelative, kSquaredRelative, kAbsoluteLog, kDelta1, kDelta2, kDelta3 };
  using Base::Base;
  static constexpr int kSumCount = 8;
  static constexpr int kMetrics = 10;
  static constexpr bool kHasMoments = true;
  static constexpr bool kHasFinalizer = true;

  // At an invalid pixel, `depth` and `target` are set to 1, which adds 0 to every error.
  template <class Op>
  INLINE static void add(Accumulator<Op>& accumulator, Real depth, Real target, Predicate valid) {
    depth = select(valid, depth, splat(1));
    target = select(valid, target, splat(1));
    const Real error = abs(depth - target);
    const Real relative = error * reciprocal(target);
    const Real increment = indicator(valid);
    const Real log_ratio = compute_log_error(depth, target, kDepthFloor);
    accumulator.sums[kSquared] += error * error;
    accumulator.sums[kAbsolute] += error;
    accumulator.sums[kRelative] += relative;
    accumulator.sums[kSquaredRelative] += relative * error;
    accumulator.sums[kAbsoluteLog] += abs(log_ratio);
    accumulator.sums[kDelta1] += zero_unless(is_within_ratio(depth, target, kDelta), increment);
    accumulator.sums[kDelta2] += zero_unless(is_within_ratio(depth, target, kDelta * kDelta), increment);
    accumulator.sums[kDelta3] +=
        zero_unless(is_within_ratio(depth, target, kDelta * kDelta * kDelta), increment);
    accumulator.moments.add(log_ratio, increment);
  }

  // With no valid pixel, every metric is 0 / 0.
  INLINE static WeightedValue finalize(const double* totals, const Call& call, int64_t image, int rule) {
    const double count = totals[kSumCount];
    const double ln10 = 2.302585092994046;
    float* metric = call.out[0].get_entries(image) + rule * kMetrics;
    *metric++ = compute_silog(totals + kSumCount, count, 1);
    *metric++ = ::sqrt(totals[kSquared] / count);
    for (int sum = kAbsolute; sum <= kSquaredRelative; ++sum) *metric++ = totals[sum] / count;
    *metric++ = compute_silog(totals + kSumCount, count, 0);
    *metric++ = totals[kAbsoluteLog] / count / ln10;
    for (int sum = kDelta1; sum <= kDelta3; ++sum) *metric++ = totals[sum] / count;
    return {};
  }
};

struct DepthMetrics : MetricsOp<PredictionOp> {
  static constexpr Layout kInputLayout{0, 1};
  static constexpr int kResizedInputCount = 1;

  INLINE DepthMetrics(const Call& call, int64_t) : MetricsOp(call) {}

  template <class Pixel>
  INLINE void apply(const Pixel& pixel, Accumulator<DepthMetrics>* accumulator) const {
    add(*accumulator, load_depth(pixel), pixel.target(), is_valid(pixel));
  }
};

struct CompareRules : MetricsOp<PixelOp> {
  enum Input { kCategory = 3 };
  static constexpr Layout kInputLayout{3, 0};
  static constexpr int kResizedInputCount = 3;
  static constexpr int kRuleCount = 7;
  Weighting weighting;
  int64_t category;
  float inverse_member_count;

  struct Precision {
    template <class Body>
    INLINE void unswitch(Body body) const {
      body(*this);
    }

    template <class Pixel>
    INLINE Real score(const Pixel& pixel, int k) const {
      return reciprocal(load_clamped_variance(pixel, k));
    }
  };

  INLINE CompareRules(const Call& call, int64_t image)
      : weighting(call.settings),
        category(*call.in[kCategory].get_entries<int64_t>(image)),
        inverse_member_count(1.f / call.member_count) {
    weighting.is_log_space = false;
  }

  // Calls `add_rule(rule, depth)` for each rule.
  template <class Pixel, class AddRule>
  INLINE void predict(const Pixel& pixel, AddRule add_rule) const {
    const Precision precision;
    Real sum = {};
    Real precision_sum = {};
    Real weighted_sum = {};
    Real expert = splat(NAN);
    pixel.for_each_member([&](int k) {
      const Real depth = pixel.load(kDepths, k);
      const Real weight = precision.score(pixel, k);
      sum += depth;
      precision_sum += weight;
      weighted_sum += weight * depth;
      if (k == category) expert = depth;
    });
    add_rule(0, Blend(pixel, weighting).depth);
    add_rule(1, pixel.load(kDepths, 0));
    add_rule(2, sum * inverse_member_count);
    add_rule(3, Blend(pixel, precision).depth);
    add_rule(4, weighted_sum * reciprocal(precision_sum));
    add_rule(5, expert);
    add_rule(6, ClosestMember(pixel, kDepths, pixel.target(), [&](int k) {
                  return pixel.load(kDepths, k);
                }).payload);
  }

  template <class Pixel>
  INLINE void apply(const Pixel& pixel, Accumulator<CompareRules>* accumulator) const {
    const Predicate valid = is_valid(pixel);
    predict(pixel, [&](int rule, Real depth) { add(accumulator[rule], depth, pixel.target(), valid); });
  }
};

}  // namespace sigmadepth
