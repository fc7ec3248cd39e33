"""The operations as `nn.Module`s: the constructor takes the options, and `forward` the tensors and the mask."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .ops.depth_loss import depth_loss
from .ops.fuse import fuse
from .ops.gaussian_nll_loss import gaussian_nll_loss
from .ops.gradient_loss import gradient_loss
from .ops.meta_loss import meta_loss
from .ops.nll import gnll, laplace_nll
from .ops.oracle import oracle_argmin
from .ops.silog import silog, sirmse


class _FunctionalModule(nn.Module):
    function: Callable[..., Any]

    def __init__(self, **options: Any) -> None:
        super().__init__()
        inspect.signature(self.function).bind_partial(**options)  # rejects unknown options before `forward`
        self.options = options

    def forward(self, *tensors: Tensor, **named_tensors: Tensor | None) -> Any:
        return self.function(*tensors, **named_tensors, **self.options)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


class Fuse(_FunctionalModule):
    """`fuse` with fixed options."""

    function = staticmethod(fuse)


class DepthLoss(_FunctionalModule):
    """`depth_loss` with fixed options."""

    function = staticmethod(depth_loss)


class GradientLoss(_FunctionalModule):
    """`gradient_loss` with fixed options."""

    function = staticmethod(gradient_loss)


class MetaLoss(_FunctionalModule):
    """`meta_loss` with fixed options."""

    function = staticmethod(meta_loss)


class GNLLLoss(_FunctionalModule):
    """`gnll` with fixed options."""

    function = staticmethod(gnll)


class GaussianNLLLoss(nn.GaussianNLLLoss):
    """A drop-in replacement for `torch.nn.GaussianNLLLoss`, which calls `gaussian_nll_loss`."""

    def forward(self, input: Tensor, target: Tensor, var: Tensor | float) -> Tensor:
        return gaussian_nll_loss(input, target, var, self.full, self.eps, self.reduction)


class LaplaceNLLLoss(_FunctionalModule):
    """`laplace_nll` with fixed options."""

    function = staticmethod(laplace_nll)


class SiRMSELoss(_FunctionalModule):
    """`sirmse` with fixed options."""

    function = staticmethod(sirmse)


class SILogLoss(_FunctionalModule):
    """`silog` with fixed options."""

    function = staticmethod(silog)


class OracleArgmin(_FunctionalModule):
    """`oracle_argmin` with fixed options."""

    function = staticmethod(oracle_argmin)
