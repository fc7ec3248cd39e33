// Runs the operations on a GPU: one block per chunk of an image, then small kernels that reduce the chunks'
// sums in a fixed order. Only integers are added atomically, so results are deterministic.
#include <cuda_runtime.h>

#include "executor.h"
#include "resize.h"
#include "signature.h"
#include "wide_tile.h"
// The operations need `Real` first.
#include "../ops/pavpu.h"

namespace sigmadepth {

constexpr int kReduceThreads = 1024;

// Writes to `sums` the block's sums of each warp's `values`. Every thread must call it.
template <int kBlockThreads, int kCount>
__device__ __forceinline__ void sum_over_warps(const double (&values)[kCount], double* sums) {
  __shared__ double shared[kBlockThreads / kWarp][kCount];
  if (threadIdx.x % kWarp == 0) {
#pragma unroll
    for (int j = 0; j < kCount; ++j) shared[threadIdx.x / kWarp][j] = values[j];
  }
  __syncthreads();
  if (threadIdx.x >= kCount) return;
  double sum = 0;
#pragma unroll
  for (int warp = 0; warp < kBlockThreads / kWarp; ++warp) sum += shared[warp][threadIdx.x];
  sums[threadIdx.x] = sum;
}

// The warp's column sums of every `step`-th of `rows`, [count, kCount], from the thread's `first`.
template <int kCount>
__device__ __forceinline__ void sum_rows_over_warp(const double* rows, int64_t first, int64_t count, int step,
                                                   double (&totals)[kCount]) {
#pragma unroll
  for (int j = 0; j < kCount; ++j) totals[j] = 0;
#pragma unroll(kCount <= 4 ? 4 : 1)
  for (int64_t row = first; row < count; row += step) {
#pragma unroll
    for (int j = 0; j < kCount; ++j) totals[j] += rows[row * kCount + j];
  }
#pragma unroll
  for (int j = 0; j < kCount; ++j) totals[j] = sum_over_warp(totals[j]);
}

template <class Op>
__device__ __forceinline__ void sum_accumulator_over_warp(const Accumulator<Op>& accumulator,
                                                          double* totals) {
#pragma unroll
  for (int j = 0; j < Op::kSumCount; ++j) totals[j] = sum_over_warp(accumulator.sums[j]);
  if constexpr (Op::kHasMoments) {
    const Moments& moments = accumulator.moments;
    double thread_totals[3] = {};
    add_moments(thread_totals, moments.weight, moments.pivot, moments.first, moments.second);
#pragma unroll
    for (int j = 0; j < 3; ++j) totals[Op::kSumCount + j] = sum_over_warp(thread_totals[j]);
  }
}

// Calls `body(variant, accumulator)` for one chunk, and then stores the block's totals and histograms.
template <class Op, class Body>
__device__ __forceinline__ void accumulate_chunk(const Call& call, const Partials<Op>& partials,
                                                 unsigned image, unsigned chunk, Body body) {
  const Op op(call, image);
  if (op.can_skip()) return;
  Accumulator<Op> accumulator;
  Histograms& histograms = accumulator.histograms;
  constexpr int kBinCount = Op::kHistogramCount * Histograms::kBinCount;
  if constexpr (kBinCount > 0) {
    __shared__ unsigned counts[kBinCount], sums[kBinCount];
    for (int bin = threadIdx.x; bin < kBinCount; bin += kThreads) counts[bin] = sums[bin] = 0;
    histograms = {{}, counts, sums, call.out[0].get_entries<unsigned long long>(image)};
    __syncthreads();
  }

  specialise(op, [&](const auto& variant) { body(variant, &accumulator); });

  if constexpr (kBinCount > 0) {
    __syncthreads();
    for (int bin = threadIdx.x; bin < kBinCount; bin += kThreads) {
      const unsigned long long count = histograms.counts[bin];
      const unsigned long long sum = histograms.sums[bin];
      if (count) atomicAdd(&histograms.totals[2 * bin], count);
      if (sum) atomicAdd(&histograms.totals[2 * bin + 1], sum);
    }
  }
  if constexpr (Accumulator<Op>::kTotalCount > 0) {
    if (!partials.data) return;
    double totals[Accumulator<Op>::kTotalCount];
    sum_accumulator_over_warp(accumulator, totals);
    sum_over_warps<kThreads>(totals, partials.get_totals(image, chunk));
  }
}

// `UnrolledTile` makes `kUnroll` accesses to each tensor, and `TailTile` makes one, for the remainder.
// Asking for one block per multiprocessor lifts the compiler's register limit, which the largest stacks
// exceed.
template <class Op, int kUnroll, class UnrolledTile, class TailTile, class CallSignature = AnySignature>
__global__ void __launch_bounds__(kThreads, TailTile::kArraySize > 8 ? 1 : 0)
    map_chunk(const __grid_constant__ Call any_call, const Partials<Op> partials, int chunk_pixels) {
  const Call& call = CallSignature::apply(any_call);
  const unsigned image = blockIdx.x / unsigned(partials.chunk_count);
  const unsigned chunk = blockIdx.x % unsigned(partials.chunk_count);
  constexpr int kStep = TailTile::kPixelsPerAccess * kThreads;
  const int64_t start = int64_t(chunk) * chunk_pixels;
  const int64_t remaining = call.pixel_count - start;
  const int count = remaining < chunk_pixels ? remaining : chunk_pixels;
  accumulate_chunk(call, partials, image, chunk, [&](const auto& op, Accumulator<Op>* accumulator) {
    int offset = TailTile::kPixelsPerAccess * threadIdx.x;
    if constexpr (kUnroll > 1) {
#pragma unroll 1
      for (; offset + (kUnroll - 1) * kStep < count; offset += kUnroll * kStep)
        UnrolledTile(call, image, start + offset).run(op, accumulator);
    }
#pragma unroll 1
    for (; offset < count; offset += kStep) TailTile(call, image, start + offset).run(op, accumulator);
  });
}

// Operations with many sums or histograms are compute-bound, and need few loads in flight.
template <class Op>
constexpr bool kIsComputeBound = Op::kSumCount > 8 || Op::kHistogramCount > 0;

// With a resized input, a chunk is a column of a band for each thread. The columns are numbered through the
// whole image, so that no width leaves threads idle.
template <class Op, int kCapacity, int kResized, class CallSignature>
__global__ void __launch_bounds__(
    kThreads, kCapacity* kResized <= 6 || !std::is_same_v<CallSignature, AnySignature> ? 2 : 1)
    map_columns(const __grid_constant__ Call any_call, const Partials<Op> partials,
                const __grid_constant__ GradientSums<Op> sums) {
  const Call& call = CallSignature::apply(any_call);
  const unsigned image = blockIdx.x / unsigned(partials.chunk_count);
  const unsigned chunk = blockIdx.x % unsigned(partials.chunk_count);
  const int width = call.width;
  const int height = call.height;
  const unsigned column_index = chunk * kThreads + threadIdx.x;
  const int band = column_index / unsigned(width);
  const int x = column_index % unsigned(width);
  accumulate_chunk(call, partials, image, chunk, [&](const auto& op, Accumulator<Op>* accumulator) {
    int y = band * kBandRows<Op>;
    if (y >= height) return;
    using Resizer = Column<Op, kCapacity, kResized, !std::is_same_v<CallSignature, AnySignature>>;
    Resizer column(call, sums, image, band, y, x);
    const int end = y + kBandRows<Op> < height ? y + kBandRows<Op> : height;
    if constexpr (Op::kInputLayout.stacks == 0 && !kIsComputeBound<Op>) {
      constexpr int kUnroll = 4;
#pragma unroll 1
      for (; y + kUnroll <= end; y += kUnroll)
        Tile<Op, kUnroll, kCapacity, Resizer>(call, image, y * width + x, width, &column)
            .run(op, accumulator);
    }
#pragma unroll 1
    for (; y < end; ++y)
      Tile<Op, 1, kCapacity, Resizer>(call, image, y * width + x, width, &column).run(op, accumulator);
    column.finalize();
  });
}

// Applies an operation with several rules, and stores its predictions and the target `kStride` apart.
template <class Op, int kStride>
struct RulePredictor {
  const Op& op;
  float* results;

  template <class Pixel>
  INLINE void apply(const Pixel& pixel, Accumulator<Op>*) const {
    op.predict(pixel, [&](int rule, Real depth) { results[rule * kStride] = depth; });
    results[Op::kRuleCount * kStride] = zero_unless(is_valid(pixel), pixel.target());
  }
};

// Each thread predicts one pixel by every rule, and each warp then scores one rule on all those pixels. A
// thread therefore has one accumulator rather than one for each rule.
template <class Op, int kCapacity, bool kIsResized>
__global__ void __launch_bounds__(Op::kRuleCount* kWarp, kIsResized ? 2 : 0)
    map_rules(const __grid_constant__ Call call, const Partials<Op> partials, int chunk_pixels,
              const __grid_constant__ GradientSums<Op> sums) {
  constexpr int kBlockThreads = Op::kRuleCount * kWarp;
  // The last row is the target, which is 0 at invalid pixels.
  using Predictions = float[Op::kRuleCount + 1][kBlockThreads];
  __shared__ Predictions buffers[2];
  const unsigned image = blockIdx.x / unsigned(partials.chunk_count);
  const unsigned chunk = blockIdx.x % unsigned(partials.chunk_count);
  const Op op(call, image);
  const int rule = threadIdx.x / kWarp;
  const int64_t start = int64_t(chunk) * chunk_pixels;
  const int64_t end = start + chunk_pixels < call.pixel_count ? start + chunk_pixels : call.pixel_count;
  Accumulator<Op> accumulator;
  int buffer = 0;
#pragma unroll 1
  for (int64_t first = start; first < end; first += kBlockThreads, buffer ^= 1) {
    Predictions& predictions = buffers[buffer];
    const int64_t index = first + threadIdx.x;
    const RulePredictor<Op, kBlockThreads> predictor = {op, &predictions[0][threadIdx.x]};
    if (index >= end) {
      predictions[Op::kRuleCount][threadIdx.x] = 0;
    } else if constexpr (kIsResized) {
      using Resizer = Column<Op, kCapacity, Op::kResizedInputCount>;
      Resizer column(call, sums, image, 0, int(index) / int(call.width), int(index) % int(call.width));
      Tile<Op, 1, kCapacity, Resizer>(call, image, index, 0, &column).run(predictor, nullptr);
    } else {
      Tile<Op, 1, kCapacity>(call, image, index).run(predictor, nullptr);
    }
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < Op::kRuleCount; ++warp) {
      const int pixel = warp * kWarp + threadIdx.x % kWarp;
      const float target = predictions[Op::kRuleCount][pixel];
      Op::add(accumulator, predictions[rule][pixel], target, target > 0);
    }
  }
  double totals[Accumulator<Op>::kTotalCount];
  sum_accumulator_over_warp(accumulator, totals);
  if (threadIdx.x % kWarp != 0) return;
#pragma unroll
  for (int j = 0; j < Accumulator<Op>::kTotalCount; ++j)
    partials.get_totals(int64_t(image) * Op::kRuleCount + rule, chunk)[j] = totals[j];
}

template <class Op>
constexpr int kFinalizeThreads = Op::kReducedOutput >= 0 ? kReduceThreads : kThreads;

// A warp finalizes each row. For a batch reduction there is only one block, which then reduces the rows.
template <class Op>
__global__ void __launch_bounds__(kFinalizeThreads<Op>)
    reduce_partials(const __grid_constant__ Call call, const Partials<Op> partials, bool reduces_batch) {
  constexpr int kWarpCount = kFinalizeThreads<Op> / kWarp;
  if constexpr (Op::kHasFinalizer) {
    const int64_t first_row = int64_t(blockIdx.x) * kWarpCount + threadIdx.x / kWarp;
#pragma unroll 1
    for (int64_t row = first_row; row < partials.row_count; row += int64_t(gridDim.x) * kWarpCount) {
      double totals[Accumulator<Op>::kTotalCount];
      sum_rows_over_warp(partials.get_totals(row), threadIdx.x % kWarp, partials.chunk_count, kWarp, totals);
      if (threadIdx.x % kWarp == 0) partials.finalize(totals, call, row);
    }
  }
  if constexpr (Op::kReducedOutput >= 0) {
    if (!reduces_batch) return;
    __shared__ double batch_totals[2 * Op::kTermCount];
    double totals[2 * Op::kTermCount];
    __syncthreads();
    sum_rows_over_warp(partials.pairs(), threadIdx.x, partials.pair_count(), kReduceThreads, totals);
    sum_over_warps<kReduceThreads>(totals, batch_totals);
    __syncthreads();
    if (threadIdx.x == 0) store_batch_reduction<Op>(batch_totals, call);
  }
}

// One thread selects each digit, so there are few digits.
using Selection = RadixSelect<8>;
constexpr int kKeysPerThread = 16;
constexpr int kKeyChunk = 2 * kKeysPerThread * kThreads;

__global__ void __launch_bounds__(kThreads)
    count_keys(View keys, int64_t pixel_count, unsigned chunk_count, int level, Selection::Search* searches) {
  __shared__ unsigned histogram[Selection::kBins];
  const unsigned image = blockIdx.x / chunk_count;
  const int64_t start = int64_t(blockIdx.x % chunk_count) * kKeyChunk;
  const int count = pixel_count - start < kKeyChunk ? pixel_count - start : kKeyChunk;
  const uint32_t* chunk = keys.get_entries<uint32_t>(image) + start;
  const uint32_t prefix = searches[image].prefix;

  for (int bin = threadIdx.x; bin < Selection::kBins; bin += kThreads) histogram[bin] = 0;
  __syncthreads();
  for (int first = threadIdx.x; first < count; first += kKeysPerThread * kThreads) {
    uint32_t loaded_keys[kKeysPerThread];
#pragma unroll
    for (int i = 0; i < kKeysPerThread; ++i) {
      loaded_keys[i] = first + i * kThreads < count ? chunk[first + i * kThreads] : kInvalidKey;
    }
#pragma unroll
    for (int i = 0; i < kKeysPerThread; ++i) {
      if (Selection::is_candidate(loaded_keys[i], prefix, level))
        atomicAdd(&histogram[Selection::get_bin_index(loaded_keys[i], level)], 1u);
    }
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < Selection::kBins; bin += kThreads) {
    if (histogram[bin])
      atomicAdd(&searches[image].histogram[bin], static_cast<unsigned long long>(histogram[bin]));
  }
}

__global__ void __launch_bounds__(kThreads)
    narrow_search(View counts, int level, Selection::Search* searches) {
  __shared__ unsigned long long histogram[Selection::kBins];
  Selection::Search& search = searches[blockIdx.x];
  for (int bin = threadIdx.x; bin < Selection::kBins; bin += kThreads) {
    histogram[bin] = search.histogram[bin];
    search.histogram[bin] = 0;
  }
  __syncthreads();
  if (threadIdx.x == 0)
    search.prefix |= Selection::select_digit(histogram, level, counts.get_entries<int64_t>(blockIdx.x));
}

inline const char* get_unavailable_reason(int device) {
  Queue queue(device, nullptr);
  queue.probe_kernel(narrow_search);
  return queue.error();
}

template <class Op>
struct Driver {
  static constexpr bool kHasMembers = Op::kInputLayout.stacks > 0;

  static constexpr bool kHasRules = Op::kRuleCount > 1;

  // Small chunks fill the GPU with a small batch, and large ones amortise the block's reduction.
  static int get_chunk_pixels(const Call& call) {
    constexpr int64_t kMinBlockCount = 1024;
    constexpr int kMaxChunkPixels = Op::kHistogramCount ? 32768 : kHasMembers && !kHasRules ? 1024 : 8192;
    int pixels = kHasRules ? Op::kRuleCount * 128 : Op::kHistogramCount ? 8192 : kHasMembers ? 1024 : 2048;
    while (2 * pixels <= kMaxChunkPixels &&
           call.image_count * call.pixel_count >= 2 * pixels * kMinBlockCount)
      pixels *= 2;
    return pixels;
  }

  static Partials<Op> make_partials(const Call& call, char* scratch) {
    const int64_t chunk_count = has_resized_input<Op>(call) && !kHasRules
                                    ? ceil_div(ceil_div(call.height, kBandRows<Op>) * call.width, kThreads)
                                    : ceil_div(call.pixel_count, get_chunk_pixels(call));
    return {call, chunk_count, scratch};
  }

  static int64_t scratch_bytes(const Call& call) {
    return make_partials(call, nullptr).bytes() + GradientSums<Op>(call, kBandRows<Op>, true, nullptr).bytes;
  }

  template <class... Signatures>
  static auto select_wide_kernel([[maybe_unused]] const Call& call, SignatureList<Signatures...>) {
    constexpr int kUnroll = kIsComputeBound<Op> || sizeof...(Signatures) > 0 ? 1 : 2;
    auto kernel = map_chunk<Op, kUnroll, WideTile<Op, kUnroll, 0>, WideTile<Op, 1, 0>>;
    ((kernel = Signatures::matches(call)
                   ? map_chunk<Op, 2, WideTile<Op, 2, 0>, WideTile<Op, 1, 0>, Signatures>
                   : kernel),
     ...);
    return kernel;
  }

  // The unroll factors keep about 16 to 24 words in flight for each thread.
  template <int kCapacity>
  static auto select_tile_kernel([[maybe_unused]] const Call& call) {
    constexpr int kStackWords = Op::kInputLayout.stacks * kCapacity;
    if constexpr (kHasRules) {
      return map_rules<Op, kCapacity, false>;
    } else if constexpr (kHasMembers) {
      constexpr int kUnroll = 0 < kStackWords && kStackWords <= 8 ? 2 : 1;
      // 16 members keep enough loads in flight in any dtype.
      if constexpr (kCapacity == 4 || kCapacity == 8) {
        if (supports_wide_tile<Op>(call))
          return map_chunk<Op, kUnroll, WideTile<Op, kUnroll, kCapacity>, WideTile<Op, 1, kCapacity>>;
      }
      return map_chunk<Op, kUnroll, Tile<Op, kUnroll, kCapacity>, Tile<Op, 1, kCapacity>>;
    } else {
      constexpr int kUnroll = kIsComputeBound<Op> ? 1 : 4;
      if (supports_wide_tile<Op>(call))
        return select_wide_kernel(call, typename CommonCalls<Op>::Unresized{});
      return map_chunk<Op, kUnroll, Tile<Op, kUnroll, 0>, Tile<Op, 1, 0>>;
    }
  }

  static auto select_kernel(const Call& call) {
    if constexpr (Op::kFixedMemberCount > 0) {
      return select_tile_kernel<Op::kFixedMemberCount>(call);
    } else {
      if constexpr (kHasMembers) {
        if (call.member_count <= 4) return select_tile_kernel<4>(call);
        if (call.member_count <= 8) return select_tile_kernel<8>(call);
        if constexpr (!kHasRules) {
          if (call.member_count <= 16) return select_tile_kernel<16>(call);
        }
      }
      return select_tile_kernel<0>(call);
    }
  }

  template <int kCapacity, int kResized = Op::kResizedInputCount, class CallSignature = AnySignature>
  static void launch_columns(Queue& queue, const Call& call, const Partials<Op>& partials, char* scratch) {
    const GradientSums<Op> sums(call, kBandRows<Op>, true, scratch);
    for (int i = 0; i < Op::kResizedOutputCount; ++i) {
      if (call.out[i].is_resized() && !Column<Op, kCapacity, kResized>::has_register_sums(i))
        queue.fill_zeros(sums.outputs[i].data, sums.outputs[i].bytes(call.image_count));
    }
    queue.launch(map_columns<Op, kCapacity, kResized, CallSignature>, call.image_count * partials.chunk_count,
                 kThreads, call, partials, sums);
    for (int i = 0; i < Op::kResizedOutputCount; ++i) {
      const View& gradient = call.out[i];
      if (!gradient.is_resized()) continue;
      const int64_t chunk_count = ceil_div(gradient.height * gradient.width, kThreads);
      const int64_t plane_count = call.image_count * call.member_count;
      queue.launch(add_bands, ceil_div(plane_count, kPlanesPerThread) * chunk_count, kThreads, gradient,
                   get_row_axis(gradient, call), get_column_axis(gradient, call), sums.outputs[i],
                   kBandRows<Op>, plane_count, chunk_count);
    }
  }

  template <class First, class... Others>
  static void launch_resized(Queue& queue, const Call& call, const Partials<Op>& partials, char* scratch,
                             SignatureList<First, Others...>) {
    if (First::matches(call))
      launch_columns<First::kCapacity, First::kResizedCount, First>(queue, call, partials, scratch);
    else launch_resized(queue, call, partials, scratch, SignatureList<Others...>{});
  }

  static void launch_resized(Queue& queue, const Call& call, const Partials<Op>& partials, char* scratch,
                             SignatureList<>) {
    if constexpr (kHasMembers && !Op::kFixedMemberCount) {
      // These operations have high register pressure, and often resize only the logits.
      if constexpr (Op::kResizedOutputCount == 3) {
        if (call.member_count <= 6 && !call.in[1].is_resized() && !call.in[2].is_resized())
          return launch_columns<6, 1>(queue, call, partials, scratch);
      }
      if (call.member_count <= 6) return launch_columns<6>(queue, call, partials, scratch);
      if (call.member_count <= 8) return launch_columns<8>(queue, call, partials, scratch);
    }
    launch_columns<Op::kFixedMemberCount>(queue, call, partials, scratch);
  }

  static void launch_map(Queue& queue, const Call& call, const Partials<Op>& partials,
                         [[maybe_unused]] char* scratch) {
    const int64_t block_count = call.image_count * partials.chunk_count;
    if constexpr (kHasRules) {
      queue.launch(has_resized_input<Op>(call) ? map_rules<Op, 0, true> : select_kernel(call), block_count,
                   Op::kRuleCount * kWarp, call, partials, get_chunk_pixels(call),
                   GradientSums<Op>(call, 1, true, nullptr));
    } else {
      if constexpr (Op::kResizedInputCount > 0) {
        if (has_resized_input<Op>(call))
          return launch_resized(queue, call, partials, scratch, typename CommonCalls<Op>::Resized{});
      }
      queue.launch(select_kernel(call), block_count, kThreads, call, partials, get_chunk_pixels(call));
    }
  }

  static const char* run(const Call& call, const Resources& resources) {
    Queue queue(resources.device, resources.stream);
    const Partials<Op> partials = make_partials(call, resources.scratch);
    launch_map(queue, call, partials, resources.scratch + partials.bytes());
    if constexpr (Accumulator<Op>::kTotalCount > 0) {
      const bool reduces_batch = has_batch_reduction<Op>(call);
      const int64_t block_count =
          reduces_batch ? 1 : ceil_div(partials.row_count, kFinalizeThreads<Op> / kWarp);
      if (partials.data)
        queue.launch(reduce_partials<Op>, block_count, kFinalizeThreads<Op>, call, partials, reduces_batch);
    }
    return queue.error();
  }
};

template <>
struct Driver<PavpuSelect> : Selection {
  static const char* run(const Call& call, const Resources& resources) {
    Queue queue(resources.device, resources.stream);
    Search* searches = reinterpret_cast<Search*>(resources.scratch);
    const int64_t chunk_count = ceil_div(call.pixel_count, kKeyChunk);
    queue.fill_zeros(searches, scratch_bytes(call));
    for (int level = 0; level < kLevels; ++level) {
      queue.launch(count_keys, call.image_count * chunk_count, kThreads, call.in[0], call.pixel_count,
                   chunk_count, level, searches);
      queue.launch(narrow_search, call.image_count, kThreads, call.out[0], level, searches);
    }
    return queue.error();
  }
};

}  // namespace sigmadepth

#include "../module.h"
