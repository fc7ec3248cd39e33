// The member closest to the target.
#pragma once

#include "op.h"

namespace sigmadepth {

// Ties go to the lowest index, and NaN is never selected. `payload` is that of the selected member.
struct ClosestMember {
  Index index;
  Real payload;

  template <class Pixel, class Payload>
  INLINE ClosestMember(const Pixel& pixel, int depths, Real target, Payload get_payload) {
    Real min_distance = splat(kInfinity);
    Real best_payload = get_payload(0);
    Index best_index = {};
    pixel.for_each_member([&](int k) {
      const Real distance = abs(pixel.load(depths, k) - target);
      const Predicate is_closer = distance < min_distance;
      min_distance = select(is_closer, distance, min_distance);
      best_index = select(is_closer, Index{} + k, best_index);
      best_payload = select(is_closer, get_payload(k), best_payload);
    });
    index = best_index;
    payload = best_payload;
  }
};

struct OracleArgmin : PixelOp {
  enum Input { kMemberDepths };
  enum Output { kIndex };
  static constexpr Layout kInputLayout{1, 0};
  static constexpr Layout kOutputLayout{0, 1};
  static constexpr int kResizedInputCount = 1;
  static constexpr float kNoMember = 255;

  INLINE OracleArgmin(const Call&, int64_t) {}

  template <class Pixel>
  INLINE void apply(const Pixel& pixel, Accumulator<OracleArgmin>*) const {
    const ClosestMember closest(pixel, kMemberDepths, pixel.target(), [](int) { return Real{}; });
    pixel.store(kIndex, select(is_valid(pixel), to_real(closest.index), splat(kNoMember)));
  }
};

}  // namespace sigmadepth
