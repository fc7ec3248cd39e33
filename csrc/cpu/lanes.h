// Moves the lanes of a `Real` to and from memory.
#pragma once

#include <algorithm>

#include "real.h"

namespace sigmadepth {

INLINE Index get_lane_indices() {
  static constexpr int32_t kIndices[] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                         16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
  return generate([](int i) { return vector_at(kIndices + i * kVectorLanes); });
}

INLINE int get_first_lane(const Index& index) { return index.part[0][0]; }

INLINE Real load_lanes(const float* first) {
  return generate([&](int i) { return vector_at(first + i * kVectorLanes); });
}

// Stores the first `count` lanes, or all of them.
INLINE void store_lanes(float* first, Real value, int count = kLanes) {
  float buffer[kLanes];
  float* destination = count < kLanes ? buffer : first;
  for (int i = 0; i < kParts; ++i) vector_at(destination + i * kVectorLanes) = value.part[i];
  if (count < kLanes) std::copy_n(buffer, count, first);
}

__attribute__((noinline)) inline Floats gather_vector(const float* row, Ints columns) {
#if defined(__AVX512F__)
  return _mm512_i32gather_ps(__m512i(columns), row, sizeof(float));
#elif defined(__AVX2__)
  return _mm256_i32gather_ps(row, __m256i(columns), sizeof(float));
#else
  return Floats{row[columns[0]], row[columns[1]], row[columns[2]], row[columns[3]]};
#endif
}

INLINE Real gather(const float* row, Index columns) {
  return partwise([&](Ints part) { return gather_vector(row, part); }, columns);
}

// Stores the first `count` lanes of `first` and `second`, or all of them, interleaved.
INLINE void store_pairs(float* pairs, Real first, Real second, int count) {
  float values[2][kLanes];
  store_lanes(values[0], first);
  store_lanes(values[1], second);
  const auto interleave = [&](int lane_count) {
    for (int lane = 0; lane < lane_count; ++lane) {
      pairs[2 * lane] = values[0][lane];
      pairs[2 * lane + 1] = values[1][lane];
    }
  };
  count < kLanes ? interleave(count) : interleave(kLanes);
}

// Reads the two floats at `kStride * index` of each array into `results`. A load for each pair is faster than
// two gathers.
template <int kStride, int kArrayCount>
INLINE void gather_pairs(const float* const (&arrays)[kArrayCount], const Index& index, Real* results) {
#ifdef __AVX2__
  // Reading the lanes from memory is faster than extracting them from registers.
  const volatile int32_t* indices = reinterpret_cast<const volatile int32_t*>(&index);
  UNROLL
  for (int group = 0; group < kLanes / 8; ++group) {
    // The shuffles below stay within 128 bits, so their inputs have lanes 0, 1, 4, 5 and 2, 3, 6, 7.
    __m256 pairs[2][kArrayCount];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const volatile int32_t* lanes = indices + 8 * group + 2 * half;
      const int64_t offsets[] = {lanes[0], lanes[1], lanes[4], lanes[5]};
      UNROLL
      for (int i = 0; i < kArrayCount; ++i) {
        const auto load_pair = [&](int lane) {
          double pair;
          memcpy(&pair, arrays[i] + kStride * offsets[lane], sizeof pair);
          return _mm256_set1_pd(pair);
        };
        const __m256d low = _mm256_blend_pd(load_pair(0), load_pair(1), 0b0010);
        const __m256d high = _mm256_blend_pd(load_pair(2), load_pair(3), 0b1000);
        pairs[half][i] = _mm256_castpd_ps(_mm256_blend_pd(low, high, 0b1100));
      }
    }
    UNROLL
    for (int i = 0; i < kArrayCount; ++i) {
      reinterpret_cast<__m256*>(results + 2 * i)[group] = _mm256_shuffle_ps(pairs[0][i], pairs[1][i], 0x88);
      reinterpret_cast<__m256*>(results + 2 * i + 1)[group] =
          _mm256_shuffle_ps(pairs[0][i], pairs[1][i], 0xdd);
    }
  }
#else
  for (int i = 0; i < 2 * kArrayCount; ++i) results[i] = gather(arrays[i / 2] + i % 2, index * kStride);
#endif
}

INLINE void prefetch(const float* address) { __builtin_prefetch(address); }
INLINE void prefetch_to_l2(const float* address) { __builtin_prefetch(address, 0, 2); }

// `gather` for ascending `columns` that are at most `kStep` apart, which a permutation reads faster.
template <int kStep>
INLINE Real gather_sorted(const float* row, [[maybe_unused]] int width, Index columns) {
#ifdef __AVX2__
  const auto permute_window = [&](Ints part) {
    const int start = std::min(part[0], width - kStep * kVectorLanes);
    const Ints lanes = part - start;
    const Floats first = permute(vector_at(row + start), lanes);
    if constexpr (kStep == 1) return first;
    else return lanes < kVectorLanes ? first : permute(vector_at(row + start + kVectorLanes), lanes);
  };
  if (width >= kStep * kVectorLanes) return partwise(permute_window, columns);
#endif
  return gather(row, columns);
}

#ifdef __AVX2__
// bfloat16 is converted in registers only where that takes a few instructions.
INLINE Real load_lanes(const uint16_t* first) {
  return generate([&](int i) {
#ifdef __AVX512F__
    const auto halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(first) + i);
    return Floats(Words(_mm512_cvtepu16_epi32(halves)) << 16);
#else
    const auto halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(first) + i);
    return Floats(Words(_mm256_cvtepu16_epi32(halves)) << 16);
#endif
  });
}

// Rounds as `to_bfloat16` does.
INLINE void store_lanes(uint16_t* first, Real value) {
  const Bits bits = reinterpret<Bits>(select(value == value, value, NAN - Real{}));
  const Bits rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
#ifdef __AVX512F__
  const __m512i packed = _mm512_packus_epi32(__m512i(rounded.part[0]), __m512i(rounded.part[1]));
  _mm512_storeu_si512(first, _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed));
#else
  const __m256i packed = _mm256_packus_epi32(__m256i(rounded.part[0]), __m256i(rounded.part[1]));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(first), _mm256_permute4x64_epi64(packed, 0xd8));
#endif
}
#endif

// One chunk's histograms. A bin is one word, with its count in the low bits and its sum above them.
struct Histograms : HistogramFormat {
  static constexpr int kCountBits = 21;
  uint64_t* words;  // preceded by a word for each lane, to which it adds if it is invalid

  // The bins are numbered through all histograms.
  INLINE void add(Index bin, Real fraction, Predicate valid) const {
    int32_t bins[kLanes];
    float fractions[kLanes];
    uint64_t increments[kLanes];
    bin = select(valid, bin, get_lane_indices() - kLanes);
    for (int i = 0; i < kParts; ++i) memcpy(bins + i * kVectorLanes, &bin.part[i], kVectorBytes);
    store_lanes(fractions, fraction);
    // Adding 2⁵² leaves the rounded integer in the low bits.
    for (int i = 0; i < kLanes; ++i)
      increments[i] = bit_cast<uint64_t>(double(fractions[i]) * kFixedPointOne + 0x1p52) << kCountBits | 1;
    // Reading the lanes from memory is faster than extracting them from registers.
    asm("" : "+m"(bins), "+m"(increments));
    UNROLL
    for (int i = 0; i < kLanes; ++i) words[bins[i]] += increments[i];
  }

  // Adds to `totals`, [histograms, bins, (count, sum)].
  void add_to(int64_t* __restrict totals, int histogram_count) const {
    for (int bin = 0; bin < histogram_count * kBinCount; ++bin) {
      totals[2 * bin] += words[bin] & ((1 << kCountBits) - 1);
      totals[2 * bin + 1] += words[bin] >> kCountBits;
    }
  }
};

}  // namespace sigmadepth
