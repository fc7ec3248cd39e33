"""The optimiser of a stage: AdamW, or Muon for the weight matrices of new layers and AdamW for the rest."""

import math
from typing import Any

import torch
from torch import Tensor

from sigmadepth.common.precision import autocast
from sigmadepth.common.settings import Precision
from sigmadepth.store.config import Optimisation

_MOMENTUM = 0.95
# The coefficients of the Newton-Schulz iteration, from Jordan et al., "Muon" (2024).
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
# A matrix with a smaller dimension, such as a projection of two coordinates, trains better with AdamW.
_MIN_MUON_DIMENSION = 17


def create_optimiser(
    groups: list[dict[str, Any]], settings: Optimisation, precision: Precision
) -> torch.optim.Optimizer:
    """Create a stage's optimiser. A group that sets "lr" contains pretrained weights, and always uses AdamW."""
    options: dict[str, Any] = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay}
    if settings.optimiser == "adamw":
        return torch.optim.AdamW(groups, fused=True, **options)
    split_groups = []
    for group in groups:
        for is_matrix in (False, True):
            if parameters := [
                parameter
                for parameter in group["params"]
                if is_matrix == _is_muon_parameter(parameter, group)
            ]:
                split_groups.append(group | {"params": parameters, "muon": is_matrix})
    optimiser = _Muon(split_groups, fused=True, **options)
    optimiser.precision = precision
    return optimiser


def _is_muon_parameter(parameter: Tensor, group: dict[str, Any]) -> bool:
    return "lr" not in group and parameter.ndim == 2 and min(parameter.shape) >= _MIN_MUON_DIMENSION


class _Muon(torch.optim.AdamW):
    """Updates the groups marked "muon" with their orthogonalised momentum, and the others with AdamW.

    `torch.optim.Muon` accepts only matrices, and always computes in bfloat16, which many CPUs must emulate.
    """

    precision: Precision

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        gradients = {}
        for group in self.param_groups:
            for matrix in group["params"] if group["muon"] else ():
                state = self.state[matrix]
                if not state:  # AdamW expects a step count in every state that it loads
                    state |= {"step": torch.zeros(()), "momentum": torch.zeros_like(matrix)}
                direction = matrix.grad.lerp(state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)
                with autocast(matrix.device, self.precision):
                    direction = _orthogonalise_matrix(direction)
                # Matches the RMS of AdamW's update, so that both can use the same learning rate.
                update_scale = 0.2 * math.sqrt(max(matrix.shape))
                matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(
                    direction * (group["lr"] * update_scale)
                )
                gradients[matrix] = matrix.grad
        # AdamW skips parameters without a gradient. The gradients are restored, since a CUDA graph reuses their
        # tensors.
        for matrix in gradients:
            matrix.grad = None
        try:
            return super().step(closure)
        finally:
            for matrix, gradient in gradients.items():
                matrix.grad = gradient


def _orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with all singular values close to 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalise_matrix(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear
        )
    return matrix
