"""The workloads, each with the plain formula that it is measured against.

The formulas omit the reference's guards against NaN, cancellation and empty images.
"""

from . import (
    fuse,
    fuse_views,
    gradient_loss,
    loops,
    meta_loss,
    metrics,
    nll,
    oracle,
    pavpu,
    sharpening,
    silog,
    tsdf,
    uncertainty,
)

LOOP_WORKLOADS = [
    workload
    for module in (loops, gradient_loss, sharpening, uncertainty, fuse_views, tsdf)
    for workload in module.WORKLOADS
]
WORKLOADS = LOOP_WORKLOADS + [
    workload
    for module in (fuse, meta_loss, oracle, nll, silog, metrics, pavpu)
    for workload in module.WORKLOADS
]
