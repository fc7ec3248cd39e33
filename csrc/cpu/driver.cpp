// Runs the operations on the CPU. It is compiled once for each instruction set, as a separate module.
//
// Threads process chunks of fixed size, and the chunks' sums are reduced in order, so results do not depend
// on the thread count.
#include <algorithm>
#include <mutex>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "executor.h"
#include "tile.h"
// The operations need `Real` first.
#include "../ops/pavpu.h"

namespace sigmadepth {

constexpr int64_t kChunkPixels = 16 * kTilePixels;

inline const char* get_unavailable_reason(int) { return nullptr; }

// Faulting in a fresh output 4 KiB at a time can take longer than computing it. Outputs are dense.
inline void request_huge_pages([[maybe_unused]] const View& view, [[maybe_unused]] int64_t image_count) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = (reinterpret_cast<uintptr_t>(view.data) + kHugePage - 1) & -kHugePage;
  const uintptr_t end = reinterpret_cast<uintptr_t>(view.data + image_count * view.image_stride) & -kHugePage;
  if (view.data && start < end) madvise(reinterpret_cast<void*>(start), end - start, MADV_HUGEPAGE);
#endif
}

struct Chunk {
  int64_t image, index, start, end;

  Chunk(const Call& call, int64_t size, int64_t chunk_count, int64_t job)
      : image(job / chunk_count),
        index(job % chunk_count),
        start(index * size),
        end(std::min(start + size, call.pixel_count)) {}
};

inline const char* write_resized(const View& gradient, const Call& call, const BandSums& sums,
                                 int thread_count) {
  return parallel_for(call.image_count * gradient.height, thread_count, [&](int64_t job, int64_t last) {
    std::vector<float> total(gradient.width);
    for (; job < last; ++job)
      add_bands(gradient, call, sums, job / gradient.height, job % gradient.height, total.data());
  });
}

template <int kTotalCount>
void reduce_rows(const double* rows, int64_t count, double (&totals)[kTotalCount]) {
  for (int64_t row = 0; row < count; ++row) {
    for (int j = 0; j < kTotalCount; ++j) totals[j] += rows[row * kTotalCount + j];
  }
}

template <class Op>
struct Driver {
  // With a resized input, each chunk is one band.
  static int64_t get_chunk_size(const Call& call) {
    if (has_resized_input<Op>(call)) return kBandRows * call.width;
    return Op::kHistogramCount ? 4 * kChunkPixels : kChunkPixels;
  }

  static int64_t scratch_bytes(const Call& call) {
    return Partials<Op>(call, ceil_div(call.pixel_count, get_chunk_size(call)), nullptr).bytes() +
           GradientSums<Op>(call, kBandRows, false, nullptr).bytes;
  }

  // Not inlined, and on local copies, so that all registers are available to the loop.
  template <bool kHasBfloat16Rows, bool kHasWeights, class Variant>
  __attribute__((noinline, flatten)) static void run_tile(const Variant op, const RowPointers& rows,
                                                          int count, Accumulator<Op>* accumulators) {
    VectorPixel<Op, kHasBfloat16Rows, kHasWeights> pixel = {rows, 0};
    Accumulator<Op> local[Op::kRuleCount];
    std::copy_n(accumulators, Op::kRuleCount, local);
    for (; pixel.index < count; pixel.index += kLanes) op.apply(pixel, local);
    std::copy_n(local, Op::kRuleCount, accumulators);
  }

  static void run_chunk(const Call& call, const Chunk& chunk, Tile& tile, const Partials<Op>& partials) {
    const Op op(call, chunk.image);
    Accumulator<Op> accumulators[Op::kRuleCount];
    std::vector<uint64_t> histogram_words;
    if constexpr (Op::kHistogramCount > 0) {
      histogram_words.resize(kLanes + Op::kHistogramCount * Histograms::kBinCount);
      accumulators->histograms.words = histogram_words.data() + kLanes;
    }
    for (int64_t start = chunk.start; start < chunk.end; start += kTilePixels) {
      const int count = std::min<int64_t>(kTilePixels, chunk.end - start);
      const RowPointers rows = tile.load(chunk.image, start, count);
      specialise(op, [&](const auto& variant) {
        constexpr bool kMayBeBfloat16 = kSupportsBfloat16Rows<Op>;
        // Weights of 0 also exclude the lanes past the end of a tile.
        if constexpr (Op::kIsWeighted) {
          if (!call.mask.data && count % kLanes == 0) {
            if (rows.bfloat16_slots)
              return run_tile<kMayBeBfloat16, false>(variant, rows, count, accumulators);
            return run_tile<false, false>(variant, rows, count, accumulators);
          }
        }
        run_tile<kMayBeBfloat16, true>(variant, rows, count, accumulators);
      });
      tile.store();
    }
    if constexpr (Op::kHistogramCount > 0) {
      static std::mutex mutex;
      const std::lock_guard lock(mutex);
      accumulators->histograms.add_to(call.out[0].get_entries<int64_t>(chunk.image), Op::kHistogramCount);
    }
    for (int rule = 0; partials.data && rule < Op::kRuleCount; ++rule) {
      double* total = partials.get_totals(chunk.image * Op::kRuleCount + rule, chunk.index);
      for (int j = 0; j < Op::kSumCount; ++j) *total++ = sum_lanes(accumulators[rule].sums[j].lanes);
      if constexpr (Op::kHasMoments) {
        std::fill_n(total, 3, 0.0);
        accumulators[rule].moments.add_to(total);
      }
    }
  }

  static void reduce_partials(const Call& call, const Partials<Op>& partials) {
    if constexpr (Op::kHasFinalizer) {
      for (int64_t row = 0; row < partials.row_count; ++row) {
        double totals[Accumulator<Op>::kTotalCount] = {};
        reduce_rows(partials.get_totals(row), partials.chunk_count, totals);
        partials.finalize(totals, call, row);
      }
    }
    if constexpr (Op::kReducedOutput >= 0) {
      double totals[2 * Op::kTermCount] = {};
      reduce_rows(partials.pairs(), partials.pair_count(), totals);
      store_batch_reduction<Op>(totals, call);
    }
  }

  static const char* run(const Call& call, const Resources& resources) {
    if (Op(call, 0).can_skip()) return nullptr;
    for (int i = 0; i < Op::kOutputLayout.stacks + Op::kOutputLayout.maps; ++i)
      request_huge_pages(call.out[i], call.image_count);
    const int64_t size = get_chunk_size(call);
    const Partials<Op> partials(call, ceil_div(call.pixel_count, size), resources.scratch);
    const GradientSums<Op> sums(call, kBandRows, false, resources.scratch + partials.bytes());
    const char* error = parallel_for(
        call.image_count * partials.chunk_count, resources.thread_count, [&](int64_t job, int64_t last) {
          Tile tile(call, sums);
          for (; job < last; ++job)
            run_chunk(call, Chunk(call, size, partials.chunk_count, job), tile, partials);
        });
    for (int i = 0; i < Op::kResizedOutputCount && !error; ++i) {
      if (call.out[i].is_resized())
        error = write_resized(call.out[i], call, sums.outputs[i], resources.thread_count);
    }
    if (!error) reduce_partials(call, partials);
    return error;
  }
};

template <>
struct Driver<PavpuSelect> : RadixSelect<11> {
  static constexpr int64_t kChunkPixels = 1 << 16;

  // Nearly every key is a candidate at level 0, and few are after it, so those are found a vector at a time.
  static void count_chunk(const uint32_t* keys, int count, int level, Search& search) {
    const uint32_t prefix = search.prefix;
    uint32_t histogram[kBins] = {};
    int start = 0;
    for (; start + kLanes <= count; start += kLanes) {
      Bits run;
      for (int i = 0; i < kParts; ++i) memcpy(&run.part[i], keys + start + i * kVectorLanes, kVectorBytes);
      if (level == 0) {
        const Bits packed_bins = get_bin_index(run, 0);
        uint32_t bins[kLanes];
        for (int i = 0; i < kParts; ++i) memcpy(bins + i * kVectorLanes, &packed_bins.part[i], kVectorBytes);
        asm("" : "+m"(bins));  // reading the lanes from memory is faster than extracting them
        UNROLL
        for (int i = 0; i < kLanes; ++i) ++histogram[bins[i]];
      } else {
        for (uint32_t lanes = get_lane_bits(is_candidate(run, prefix, level)); lanes; lanes &= lanes - 1)
          ++histogram[get_bin_index(keys[start + __builtin_ctz(lanes)], level)];
      }
    }
    // No valid key shares the first bin of the invalid ones.
    if (level == 0) histogram[get_bin_index(kInvalidKey, 0)] = 0;
    for (; start < count; ++start)
      histogram[get_bin_index(keys[start], level)] += is_candidate(keys[start], prefix, level);
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    for (int i = 0; i < kBins; ++i) search.histogram[i] += histogram[i];
  }

  static const char* run(const Call& call, const Resources& resources) {
    Search* searches = reinterpret_cast<Search*>(resources.scratch);
    memset(searches, 0, scratch_bytes(call));
    const int64_t chunk_count = ceil_div(call.pixel_count, kChunkPixels);
    for (int level = 0; level < kLevels; ++level) {
      parallel_for(call.image_count * chunk_count, resources.thread_count, [&](int64_t job, int64_t last) {
        for (; job < last; ++job) {
          const Chunk chunk(call, kChunkPixels, chunk_count, job);
          const uint32_t* keys = call.in[0].get_entries<uint32_t>(chunk.image) + chunk.start;
          count_chunk(keys, chunk.end - chunk.start, level, searches[chunk.image]);
        }
      });
      for (int64_t image = 0; image < call.image_count; ++image) {
        Search& search = searches[image];
        search.prefix |= select_digit(search.histogram, level, call.out[0].get_entries<int64_t>(image));
        memset(search.histogram, 0, sizeof search.histogram);
      }
    }
    return nullptr;
  }
};

}  // namespace sigmadepth

#include "../module.h"
