// The base types of the operations that read a pixel's neighbours.
//
// Such an operation is a program of passes over float32 planes: `run(call, executor)`. Each driver has an
// executor, which derives from `ScratchAllocator` and has:
//   map(pass, extent)         calls pass.apply(cell) for each cell
//   map_sparse(pass, extent)  the same, where the work is concentrated in a few cells
//   max_rows(pass, extent)    calls pass.finalize(image, y, the row's maximum of pass.apply(cell))
//   sum_rows(pass, extent)    calls pass.apply(cell, sums), and pass.finalize(image, y, totals) for each row
//   resample(source, planes)  resizes with antialiasing, after source.transform(inputs, outputs) of each
//   pixel
#pragma once

#include "../resize.h"
#include "op.h"

namespace sigmadepth {

struct Extent {
  int64_t image_count;
  int height, width;
};

// Dense float32 rows.
struct Plane : Extent {
  float* data;
  int64_t image_stride;  // in floats

  INLINE float* get_row(int64_t image, int y) const { return data + (image * image_stride + y * width); }
};

inline Extent get_extent(const Call& call) { return {call.image_count, int(call.height), int(call.width)}; }

inline Extent get_extent(const View& view, const Call& call) {
  return view.is_resized() ? Extent{call.image_count, view.height, view.width} : get_extent(call);
}

inline Plane as_plane(const View& view, const Extent& extent, int member = 0) {
  float* data = view.data ? reinterpret_cast<float*>(view.get_address(0, member)) : nullptr;
  return {extent, data, view.image_stride / int64_t(sizeof(float))};
}

// Without scratch memory, an executor runs no pass, and only counts the bytes that a program allocates.
struct ScratchAllocator {
  char* scratch;
  int64_t bytes = 0;

  // Allocations are not padded, so each must keep the next one aligned.
  template <class T>
  T* allocate_array(int64_t count) {
    T* array = scratch ? reinterpret_cast<T*>(scratch + bytes) : nullptr;
    bytes += count * sizeof(T);
    return array;
  }

  Plane allocate(const Extent& extent) {
    const int64_t pixel_count = int64_t(extent.height) * extent.width;
    return {extent, allocate_array<float>(extent.image_count * pixel_count), pixel_count};
  }
};

// The tensors that `resample` reads, in any dtype and stride. An absent one reads as 1.
template <int kInputs, int kOutputs>
struct ResampleSource {
  static constexpr int kInputCount = kInputs;
  static constexpr int kOutputCount = kOutputs;
  Extent extent;
  View views[kInputs];
};

// `kLanes` adjacent pixels of a row, from column `x`. Lanes past the row's end are computed, but not stored.
struct Cell {
  int64_t image;
  int y, x;

  INLINE Index get_columns() const { return get_lane_indices() + x; }

  INLINE bool is_inside(const Plane& plane, int dx) const {
    return x + dx >= 0 && x + dx + kLanes <= plane.width;
  }

  // Beyond its border, a plane repeats its border pixels.
  INLINE Real load(const Plane& plane, int dy = 0, int dx = 0) const {
    const float* row = plane.get_row(image, clamp(y + dy, 0, plane.height - 1));
    if (kLanes > 1 && is_inside(plane, dx)) return load_lanes(row + x + dx);
    return gather_sorted<1>(row, plane.width, clamp(get_columns() + dx, 0, plane.width - 1));
  }

  // Reads a plane of twice the size.
  INLINE Real load_child(const Plane& plane, int dy, int dx) const {
    const float* row = plane.get_row(image, clamp(2 * y + dy, 0, plane.height - 1));
    return gather_sorted<2>(row, plane.width, clamp((get_columns() << 1) + dx, 0, plane.width - 1));
  }

  // Reads a plane of half the size.
  INLINE Real load_parent(const Plane& plane) const {
    return gather_sorted<1>(plane.get_row(image, y / 2), plane.width,
                            clamp(get_columns() >> 1, 0, plane.width - 1));
  }

  // Beyond its border, a plane continues by odd reflection, which preserves the gradient at the border. The
  // pixel must be less than a side from the plane.
  INLINE Real load_extrapolated(const Plane& plane, int dy, int dx) const {
    const int row = y + dy;
    const int border_row = clamp(row, 0, plane.height - 1);
    const Real value = load_extrapolated_row(plane, border_row, dx);
    return row == border_row ? value : 2.f * value - load_extrapolated_row(plane, 2 * border_row - row, dx);
  }

  INLINE void store(const Plane& plane, Real value) const {
    store_lanes(plane.get_row(image, y) + x, value, plane.width - x);
  }

 private:
  INLINE Real load_extrapolated_row(const Plane& plane, int row_index, int dx) const {
    const float* row = plane.get_row(image, row_index);
    if (is_inside(plane, dx)) return load_lanes(row + x + dx);
    const Index columns = get_columns() + dx;
    const Index border_columns = clamp(columns, 0, plane.width - 1);
    const Index reflected_columns = clamp(border_columns + border_columns - columns, 0, plane.width - 1);
    return 2.f * gather_sorted<1>(row, plane.width, border_columns) - gather(row, reflected_columns);
  }
};

}  // namespace sigmadepth
