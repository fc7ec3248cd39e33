import math

import pytest
import torch

from sigmadepth import fusion
from sigmadepth.fusion import backends
from sigmadepth.fusion.backends import native

from .cases import make_inputs, select_arguments


@pytest.mark.parametrize(
    ("function", "name", "value", "error"),
    [
        (fusion.fuse, "logits", torch.ones(2, 7, 9), ValueError),
        (fusion.fuse, "depths", torch.ones(2, 4, 7, 9), ValueError),
        (fusion.fuse, "variances", torch.ones(2, 3, 7, 9, device="meta"), ValueError),
        (fusion.fuse, "tau", 0, ValueError),
        (fusion.fuse, "weighting", "equal", ValueError),
        (fusion.fuse, "backend", "metal", ValueError),
        (fusion.fuse, "size", (4, 0), ValueError),
        (fusion.fuse, "size", (4.0, 5.0), TypeError),
        (fusion.fuse, "size", 4, TypeError),
        (fusion.depth_loss, "log_variance", torch.ones(3, 2, 2), ValueError),
        (fusion.depth_loss, "log_variance", torch.ones(2, 0, 2), ValueError),
        (fusion.depth_loss, "mask", torch.ones(2, 3, 3, dtype=torch.bool), ValueError),
        (fusion.depth_loss, "weight", torch.ones(()), TypeError),
        (fusion.gnll, "weight", math.inf, ValueError),
        (fusion.meta_loss, "tau", math.nan, ValueError),
        (fusion.meta_loss, "target", torch.ones(2, 9, 7), ValueError),
        (fusion.meta_loss, "target", torch.ones(2, 7, 9, dtype=torch.int32), TypeError),
        (fusion.meta_loss, "mask", torch.ones(2, 7, 9), TypeError),
        (fusion.gnll, "variance", torch.ones(2, 2, 7, 9), ValueError),
        (fusion.gnll, "mask", torch.ones(1, 7, 9, dtype=torch.bool), ValueError),
        (fusion.gnll, "eps", 0, ValueError),
        (fusion.laplace_nll, "scale", 1.0, TypeError),
        (fusion.sirmse, "reduction", "median", ValueError),
        (fusion.sirmse, "normaliser", -1, ValueError),
        (fusion.gnll, "normaliser", torch.ones(3), ValueError),
        (fusion.gnll, "normaliser", torch.ones(2, device="meta"), ValueError),
        (fusion.depth_loss, "normaliser", torch.ones(()), ValueError),
        (fusion.gnll, "pixel_weight", torch.ones(2, 3, 3), ValueError),
        (fusion.gnll, "pixel_weight", torch.ones(2, 7, 9, dtype=torch.int32), TypeError),
        (fusion.gradient_loss, "scale_count", 0, ValueError),
        (fusion.gradient_loss, "scale_count", 2.0, TypeError),
        (fusion.uncertainty_metrics, "levels", (90,), ValueError),
        (fusion.uncertainty_metrics, "z_scores", (1, 2), ValueError),
        (fusion.joint_bilateral_filter, "image", torch.ones(2, 7, 9), ValueError),
        (fusion.joint_bilateral_filter, "image", torch.ones(2, 3, 7, 9, dtype=torch.uint8), TypeError),
        (fusion.joint_bilateral_filter, "dilations", (7,), ValueError),
        (fusion.joint_bilateral_filter, "dilations", (), ValueError),
        (fusion.steepen_edges, "radius", 7, ValueError),
        (fusion.steepen_edges, "size", (0, 3), ValueError),
        (fusion.silog, "lam", 1.5, ValueError),
        (fusion.oracle_argmin, "depths", torch.ones(2, 256, 7, 9), ValueError),
        (fusion.compare_rules, "category", torch.ones(2), TypeError),
        (fusion.compare_rules, "category", torch.ones(3, dtype=torch.int64), ValueError),
    ],
)
def test_error_names_invalid_argument(function, name, value, error):
    with pytest.raises(error, match=f"^{name} "):
        function(**select_arguments(function, make_inputs()) | {name: value})


def test_module_constructor_rejects_unknown_option():
    with pytest.raises(TypeError, match="temperature"):
        fusion.MetaLoss(temperature=2)


@pytest.mark.parametrize(
    ("backend", "dtype", "reason"),
    [("cpu", torch.float64, "float64"), ("cuda", torch.float32, "GPU|on cpu|not compiled")],
)
def test_unavailable_backend_raises_with_reason(backend, dtype, reason):
    ones = torch.ones(1, 2, 2, dtype=dtype)
    with pytest.raises(RuntimeError, match=reason):
        fusion.sirmse(ones, ones, backend=backend)


def test_auto_selects_native_cpu_backend():
    assert fusion.backend_status()["cpu"] is None
    assert backends.select_backend("auto", torch.ones(1, 2, 2)) == "cpu"


def test_missing_cuda_module_reason_mentions_nvcc():
    assert "nvcc" in native.CudaBackend("_never_built").get_unavailable_reason(torch.device("cuda", 0))
