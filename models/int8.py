"""Matrix products in int8 on a CPU, by oneDNN, with one scale for each token and for each output channel.

Transformers have a few very large channels, which would take up a token's whole range. Inputs and weights are
therefore rotated alike first, in blocks of channels, which spreads those values and leaves the product unchanged.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK_SIZE = 32
# Without VNNI instructions, oneDNN sums pairs of products in 16 bits, which would saturate for larger weights.
# The limit applies on every CPU, so that a calibration holds on all of them.
_MAX_WEIGHT = 63
_MAX_INPUT = 127
_ZERO_POINT = 128
_MIN_MAGNITUDE = 1e-12


class QuantisedWeight(NamedTuple):
    """A weight matrix in oneDNN's layout, with the scale and the zero point of each output channel."""

    values: Tensor
    scales: Tensor
    zero_points: Tensor


def quantise_weight(weight: Tensor) -> QuantisedWeight:
    """Quantise a float32 `weight` [outputs, inputs], whose input count is a multiple of `BLOCK_SIZE`."""
    rotated, scales = _rotate_and_measure(weight.detach(), _MAX_WEIGHT)
    values = torch.ops.onednn.qlinear_prepack(rotated.div_(scales).round_().to(torch.int8), None)
    return QuantisedWeight(values, scales[:, 0], torch.zeros(len(weight), dtype=torch.int64))


def apply_int8_linear(inputs: Tensor, weight: QuantisedWeight, bias: Tensor | None) -> Tensor:
    """Return an approximation of `F.linear` for float32 `inputs` [..., C], without gradients."""
    rotated, scales = _rotate_and_measure(inputs.reshape(-1, inputs.shape[-1]), _MAX_INPUT)
    # The conversion truncates, so adding one half rounds to the nearest.
    codes = torch.addcdiv(torch.tensor(_ZERO_POINT + 0.5), rotated, scales, out=rotated).to(torch.uint8)
    products = torch.ops.onednn.qlinear_pointwise(
        codes, 1.0, _ZERO_POINT, *weight, None, 1.0, 0, torch.float32, "none", [], ""
    )
    outputs = (
        products.mul_(scales)
        if bias is None
        else torch.addcmul(bias.detach(), products, scales, out=products)
    )
    return outputs.view(*inputs.shape[:-1], -1)


def _rotate_and_measure(rows: Tensor, max_code: int) -> tuple[Tensor, Tensor]:
    """Return the rotated `rows` [N, C], and the scales [N, 1] that map each row's largest magnitude to `max_code`."""
    rotated = (rows.reshape(-1, BLOCK_SIZE) @ _create_rotation()).view(rows.shape)
    magnitudes = torch.maximum(rotated.amax(1, keepdim=True), -rotated.amin(1, keepdim=True))
    return rotated, magnitudes.clamp_(min=_MIN_MAGNITUDE) / max_code


@cache
def _create_rotation() -> Tensor:
    """Return the orthonormal Hadamard matrix of `BLOCK_SIZE`."""
    matrix = torch.ones(1, 1)
    while len(matrix) < BLOCK_SIZE:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / BLOCK_SIZE**0.5
