"""Names and thresholds that are part of the operations' definitions."""

from typing import Literal

BackendName = Literal["auto", "cuda", "triton", "cpu", "reference"]
type Weighting = Literal["scaled", "precision"]
type Reduction = Literal["mean", "sum", "none"]
# The variants of the `nll` kernel, in the order of `Likelihood` in csrc/ops/nll.h.
Likelihood = Literal["gaussian", "log_variance", "laplace", "torch"]

METRIC_NAMES = ("sirmse", "rmse", "mae", "rel", "sq_rel", "rmse_log", "log10", "delta1", "delta2", "delta3")
RULE_NAMES = (
    "meta",
    "base",
    "mean",
    "softmax_precision",
    "inverse_variance",
    "category_oracle",
    "pixel_oracle",
)

SPARSIFICATION_METRICS = ("rel", "rmse", "delta1")
SPARSIFICATION_STEPS = 50  # a sparsification curve removes 0, 1/50, ... and all of the pixels
MAX_LEVEL_COUNT = 12  # `kMaxLevelCount` in csrc/ops/uncertainty.h
# `HistogramFormat` in csrc/call.h.
HISTOGRAM_BIN_COUNT = 1024
FIXED_POINT_ONE = 2**42
# The values of |ln depth − ln target| at which its distribution is returned: 32 per octave from 2⁻¹³ to 8.
LOG_ERROR_THRESHOLDS = tuple(2.0 ** (index // 32 - 13) * (1 + index % 32 / 32) for index in range(513))

NO_MEMBER = 255  # the result of `oracle_argmin` at invalid pixels
VARIANCE_FLOOR = 1e-12  # keeps the weights finite when a half-precision variance has underflowed to 0
METRIC_DEPTH_FLOOR = 1e-6  # applied to a prediction before a metric takes its logarithm
METRIC_VARIANCE_FLOOR = 1e-24
MIN_COVERAGE = 1e-6  # the fraction of a cell of `gradient_loss` that valid pixels must exceed
DELTA = 1.25  # a prediction is accurate when it is within this factor of the target

# These four are also in csrc/ops/fuse_views.h and csrc/ops/tsdf.h.
MAX_SURFACE_RATIO = 1.05  # 2×2 pixels lie on one surface if their depths are within this factor
MIN_DEPTH_SLOPE = 0.5  # the minimum dz / d(source depth) of a candidate in `fuse_views`
MAX_RELATIVE_WEIGHT = 1e24  # of a candidate to the target, which keeps their sums finite
MAX_ATTRIBUTE_COUNT = 4
