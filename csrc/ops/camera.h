// Pinhole cameras: x right, y down, z forward.
#pragma once

#include "stencil.h"

namespace sigmadepth {

struct Intrinsics {
  float fx, fy, cx, cy;
};

// A point's position in an image, measured from the image's corner, so that truncation gives its pixel.
struct ImagePoint {
  Real u, v, z, inverse_z;

  INLINE Predicate is_visible(float width, float height) const {
    return (z > 0.f) & (0.f <= u) & (u < width) & (0.f <= v) & (v < height);
  }
};

// The affine function a x + b y + c z + d.
struct alignas(16) AffineFunction {
  float a, b, c, d;

  template <class X, class Y>
  INLINE Real evaluate(X x, Y y, Real z) const {
    return c * z + (b * y + (a * x + d));
  }
};

// Returns `first_factor` · `first` + `second_factor` · `second`.
INLINE AffineFunction combine(float first_factor, const AffineFunction& first, float second_factor,
                              const AffineFunction& second) {
  return {
      first_factor * first.a + second_factor * second.a, first_factor * first.b + second_factor * second.b,
      first_factor * first.c + second_factor * second.c, first_factor * first.d + second_factor * second.d};
}

// The three rows of a camera's projection matrix.
struct Projection {
  AffineFunction scaled_u, scaled_v, z;  // the first two are multiplied by z

  // Projects p from the point `origin` + `scale` p. `pose` is the camera's rigid, row-major 4×4 transform to
  // the coordinates of that point.
  INLINE static Projection create(const float* pose, const Intrinsics& intrinsics, const float* origin,
                                  float scale) {
    AffineFunction axes[3];
    UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      float offset = 0;
      UNROLL
      for (int row = 0; row < 3; ++row) offset += pose[4 * row + axis] * (origin[row] - pose[4 * row + 3]);
      axes[axis] = {scale * pose[axis], scale * pose[4 + axis], scale * pose[8 + axis], offset};
    }
    return {combine(intrinsics.fx, axes[0], intrinsics.cx + 0.5f, axes[2]),
            combine(intrinsics.fy, axes[1], intrinsics.cy + 0.5f, axes[2]), axes[2]};
  }

  template <class X, class Y>
  INLINE ImagePoint project(X point_x, Y point_y, Real point_z) const {
    const Real depth = z.evaluate(point_x, point_y, point_z);
    const Real inverse = reciprocal(depth);
    return {scaled_u.evaluate(point_x, point_y, point_z) * inverse,
            scaled_v.evaluate(point_x, point_y, point_z) * inverse, depth, inverse};
  }
};

INLINE Predicate is_valid_depth(Real depth, Real variance) {
  return (depth > 0.f) & (depth < kInfinity) & (variance > 0.f) & (variance < kInfinity);
}

}  // namespace sigmadepth
