// Runs the passes of ../ops/stencil.h on a GPU, each as one kernel.
#pragma once

#include <optional>

#include "fragment.h"
#include "queue.h"
// The operations need `Real` first.
#include "../ops/stencil.h"

namespace sigmadepth {

// A thread for each cell. The grid has whole blocks for each image, so a thread may lie below the last row.
__device__ __forceinline__ Cell locate_cell(int width, unsigned chunk_count) {
  const unsigned index = blockIdx.x % chunk_count * kThreads + threadIdx.x;
  return {blockIdx.x / chunk_count, int(index / unsigned(width)), int(index % unsigned(width))};
}

template <class Pass>
__global__ void __launch_bounds__(kThreads)
    map_cells(const __grid_constant__ Pass pass, Extent extent, unsigned chunk_count) {
  const Cell cell = locate_cell(extent.width, chunk_count);
  if (cell.y < extent.height) pass.apply(cell);
}

// A warp for each row.
template <class Pass>
__global__ void __launch_bounds__(kThreads) sum_cell_rows(const __grid_constant__ Pass pass, Extent extent) {
  const int64_t row = int64_t(blockIdx.x) * (kThreads / kWarp) + threadIdx.x / kWarp;
  if (row >= extent.image_count * extent.height) return;
  const int64_t image = row / extent.height;
  const int y = row % extent.height;
  Sum sums[Pass::kSumCount] = {};
#pragma unroll 2
  for (int x = threadIdx.x % kWarp; x < extent.width; x += kWarp) pass.apply(Cell{image, y, x}, sums);
  double totals[Pass::kSumCount];
#pragma unroll
  for (int j = 0; j < Pass::kSumCount; ++j) totals[j] = sum_over_warp(sums[j]);
  if (threadIdx.x % kWarp == 0) pass.finalize(image, y, totals);
}

// A warp for each row.
template <class Pass>
__global__ void __launch_bounds__(kThreads) max_cell_rows(const __grid_constant__ Pass pass, Extent extent) {
  const int64_t row = int64_t(blockIdx.x) * (kThreads / kWarp) + threadIdx.x / kWarp;
  if (row >= extent.image_count * extent.height) return;
  const int64_t image = row / extent.height;
  const int y = row % extent.height;
  float result = -kInfinity;
#pragma unroll 4
  for (int x = threadIdx.x % kWarp; x < extent.width; x += kWarp)
    result = maximum(pass.apply(Cell{image, y, x}), result);
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2)
    result = maximum(__shfl_xor_sync(~0u, result, step), result);
  if (threadIdx.x % kWarp == 0) pass.finalize(image, y, result);
}

// Writes to `planes` the normalised weighted sums over output pixel `i`'s support. `load(taps, values)` reads
// `kTapCount` source indices at a time, which keeps that many loads in flight.
template <int kPlaneCount, class Load>
INLINE void filter_axis(const AntialiasedAxis& axis, int i, const Cell& cell, const Plane* planes,
                        Load load) {
  constexpr int kTapCount = 4;
  const int end = axis.support_end(i);
  float sums[kPlaneCount] = {};
  float weight_sum = 0;
#pragma unroll 1
  for (int first = axis.support_begin(i); first < end; first += kTapCount) {
    int taps[kTapCount];
    float values[kTapCount][kPlaneCount];
#pragma unroll
    for (int tap = 0; tap < kTapCount; ++tap) taps[tap] = first + tap < end ? first + tap : end - 1;
    load(taps, values);
#pragma unroll
    for (int tap = 0; tap < kTapCount; ++tap) {
      const float weight = first + tap < end ? axis.weight(taps[tap], i) : 0;
      weight_sum += weight;
#pragma unroll
      for (int plane = 0; plane < kPlaneCount; ++plane) sums[plane] += weight * values[tap][plane];
    }
  }
#pragma unroll
  for (int plane = 0; plane < kPlaneCount; ++plane)
    cell.store(planes[plane], divide(sums[plane], weight_sum));
}

template <class Source>
struct ResampleVertically {
  Source source;
  Plane outputs[Source::kOutputCount];

  INLINE void apply(const Cell& cell) const {
    const AntialiasedAxis rows = {source.extent.height, outputs->height};
    filter_axis<Source::kOutputCount>(rows, cell.y, cell, outputs, [&](const auto& taps, auto& values) {
      constexpr int kTapCount = sizeof taps / sizeof taps[0];
      RegisterFragment<kTapCount, 1> fragments[Source::kInputCount];
#pragma unroll
      for (int input = 0; input < Source::kInputCount; ++input) {
        const View& view = source.views[input];
        fragments[input].gather_weights(view, view.get_address(cell.image, 0, cell.x), source.extent.width,
                                        taps);
      }
#pragma unroll
      for (int input = 0; input < Source::kInputCount; ++input)
        fragments[input].decode_weights(source.views[input]);
#pragma unroll
      for (int tap = 0; tap < kTapCount; ++tap) {
        float inputs[Source::kInputCount];
#pragma unroll
        for (int input = 0; input < Source::kInputCount; ++input) inputs[input] = fragments[input].get(tap);
        Source::transform(inputs, values[tap]);
      }
    });
  }
};

template <int kPlaneCount>
struct ResampleHorizontally {
  Plane inputs[kPlaneCount], outputs[kPlaneCount];

  INLINE void apply(const Cell& cell) const {
    const AntialiasedAxis columns = {inputs->width, outputs->width};
    filter_axis<kPlaneCount>(columns, cell.x, cell, outputs, [&](const auto& taps, auto& values) {
#pragma unroll
      for (unsigned tap = 0; tap < sizeof taps / sizeof taps[0]; ++tap) {
#pragma unroll
        for (int plane = 0; plane < kPlaneCount; ++plane)
          values[tap][plane] = inputs[plane].get_row(cell.image, cell.y)[taps[tap]];
      }
    });
  }
};

class Executor : public ScratchAllocator {
  std::optional<Queue> queue_;

 public:
  explicit Executor(const Resources& resources) : ScratchAllocator{resources.scratch} {
    if (scratch) queue_.emplace(resources.device, resources.stream);
  }

  const char* error() const { return queue_->error(); }

  template <class Pass>
  void map(const Pass& pass, const Extent& extent) {
    const unsigned chunk_count = ceil_div(int64_t(extent.height) * extent.width, kThreads);
    if (queue_)
      queue_->launch(map_cells<Pass>, extent.image_count * chunk_count, kThreads, pass, extent, chunk_count);
  }

  template <class Pass>
  void map_sparse(const Pass& pass, const Extent& extent) {
    map(pass, extent);
  }

  template <class Pass>
  void max_rows(const Pass& pass, const Extent& extent) {
    const int64_t block_count = ceil_div(extent.image_count * extent.height, kThreads / kWarp);
    if (queue_) queue_->launch(max_cell_rows<Pass>, block_count, kThreads, pass, extent);
  }

  template <class Pass>
  void sum_rows(const Pass& pass, const Extent& extent) {
    const int64_t block_count = ceil_div(extent.image_count * extent.height, kThreads / kWarp);
    if (queue_) queue_->launch(sum_cell_rows<Pass>, block_count, kThreads, pass, extent);
  }

  template <class Source>
  void resample(const Source& source, const Plane* planes) {
    const Extent intermediate = {planes->image_count, planes->height, source.extent.width};
    ResampleVertically<Source> vertical = {source, {}};
    ResampleHorizontally<Source::kOutputCount> horizontal;
    for (int i = 0; i < Source::kOutputCount; ++i) {
      horizontal.inputs[i] = vertical.outputs[i] = allocate(intermediate);
      horizontal.outputs[i] = planes[i];
    }
    map(vertical, intermediate);
    map(horizontal, *planes);
  }
};

}  // namespace sigmadepth
