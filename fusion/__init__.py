"""Fused losses, ensemble blending and metrics for depth with uncertainty. docs/kernels.md has examples.

A map, such as `depth`, `variance`, `target` or `mask`, has shape [B, H, W], [B, 1, H, W] or [H, W]. A stack
(`logits`, `depths` or `variances`) holds a map for each of an ensemble's M members, and has shape [B, M, H, W].

A pixel is valid if its target is finite and positive, and `mask` is None or nonzero at that pixel. Other pixels are
ignored. Results are float32, or float64 if an input is float64.
"""

from .accumulators import MetricAccumulator, PavpuAccumulator
from .backends import backend_status
from .constants import (
    LOG_ERROR_THRESHOLDS,
    METRIC_NAMES,
    NO_MEMBER,
    RULE_NAMES,
    SPARSIFICATION_METRICS,
    BackendName,
    Weighting,
)
from .metrics import DepthMetrics, UncertaintyMetrics
from .modules import (
    DepthLoss,
    Fuse,
    GaussianNLLLoss,
    GNLLLoss,
    GradientLoss,
    LaplaceNLLLoss,
    MetaLoss,
    OracleArgmin,
    SILogLoss,
    SiRMSELoss,
)
from .ops.depth_loss import depth_loss
from .ops.fuse import fuse
from .ops.fuse_views import fuse_views
from .ops.gaussian_nll_loss import gaussian_nll_loss
from .ops.gradient_loss import gradient_loss
from .ops.meta_loss import meta_loss
from .ops.metrics import compare_rules, depth_metrics
from .ops.nll import gnll, laplace_nll
from .ops.normaliser import compute_normaliser
from .ops.oracle import oracle_argmin
from .ops.pavpu import pavpu, pavpu_counts, pavpu_scores
from .ops.sharpening import joint_bilateral_filter, steepen_edges
from .ops.silog import silog, sirmse
from .ops.tsdf import integrate_tsdf
from .ops.uncertainty import UncertaintyResult, uncertainty_metrics

__all__ = [
    "LOG_ERROR_THRESHOLDS",
    "METRIC_NAMES",
    "NO_MEMBER",
    "RULE_NAMES",
    "SPARSIFICATION_METRICS",
    "BackendName",
    "DepthLoss",
    "DepthMetrics",
    "Fuse",
    "GNLLLoss",
    "GaussianNLLLoss",
    "GradientLoss",
    "LaplaceNLLLoss",
    "MetaLoss",
    "MetricAccumulator",
    "OracleArgmin",
    "PavpuAccumulator",
    "SILogLoss",
    "SiRMSELoss",
    "UncertaintyMetrics",
    "UncertaintyResult",
    "Weighting",
    "backend_status",
    "compare_rules",
    "compute_normaliser",
    "depth_loss",
    "depth_metrics",
    "fuse",
    "fuse_views",
    "gaussian_nll_loss",
    "gnll",
    "gradient_loss",
    "integrate_tsdf",
    "joint_bilateral_filter",
    "laplace_nll",
    "meta_loss",
    "oracle_argmin",
    "pavpu",
    "pavpu_counts",
    "pavpu_scores",
    "silog",
    "sirmse",
    "steepen_edges",
    "uncertainty_metrics",
]
