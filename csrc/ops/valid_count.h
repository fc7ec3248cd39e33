// The total weight of the valid pixels, which a mean's gradient needs before it can be written.
#pragma once

#include "op.h"

namespace sigmadepth {

struct ValidCount : PixelOp {
  enum Output { kPerImage, kUnusedMean, kDivisor };
  static constexpr int kSumCount = 1;
  static constexpr bool kHasFinalizer = true;
  static constexpr int kReducedOutput = kUnusedMean;

  INLINE ValidCount(const Call&, int64_t) {}

  template <class Pixel>
  INLINE void apply(const Pixel& pixel, Accumulator<ValidCount>* accumulator) const {
    accumulator->sums[0] += zero_unless(is_valid(pixel), pixel.weight());
  }

  INLINE static WeightedValue finalize(const double* totals, const Call& call, int64_t image, int) {
    if (call.out[kPerImage].data) *call.out[kPerImage].get_entries(image) = totals[0];
    return {0, totals[0]};
  }
};

}  // namespace sigmadepth
