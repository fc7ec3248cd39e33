// Counts pixels by accuracy and by certainty, finding each image's median variance by radix selection.
#pragma once

#include "metrics.h"

namespace sigmadepth {

constexpr uint32_t kInvalidKey = 0xffffffff;

// A key is the variance's 31 bits, which sort as it does, followed by one bit for "accurate".
struct PavpuKeys : PredictionOp {
  enum Output { kKey };
  static constexpr Layout kOutputLayout{0, 1};

  INLINE PavpuKeys(const Call& call, int64_t) : PredictionOp(call) {}

  template <class Pixel>
  INLINE void apply(const Pixel& pixel, Accumulator<PavpuKeys>*) const {
    const Real variance = load_variance(pixel);
    const Real ordered =
        select(variance < kInfinity, zero_unless(variance > 0.f, variance), splat(kInfinity));
    const Bits shifted = reinterpret<Bits>(ordered) << 1;
    const Bits key =
        select(is_within_ratio(load_depth(pixel), pixel.target(), kDelta), shifted | 1u, shifted);
    pixel.store(kKey, reinterpret<Real>(select(is_valid(pixel), key, Bits{} + kInvalidKey)));
  }
};

// Radix selection of the median, most significant digit first. At each level, the drivers histogram the keys
// that match `prefix`, and `select_digit` moves those below the median's digit from "uncertain" to "certain".
template <int kDigitBits>
struct RadixSelect {
  enum Count { kAccurateCertain, kAccurateUncertain, kInaccurateCertain, kInaccurateUncertain };
  static constexpr int kLevels = (31 + kDigitBits - 1) / kDigitBits;
  static constexpr int kDigits = 1 << kDigitBits;
  static constexpr int kBins = 2 * kDigits;

  struct Search {
    unsigned long long histogram[kBins];
    uint32_t prefix;
  };

  static int64_t scratch_bytes(const Call& call) { return call.image_count * sizeof(Search); }

  INLINE static int get_bit_offset(int level) {
    return level + 1 == kLevels ? 0 : 32 - kDigitBits * (level + 1);
  }

  template <class Key>
  INLINE static auto is_candidate(Key key, uint32_t prefix, int level) {
    return (key < kInvalidKey) & ((key & ~(0xffffffffu >> kDigitBits * level)) == prefix);
  }

  template <class Key>
  INLINE static Key get_bin_index(Key key, int level) {
    return 2u * ((key & ~1u) >> get_bit_offset(level) & (kDigits - 1u)) + (key & 1u);
  }

  // Returns the median's digit at `level`, shifted to its bit offset.
  INLINE static uint32_t select_digit(const unsigned long long* histogram, int level, int64_t* counts) {
    int64_t accurate = 0;
    int64_t inaccurate = 0;
    if (level == 0) {
      for (int digit = 0; digit < kDigits; ++digit) {
        inaccurate += histogram[2 * digit];
        accurate += histogram[2 * digit + 1];
      }
      counts[kAccurateCertain] = counts[kInaccurateCertain] = 0;
      counts[kAccurateUncertain] = accurate;
      counts[kInaccurateUncertain] = inaccurate;
      accurate = inaccurate = 0;
    }
    // A digit lies below the lower median if, with it, fewer than half of the pixels are certain.
    int64_t margin = counts[kAccurateUncertain] + counts[kInaccurateUncertain] - counts[kAccurateCertain] -
                     counts[kInaccurateCertain];
    uint32_t digits_below = 0;
    for (int digit = 0; digit < kDigits; ++digit) {
      const int64_t bin_inaccurate = histogram[2 * digit];
      const int64_t bin_accurate = histogram[2 * digit + 1];
      margin -= 2 * (bin_inaccurate + bin_accurate);
      digits_below += margin > 0;
      inaccurate += margin > 0 ? bin_inaccurate : 0;
      accurate += margin > 0 ? bin_accurate : 0;
    }
    counts[kAccurateCertain] += accurate;
    counts[kAccurateUncertain] -= accurate;
    counts[kInaccurateCertain] += inaccurate;
    counts[kInaccurateUncertain] -= inaccurate;
    return digits_below << get_bit_offset(level);
  }
};

// Each driver derives its own from a `RadixSelect`.
struct PavpuSelect;

}  // namespace sigmadepth
