// Runs the passes of ../ops/stencil.h on the CPU. A job is a row, so results do not depend on the thread
// count.
#pragma once

#include "parallel.h"
#include "resize.h"
// The operations need `Real` first.
#include "../ops/stencil.h"

namespace sigmadepth {

// Resizes with antialiasing. It keeps the transformed input rows of one support in a ring buffer.
template <class Source>
class Resampler {
  static constexpr int kInputCount = Source::kInputCount;
  static constexpr int kOutputCount = Source::kOutputCount;
  const Source& source_;
  const AntialiasedAxis rows_;
  RowFilter filter_;
  const int width_, stride_, ring_size_;
  std::vector<float> copies_, ring_, line_;
  int64_t image_ = -1;
  int next_row_ = 0;  // the first input row that is not in the ring buffer yet

  float* get_ring_row(int row) { return ring_.data() + size_t(row % ring_size_) * kOutputCount * stride_; }

  __attribute__((flatten)) void load_row(int row) {
    const float* input_rows[kInputCount];
    for (int i = 0; i < kInputCount; ++i) {
      const View& view = source_.views[i];
      float* copy = &copies_[i * stride_];
      input_rows[i] = copy;
      if (!view.data) continue;
      const char* first = view.get_address(image_, 0, int64_t(row) * width_);
      // Whole vectors extend into the following rows.
      const bool has_padding = int64_t(rows_.input_size - 1 - row) * width_ >= kLanes;
      if (has_padding && view.dtype == Dtype::kFloat32 && view.pixel_stride == sizeof(float))
        input_rows[i] = reinterpret_cast<const float*>(first);
      else read_run(view.dtype, first, view.pixel_stride, copy, width_);
    }
    // An absent last input, such as a mask, is a constant in the loop.
    if (source_.views[kInputCount - 1].data) transform_row<kInputCount>(input_rows, get_ring_row(row));
    else transform_row<kInputCount - 1>(input_rows, get_ring_row(row));
  }

  template <int kLoadedCount>
  INLINE void transform_row(const float* const* input_rows, float* output_rows) const {
    const int stride = stride_;
    for (int x = 0, width = width_; x < width; x += kLanes) {
      Real inputs[kInputCount], outputs[kOutputCount];
      for (int i = 0; i < kInputCount; ++i) {
        if (i < kLoadedCount) prefetch(input_rows[i] + x + 768);
        inputs[i] = i < kLoadedCount ? load_lanes(input_rows[i] + x) : splat(1);
      }
      Source::transform(inputs, outputs);
      for (int i = 0; i < kOutputCount; ++i) store_lanes(output_rows + i * stride + x, outputs[i]);
    }
  }

 public:
  Resampler(const Source& source, const Extent& output)
      : source_(source),
        rows_{source.extent.height, output.height},
        filter_(AntialiasedAxis{source.extent.width, output.width}, output.width, true),
        width_(source.extent.width),
        stride_(ceil_div(filter_.get_padded_length(width_), kLanes) * kLanes),
        ring_size_(rows_.radius() / rows_.output_size + 2),
        copies_(kInputCount * stride_, 1.f),
        ring_(size_t(ring_size_) * kOutputCount * stride_),
        line_(kOutputCount * stride_) {}

  // An image's rows must come in order.
  __attribute__((flatten)) void write_row(const Plane* planes, int64_t image, int y) {
    const int begin = rows_.support_begin(y);
    const int end = rows_.support_end(y);
    next_row_ = image == image_ ? std::max(next_row_, begin) : begin;
    image_ = image;
    for (; next_row_ < end; ++next_row_) load_row(next_row_);

    float weight_sum = 0;
    for (int row = begin; row < end; ++row) weight_sum += rows_.weight(row, y);
    float* line = line_.data();
    const int length = kOutputCount * stride_;
    std::fill_n(line, length, 0.f);
    // Four rows at a time, which saves most accesses to `line`.
    for (int first_row = begin; first_row < end; first_row += 4) {
      const float* rows[4];
      float weights[4];
      for (int i = 0; i < 4; ++i) {
        rows[i] = get_ring_row(std::min(first_row + i, end - 1));
        weights[i] = first_row + i < end ? rows_.weight(first_row + i, y) / weight_sum : 0;
      }
      for (int x = 0; x < length; x += kLanes) {
        Real sum = load_lanes(line + x);
        for (int i = 0; i < 4; ++i) sum += weights[i] * load_lanes(rows[i] + x);
        store_lanes(line + x, sum);
      }
    }
    for (int i = 0; i < kOutputCount; ++i, line += stride_) {
      std::fill(line + width_, line + stride_, 0.f);
      filter_.apply(line, planes[i].get_row(image, y));
    }
  }
};

template <class Pass>
struct RunningMaximum {
  Pass pass;

  INLINE void apply(const Cell& cell, Real* maxima) const { *maxima = maximum(pass.apply(cell), *maxima); }
};

class Executor : public ScratchAllocator {
  // Below this many cells, a thread costs more to wake than it saves.
  static constexpr int kMinCellsPerThread = 4096;
  static constexpr int kSparsePartitionsPerThread = 32;
  const int max_thread_count_;
  const char* error_ = nullptr;

  template <class Work>
  void partition_rows(const Extent& extent, Work work, int partitions_per_thread = 1) {
    if (!scratch || error_) return;
    const int64_t row_count = extent.image_count * extent.height;
    const bool is_small = row_count * extent.width < 2 * kMinCellsPerThread;
    error_ = parallel_for(row_count, is_small ? 1 : max_thread_count_, work, partitions_per_thread);
  }

  // On a copy of `pass`, which stores cannot alias.
  template <class Pass, class... Sums>
  __attribute__((noinline, flatten)) static void run_row(const Pass pass, int64_t image, int y, int width,
                                                         Sums... sums) {
    for (int x = 0; x < width; x += kLanes) pass.apply(Cell{image, y, x}, sums...);
  }

 public:
  explicit Executor(const Resources& resources)
      : ScratchAllocator{resources.scratch}, max_thread_count_(resources.thread_count) {}

  const char* error() const { return error_; }

  template <class Pass>
  void map(const Pass& pass, const Extent& extent, int partitions_per_thread = 1) {
    const auto run_rows = [&](int64_t row, int64_t last) {
      for (; row < last; ++row) run_row(pass, row / extent.height, row % extent.height, extent.width);
    };
    partition_rows(extent, run_rows, partitions_per_thread);
  }

  template <class Pass>
  void map_sparse(const Pass& pass, const Extent& extent) {
    map(pass, extent, kSparsePartitionsPerThread);
  }

  template <class Pass>
  void max_rows(const Pass& pass, const Extent& extent) {
    partition_rows(extent, [&](int64_t row, int64_t last) {
      for (; row < last; ++row) {
        Real maxima = splat(-kInfinity);
        float lanes[kLanes];
        run_row(RunningMaximum<Pass>{pass}, row / extent.height, row % extent.height, extent.width, &maxima);
        store_lanes(lanes, maxima);
        pass.finalize(row / extent.height, row % extent.height, *std::max_element(lanes, lanes + kLanes));
      }
    });
  }

  template <class Pass>
  void sum_rows(const Pass& pass, const Extent& extent) {
    partition_rows(extent, [&](int64_t row, int64_t last) {
      for (; row < last; ++row) {
        Sum sums[Pass::kSumCount] = {};
        double totals[Pass::kSumCount];
        run_row(pass, row / extent.height, row % extent.height, extent.width, sums);
        for (int j = 0; j < Pass::kSumCount; ++j) totals[j] = sum_lanes(sums[j].lanes);
        pass.finalize(row / extent.height, row % extent.height, totals);
      }
    });
  }

  template <class Source>
  void resample(const Source& source, const Plane* planes) {
    const int height = planes->height;
    partition_rows({planes->image_count, height, source.extent.width}, [&](int64_t row, int64_t last) {
      Resampler<Source> resampler(source, *planes);
      for (; row < last; ++row) resampler.write_row(planes, row / height, row % height);
    });
  }
};

}  // namespace sigmadepth
