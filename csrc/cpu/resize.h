// Reads resized inputs into a tile's rows, and gathers their gradients from them. See ../resize.h.
//
// Horizontal interpolation needs slow lane permutations, so it runs once per input row. Each output row is
// then a linear interpolation of two rows that already have the output's width.
#pragma once

#include <vector>

#include "../resize.h"
#include "convert.h"

namespace sigmadepth {

// A multiple of `kLanes`, so that only an image's last band can end in part of a vector.
constexpr int kBandRows = 32;

// Rounds `length` up to whole vectors, plus one vector of padding for reads past the end.
inline int pad_length(int length) { return (ceil_div(length, kVectorLanes) + 1) * kVectorLanes; }

// Calls `body(y, x, offset, length)` for each part of a tile that lies within one row of the image.
template <class Body>
INLINE void for_each_row_segment(int start, int count, int width, Body body) {
  for (int y = start / width, x = start % width, offset = 0; offset < count; ++y, x = 0) {
    const int length = std::min(width - x, count - offset);
    body(y, x, offset, length);
    offset += length;
  }
}

class ResizedInput {
  const View& view_;
  const Axis rows_, columns_;
  const int member_count_, stride_;
  std::vector<int32_t> left_;
  std::vector<float> x_fractions_, source_, upper_, lower_;
  int64_t image_ = -1;
  int row_ = 0;  // the input's row that `upper_` holds

  void interpolate_row(const float* source, float* output_row) const {
    const int32_t* left = left_.data();
    const float* x_fractions = x_fractions_.data();
    const int width = columns_.output_size;
#ifdef __AVX2__
    // `gather(first, lanes)` gives the values at `first + lanes`.
    const auto interpolate_with = [&](auto gather) {
      for (int x = 0; x < width; x += kVectorLanes) {
        const Ints lanes = vector_at(left + x) - left[x];
        const float* first = source + left[x];
        vector_at(output_row + x) = interpolate<Floats, Floats>(
            gather(first, lanes), gather(first + 1, lanes), vector_at(x_fractions + x));
      }
    };
    const auto gather_one_vector = [](const float* first, Ints lanes) {
      return permute(vector_at(first), lanes);
    };
    const auto gather_two_vectors = [&](const float* first, Ints lanes) {
      return lanes < kVectorLanes ? gather_one_vector(first, lanes)
                                  : gather_one_vector(first + kVectorLanes, lanes);
    };
    if (columns_.input_size <= width) return interpolate_with(gather_one_vector);
    if (columns_.input_size <= 2 * width) return interpolate_with(gather_two_vectors);
#endif
    for (int x = 0; x < width; ++x)
      output_row[x] = interpolate(source[left[x]], source[left[x] + 1], x_fractions[x]);
  }

  void load_row(int row, std::vector<float>& output_row) {
    for (int k = 0; k < member_count_; ++k) {
      const char* first = view_.get_address(image_, k, int64_t(row) * columns_.input_size);
      read_run(view_.dtype, first, view_.pixel_stride, source_.data(), columns_.input_size);
      interpolate_row(source_.data(), output_row.data() + size_t(k) * stride_);
    }
  }

  void seek_row(int64_t image, int row) {
    if (image == image_ && row == row_) return;
    const bool is_next = image == image_ && row == row_ + 1;
    image_ = image;
    row_ = row;
    if (is_next) upper_.swap(lower_);
    else load_row(row, upper_);
    load_row(rows_.next_index(row), lower_);
  }

 public:
  ResizedInput(const View& view, const Call& call)
      : view_(view),
        rows_(get_row_axis(view, call)),
        columns_(get_column_axis(view, call)),
        member_count_(call.member_count),
        stride_(pad_length(columns_.output_size)),
        left_(stride_),
        x_fractions_(stride_),
        source_(pad_length(columns_.input_size + kVectorLanes)),
        upper_(size_t(member_count_) * stride_),
        lower_(upper_.size()) {
    for (int x = 0; x < stride_; ++x) {
      const int column = std::min(x, columns_.output_size - 1);
      left_[x] = columns_.floor_index(column);
      x_fractions_[x] = columns_.get_fraction(column, left_[x]);
    }
  }

  // Fills a row of the tile for each member. It may write up to a vector past `count`.
  void read(int64_t image, int start, int count, float* tile, int tile_stride) {
    for_each_row_segment(start, count, columns_.output_size, [&](int y, int x, int offset, int length) {
      seek_row(image, rows_.floor_index(y));
      const float y_fraction = rows_.get_fraction(y, row_);
      const float* upper = upper_.data() + x;
      const float* lower = lower_.data() + x;
      float* values = tile + offset;
      for (int k = member_count_; k > 0; --k, upper += stride_, lower += stride_, values += tile_stride) {
        for (int i = 0; i < length; i += kVectorLanes)
          vector_at(values + i) = interpolate<Floats>(vector_at(upper + i), vector_at(lower + i), y_fraction);
      }
    });
  }
};

// Filters a row horizontally: each result is the dot product of a short run of the row with its own weights.
class RowFilter {
  int result_count_;
  int tap_count_ = 0;  // the maximum support of a result, rounded up to a multiple of 4
  std::vector<int> support_begin_;
  std::vector<float> weights_, results_;

 public:
  // `axis` gives the support and the weights of each result.
  template <class FilterAxis>
  RowFilter(const FilterAxis& axis, int result_count, bool normalises)
      : result_count_(result_count),
        support_begin_(pad_length(result_count)),
        results_(pad_length(result_count)) {
    for (int column = 0; column < result_count; ++column) {
      support_begin_[column] = axis.support_begin(column);
      tap_count_ = std::max(tap_count_, (axis.support_end(column) - support_begin_[column] + 3) / 4 * 4);
    }
    weights_.resize(support_begin_.size() * tap_count_);
    for (int column = 0; column < result_count; ++column) {
      float* weights = &weights_[column * tap_count_];
      const int count = axis.support_end(column) - support_begin_[column];
      float sum = 0;
      for (int tap = 0; tap < count; ++tap)
        sum += weights[tap] = axis.weight(support_begin_[column] + tap, column);
      for (int tap = 0; normalises && tap < count; ++tap) weights[tap] /= sum;
    }
  }

  // The length, including zeros as padding, of the array for a row of `width`.
  int get_padded_length(int width) const { return pad_length(width + tap_count_); }

  void apply(const float* row, float* destination) {
    const int tap_count = tap_count_;
    const int result_count = result_count_;
    const int* support_begin = support_begin_.data();
    const float* weights = weights_.data();
    float* results = results_.data();
    for (int column = 0; column < result_count; column += 4) {
      Quad products[4] = {};
      for (int tap = 0; tap < tap_count; tap += 4) {
        for (int i = 0; i < 4; ++i)
          products[i] += quad_at(row + support_begin[column + i] + tap) *
                         quad_at(weights + (column + i) * tap_count + tap);
      }
      transpose(products);
      quad_at(results + column) = (products[0] + products[1]) + (products[2] + products[3]);
    }
    std::copy_n(results, result_count, destination);
  }
};

class ResizedGradient {
  const Axis rows_, columns_;
  const BandSums sums_;
  RowFilter filter_;
  const int stride_;
  std::vector<float> upper_, lower_;

  void flush_row(std::vector<float>& output_row, int64_t image, int band, int row) {
    for (int k = 0; k < sums_.member_count; ++k)
      filter_.apply(output_row.data() + size_t(k) * stride_, sums_.get_address(image, k, band, row));
    std::fill(output_row.begin(), output_row.end(), 0.f);
  }

  // Flushes the gradient rows that no later output row of the band contributes to.
  void flush_completed_rows(int64_t image, int y, int row) {
    const bool ends_band = (y + 1) % kBandRows == 0 || y + 1 == rows_.output_size;
    const int step = ends_band ? 2 : rows_.floor_index(y + 1) - row;
    if (step >= 1) flush_row(upper_, image, y / kBandRows, row);
    if (step >= 2) flush_row(lower_, image, y / kBandRows, row + 1);
    if (step == 1) upper_.swap(lower_);
  }

 public:
  ResizedGradient(const View& view, const Call& call, const BandSums& sums)
      : rows_(get_row_axis(view, call)),
        columns_(get_column_axis(view, call)),
        sums_(sums),
        filter_(columns_, columns_.input_size, false),
        stride_(filter_.get_padded_length(columns_.output_size)),
        upper_(sums.member_count * stride_),
        lower_(upper_.size()) {}

  // Adds a tile's row for each member. The tiles of a band must come in order.
  void add(int64_t image, int start, int count, const float* tile, int tile_stride) {
    for_each_row_segment(start, count, columns_.output_size, [&](int y, int x, int offset, int length) {
      const int row = rows_.floor_index(y);
      const float y_fraction = rows_.get_fraction(y, row);
      const float upper_weight = 1 - y_fraction;
      const float* values = tile + offset;
      float* upper = upper_.data() + x;
      float* lower = lower_.data() + x;
      for (int k = sums_.member_count; k > 0;
           --k, upper += stride_, lower += stride_, values += tile_stride) {
        int i = 0;
        for (; i + kVectorLanes <= length; i += kVectorLanes) {
          const Floats value = vector_at(values + i);
          vector_at(upper + i) += upper_weight * value;
          vector_at(lower + i) += y_fraction * value;
        }
        for (; i < length; ++i) upper[i] += upper_weight * values[i], lower[i] += y_fraction * values[i];
      }
      if (x + length == columns_.output_size) flush_completed_rows(image, y, row);
    });
  }
};

// The final reduction: writes one gradient row per member as the sum of its bands. `total` is a row buffer.
inline void add_bands(const View& gradient, const Call& call, const BandSums& sums, int64_t image, int row,
                      float* total) {
  const Axis rows = get_row_axis(gradient, call);
  const int first = rows.support_begin(row);
  const int end = rows.support_end(row);
  const int width = gradient.width;
  for (int k = 0; k < sums.member_count; ++k) {
    std::fill_n(total, width, 0.f);
    for (int band = first / kBandRows; first < end && band * kBandRows < end; ++band) {
      const float* part = sums.get_address(image, k, band, row);
      for (int x = 0; x < width; ++x) total[x] += part[x];
    }
    write_run(gradient.dtype, total, gradient.get_address(image, k, int64_t(row) * width),
              gradient.pixel_stride, width);
  }
}

}  // namespace sigmadepth
