// The geometry of bilinear resizing, which the CPU and CUDA drivers share.
//
// The driver interpolates a resized input while it iterates over the output rows, so operations see only the
// output size. The input's gradient is accumulated in the same loop. The rows are partitioned into bands,
// each band writes partial sums, and a final reduction adds them in a fixed order, so results are
// deterministic.
#pragma once

#include "call.h"

namespace sigmadepth {

// One axis, as `F.interpolate(align_corners=False)` maps it. Coordinates are fixed-point integers, so the
// forward and backward passes compute identical input indices. They fit in 32 bits because both sizes are
// below 2¹⁵.
struct Axis {
  int input_size, output_size;

  // The fixed-point distance between adjacent input pixels.
  INLINE int unit() const { return 2 * output_size; }

  // The fixed-point input coordinate of output pixel `i`.
  INLINE int unclamped_coordinate(int i) const { return (2 * i + 1) * input_size - output_size; }
  INLINE int coordinate(int i) const { return clamp(unclamped_coordinate(i), 0, (input_size - 1) * unit()); }

  // Output pixel `i` reads the input pixels `floor_index(i)` and `next_index(floor_index(i))`.
  INLINE int floor_index(int i) const { return unsigned(coordinate(i)) / unsigned(unit()); }
  INLINE int next_index(int source) const { return source + 1 < input_size ? source + 1 : source; }

  // The offset of output pixel `i` from input pixel `source`, in input pixels.
  INLINE float get_fraction(int i, int source) const {
    return (coordinate(i) - source * unit()) * (1.f / unit());
  }

  // The output pixels that read input pixel `source` are [`support_begin`, `support_end`).
  INLINE int support_begin(int source) const { return first_output_at(source - 1); }
  INLINE int support_end(int source) const { return first_output_at(source + 1); }
  INLINE float weight(int output_index, int source) const {
    return 1 - fabsf(get_fraction(output_index, source));
  }

 private:
  INLINE int first_output_at(int source) const {
    if (source <= 0 || source >= input_size) return source <= 0 ? 0 : output_size;
    return unsigned((2 * source + 1) * output_size + input_size - 1) / unsigned(2 * input_size);
  }
};

// One axis, as `F.interpolate(mode="bilinear", antialias=True)` maps it: a triangle filter that spans two
// pixels of the coarser size.
struct AntialiasedAxis {
  int input_size, output_size;

  // The fixed-point radius of the filter.
  INLINE int radius() const { return 2 * (input_size > output_size ? input_size : output_size); }

  // Output pixel `i` reads the input pixels [`support_begin`, `support_end`).
  INLINE int support_begin(int i) const {
    const int coordinate = (2 * i + 1) * input_size - radius() + output_size;
    return coordinate < 0 ? 0 : unsigned(coordinate) / unsigned(2 * output_size);
  }
  INLINE int support_end(int i) const {
    const unsigned coordinate = (2 * i + 1) * input_size + radius() + output_size - 1;
    return clamp(coordinate / unsigned(2 * output_size), 0, input_size);
  }

  // The weight before normalisation.
  INLINE float weight(int source, int i) const {
    return radius() - fabsf(float((2 * source + 1) * output_size - (2 * i + 1) * input_size));
  }
};

INLINE Axis get_row_axis(const View& view, const Call& call) { return {view.height, int(call.height)}; }
INLINE Axis get_column_axis(const View& view, const Call& call) { return {view.width, int(call.width)}; }

template <class Value, class Fraction>
INLINE Value interpolate(Value a, Value b, Fraction fraction) {
  return a * (1.f - fraction) + b * fraction;
}

template <class Op>
bool has_resized_input(const Call& call) {
  for (int input = 0; input < Op::kResizedInputCount; ++input) {
    if (call.in[input].is_resized()) return true;
  }
  return false;
}

// The per-band partial sums of one gradient. Adjacent bands overlap in at most two gradient rows, so an
// offset of two rows per band makes their storage disjoint.
struct BandSums {
  float* data;
  int64_t member_count, rows, width;

  INLINE int64_t member_stride() const { return rows * width; }
  int64_t bytes(int64_t image_count) const {
    return image_count * member_count * member_stride() * sizeof(float);
  }
  INLINE float* get_address(int64_t image, int member, int band, int row) const {
    return data + ((image * member_count + member) * rows + row + 2 * band) * width;
  }
};

// Lays out the partial sums of every resized gradient in scratch memory. Their rows have the output's width
// if `has_output_width`, where the final reduction also sums horizontally, and otherwise the gradient's
// width.
template <class Op>
struct GradientSums {
  BandSums outputs[Op::kResizedOutputCount ? Op::kResizedOutputCount : 1] = {};
  int64_t bytes = 0;

  GradientSums(const Call& call, int band_rows, bool has_output_width, char* scratch) {
    for (int output = 0; output < Op::kResizedOutputCount; ++output) {
      const View& view = call.out[output];
      if (!view.is_resized()) continue;
      outputs[output] = {scratch ? reinterpret_cast<float*>(scratch + bytes) : nullptr, call.member_count,
                         view.height + 2 * ceil_div(call.height, band_rows),
                         has_output_width ? call.width : view.width};
      bytes += outputs[output].bytes(call.image_count);
    }
  }
};

}  // namespace sigmadepth
