// The base types of the per-pixel operations.
//
// The maths in this directory is shared by all drivers. A driver first defines `Real` (one float on a
// GPU, several on the CPU) with its elementary functions, and then calls `Op::apply` with a `Pixel`:
//   target(), weight()              the target, and the pixel's weight, which is 1 without a mask
//   load(input, member)             an input, as float32
//   store(output, value)            an output map, rounded to its dtype
//   store_stack(output, get_value)  an output stack, from get_value(k)
//   for_each_member(body)           calls body(k) for each member, in order
//   kCachedMemberCount              the number of members whose intermediate values are cached
#pragma once

#include "../call.h"

namespace sigmadepth {

constexpr float kInfinity = INFINITY;

// The first tensors of a list are [B, M, H, W] stacks, the next are [B, H, W] maps, and the rest are
// per-image.
struct Layout {
  int stacks, maps;
};

// The defaults, which an operation overrides. It is constructed from the call and an image's index.
struct PixelOp {
  static constexpr Layout kInputLayout{0, 0};
  static constexpr Layout kOutputLayout{0, 0};

  // The number of leading inputs that may differ from the call's size, and of leading outputs that are their
  // gradients. The driver resizes them (see ../resize.h).
  static constexpr int kResizedInputCount = 0;
  static constexpr int kResizedOutputCount = 0;

  // Whether `apply` multiplies by the pixel's weight, which a driver may then make a constant.
  static constexpr bool kIsWeighted = false;

  // The member count if the operation fixes it, and otherwise 0.
  static constexpr int kFixedMemberCount = 0;

  // There are `kRuleCount` accumulators, each of `kSumCount` floats and, if `kHasMoments`, of Σw, Σwx and
  // Σwx².
  static constexpr int kRuleCount = 1;
  static constexpr int kSumCount = 0;
  static constexpr bool kHasMoments = false;

  // The number of histograms. They are added to output 0, which is int64 [B, histograms, bins, (count, sum)].
  static constexpr int kHistogramCount = 0;

  // Whether `finalize(totals, call, image, rule)` turns each image's totals into results and a
  // `WeightedValue`.
  static constexpr bool kHasFinalizer = false;

  // If not -1, the output that gets Σ value / Σ weight of the batch; the next one gets that divisor. Without
  // `finalize`, the operation's two sums are the value and the weight.
  static constexpr int kReducedOutput = -1;

  // If not -1, the input that, where present, replaces Σ weight as the divisor.
  static constexpr int kNormaliserInput = -1;

  // With 2, `finalize` gives two `WeightedValue`s, which are reduced separately, and there are two divisors.
  // The second term goes to the output after the divisors or, if that is absent, is added to the first.
  static constexpr int kTermCount = 1;

  INLINE bool can_skip() const { return false; }
};

// Calls `body` with `op`, or with a variant of it that has a setting as a compile-time constant.
template <class Op, class Body>
INLINE void specialise(const Op& op, Body body) {
  body(op);
}

template <class Op>
INLINE int get_member_count(const Call& call) {
  return Op::kFixedMemberCount ? Op::kFixedMemberCount : call.member_count;
}

struct WeightedValue {
  double value, weight;
};

template <class Op>
struct Accumulator {
  static constexpr int kTotalCount = Op::kSumCount + 3 * Op::kHasMoments;
  Sum sums[Op::kSumCount ? Op::kSumCount : 1] = {};
  Moments moments = {};
  Histograms histograms = {};
};

template <class Op>
INLINE bool has_batch_reduction(const Call& call) {
  if constexpr (Op::kReducedOutput < 0) return false;
  else return call.out[Op::kReducedOutput].data || call.out[Op::kReducedOutput + 1].data;
}

// Scratch memory for each chunk's totals, [images, rules, chunks, totals], then for each image's
// `WeightedValue`.
template <class Op>
struct Partials {
  static constexpr int kTotalCount = Accumulator<Op>::kTotalCount;
  int64_t chunk_count, row_count;  // chunks in an image; images times rules
  double* data;                    // null if no output depends on the sums

  Partials(const Call& call, int64_t chunk_count, char* scratch)
      : chunk_count(chunk_count),
        row_count(Op::kHasFinalizer || has_batch_reduction<Op>(call) ? call.image_count * Op::kRuleCount : 0),
        data(row_count ? reinterpret_cast<double*>(scratch) : nullptr) {}

  int64_t bytes() const {
    return row_count * (chunk_count * kTotalCount + 2 * Op::kTermCount) * sizeof(double);
  }
  INLINE double* get_totals(int64_t row, int64_t chunk = 0) const {
    return data + (row * chunk_count + chunk) * kTotalCount;
  }
  INLINE double* pairs() const { return Op::kHasFinalizer ? get_totals(row_count) : data; }
  INLINE int64_t pair_count() const { return Op::kHasFinalizer ? row_count : row_count * chunk_count; }

  INLINE void finalize(const double* totals, const Call& call, int64_t row) const {
    auto terms = Op::finalize(totals, call, row / Op::kRuleCount, row % Op::kRuleCount);
    static_assert(sizeof terms == Op::kTermCount * sizeof(WeightedValue));
    reinterpret_cast<decltype(terms)*>(pairs())[row] = terms;
  }
};

// A sum over no valid pixel is 0, so any nonzero divisor gives its mean.
INLINE double to_divisor(double weight) { return weight == 0 ? 1 : weight; }

template <class Op>
INLINE void store_batch_reduction(const double* totals, const Call& call) {
  const View* outputs = call.out + Op::kReducedOutput;
  double mean = 0;
  for (int term = 0; term < Op::kTermCount; ++term) {
    const double value = totals[2 * term];
    double weight = totals[2 * term + 1];
    if constexpr (Op::kNormaliserInput >= 0) {
      if (call.in[Op::kNormaliserInput].data) weight = *call.in[Op::kNormaliserInput].get_entries(term);
    }
    weight = to_divisor(weight);
    if (outputs[1].data) *outputs[1].get_entries(term) = weight;
    if (term == 1 && outputs[2].data) *outputs[2].get_entries(0) = value / weight;
    else mean += value / weight;
  }
  if (outputs[0].data) *outputs[0].get_entries(0) = mean;
}

// A loss that can write its gradient in the forward pass, for a speculated upstream gradient. The backward
// pass launches the same kernel with the actual upstream gradient, and it exits early if the two are equal.
struct LossOp : PixelOp {
  enum PerImageInput { kUpstream = 4, kDivisor, kSpeculatedUpstream, kNormaliser };
  static constexpr bool kIsWeighted = true;
  static constexpr int kSumCount = 2;
  static constexpr int kReducedOutput = 4;
  static constexpr int kNormaliserInput = kNormaliser;
  float gradient_scale;
  bool is_speculation_correct;

  INLINE explicit LossOp(const Call& call) {
    const float upstream = call.in[kUpstream].value_or(0, 1);
    const float divisor = call.in[kDivisor].value_or(0, 1);
    gradient_scale = divisor == 0 ? upstream : upstream / divisor;
    is_speculation_correct =
        call.in[kSpeculatedUpstream].data && *call.in[kSpeculatedUpstream].get_entries(0) == upstream;
  }

  INLINE bool can_skip() const { return is_speculation_correct; }
};

INLINE Predicate is_valid(Real target, Real weight) {
  return (target > 0.f) & (target < kInfinity) & (weight > 0.f);
}

template <class Pixel>
INLINE Predicate is_valid(const Pixel& pixel) {
  return is_valid(pixel.target(), pixel.weight());
}

// A select, not a product, so that a NaN at an invalid pixel is dropped.
INLINE Real zero_unless(Predicate condition, Real value) { return select(condition, value, Real{}); }
INLINE Real zero_if(Predicate condition, Real value) { return select(condition, Real{}, value); }

INLINE Real splat(float value) { return value - Real{}; }
INLINE Real indicator(Predicate condition) { return zero_unless(condition, splat(1)); }
INLINE Real sign(Real value) { return indicator(value > 0.f) - indicator(value < 0.f); }

// Propagates NaN, unlike fmax.
INLINE Real clamp_min(Real value, float floor) { return maximum(splat(floor), value); }
INLINE Real clamp_between(Real value, float low, float high) {
  return minimum(splat(high), clamp_min(value, low));
}

}  // namespace sigmadepth
