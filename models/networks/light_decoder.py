"""A decoder for the late layers of a vision transformer, which does most of its work on the coarse grid of patches."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sigmadepth.models.depth_net import DepthEstimate
from sigmadepth.models.networks.dpt_decoders import DptDecoder, EdgePaddedConv, zero_parameters
from sigmadepth.models.precision import run_in_float32

# The tapped layers, as fractions of the backbone's layer count. Layers after the last tap are never run.
TAP_LAYER_FRACTIONS = (8 / 12, 9 / 12, 10 / 12, 11 / 12)


class LightDecoder(DptDecoder):
    """Projects the standardised taps to `width` channels, mixes them, and upsamples them by a factor of 4.

    Each upsampling step is initialised as plain interpolation, so the depth has no patch grid artefacts.
    """

    means: Tensor
    inverse_spreads: Tensor
    # It casts each tap itself, so cached features need not be upcast first.
    takes_float16 = True

    def __init__(self, channels: list[int], width: int, head: str, dropout: float, outputs: int = 2) -> None:
        super().__init__(head)
        total_channels = sum(channels)
        middle_channels = max(8, 3 * width // 8)
        fine_channels = max(8, width // 8)
        # The first row is for class tokens, and the second for patches.
        self.register_buffer("means", torch.zeros(2, total_channels))
        self.register_buffer("inverse_spreads", torch.ones(total_channels))
        self.dropout = nn.Dropout2d(dropout)
        self.patches = nn.Linear(total_channels, width, bias=False)
        self.context = nn.Linear(total_channels, width)
        self.position = nn.Linear(2, width)
        self.blocks = nn.Sequential(
            _ResidualBlock(width, 1), _ResidualBlock(width, None), _ResidualBlock(width, 2)
        )
        self.narrow = nn.Linear(width, middle_channels)
        self.subpixels = zero_parameters(nn.Linear(width, 4 * middle_channels))
        self.residual = nn.Sequential(
            nn.Conv2d(middle_channels, middle_channels, 3, padding=1),
            nn.GELU(),
            zero_parameters(nn.Conv2d(middle_channels, middle_channels, 3, padding=1)),
        )
        self.last = nn.Conv2d(middle_channels, fine_channels, 1)
        self.output = EdgePaddedConv(fine_channels, outputs)
        if head == "log":
            zero_parameters(self.output)

    def forward(self, features: list[Tensor]) -> Tensor:
        class_token = _concatenate_class_tokens(features)
        taps = features[1:]
        rows, columns = (torch.linspace(-1, 1, side, device=taps[0].device) for side in taps[0].shape[2:])
        hidden = self.blocks(
            self._project_taps(taps)
            + self.context((class_token - self.means[0]) * self.inverse_spreads)[:, None, None]
            + self.position(torch.stack(torch.meshgrid(rows, columns, indexing="ij"), -1))
        )
        maps = _upsample_bilinear(self.narrow(hidden).permute(0, 3, 1, 2))
        maps = maps + F.pixel_shuffle(self.subpixels(hidden).permute(0, 3, 1, 2), 2)
        return run_in_float32(self.output, _upsample_bilinear(self.last(maps + self.residual(maps))))

    def compute_estimate(self, raw: Tensor) -> DepthEstimate:
        """Convert `raw`. In eval mode, average the variance over one patch to remove patch grid artefacts."""
        if not self.training:
            depth, variance = raw.float().split(1, 1)
            variance = F.avg_pool2d(F.pad(variance, (2,) * 4, "replicate"), 4, 1)
            raw = torch.cat([depth, F.avg_pool2d(variance, 2, 1)], 1)  # the second average centres the first
        return super().compute_estimate(raw)

    def _project_taps(self, taps: list[Tensor]) -> Tensor:
        """Return the projection [B, h, w, width] of the standardised taps.

        The taps are never concatenated, since each pass over them costs a large fraction of the matrix product.
        The layer norm's bias subtracts their means, and the weights are scaled instead of the taps.
        """
        dtype = _get_compute_dtype(taps[0])
        channels = [tap.shape[1] for tap in taps]
        weights = (self.patches.weight * self.inverse_spreads).split(channels, 1)
        shifts = (-self.means[1]).split(channels)
        dropout_masks = None
        if self.dropout.training and self.dropout.p:
            dropout_masks = self.dropout(taps[0].new_ones(taps[0].shape[0], sum(channels), 1, 1, dtype=dtype))
            dropout_masks = dropout_masks.permute(0, 2, 3, 1).split(channels, -1)
        products = []
        for index, tap in enumerate(taps):
            tokens = tap.permute(0, 2, 3, 1)
            tokens = tokens.float() if dtype == torch.float32 else tokens
            shift = shifts[index].to(tokens.dtype)
            # A CPU normalises float16 faster than bfloat16, and converts between them faster by way of float32.
            tokens = F.layer_norm(tokens, tokens.shape[-1:], torch.ones_like(shift), shift).float().to(dtype)
            products.append(
                F.linear(
                    tokens if dropout_masks is None else tokens.mul_(dropout_masks[index]), weights[index]
                ).float()
            )
        return sum(products[1:], products[0])

    def fit_statistics(self, features: list[Tensor]) -> None:
        """Set each channel's mean and standard deviation from `features`. A few channels are large outliers."""
        taps = [_apply_layer_norm(tap.permute(0, 2, 3, 1).float()) for tap in features[1:]]
        class_token = _concatenate_class_tokens(features)
        patches = torch.cat(taps, -1)
        stds, means = torch.std_mean(patches.flatten(0, 2), 0, correction=0)
        self.means.copy_(torch.stack([class_token.mean(0), means]))
        self.inverse_spreads.copy_(1 / (stds + 0.1 * stds.mean() + 1e-3))


class _ResidualBlock(nn.Module):
    """A residual block on [B, h, w, C]: a 3×3 convolution with `dilation`, or an MLP if that is None."""

    def __init__(self, width: int, dilation: int | None) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.first: nn.Module = nn.Linear(width, 2 * width)
        if dilation:
            self.first = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation)
        self.second = zero_parameters(nn.Linear(width if dilation else 2 * width, width))

    def forward(self, maps: Tensor) -> Tensor:
        hidden = self.norm(maps)
        if isinstance(self.first, nn.Conv2d):
            return maps + self.second(F.gelu(self.first(hidden.permute(0, 3, 1, 2))).permute(0, 2, 3, 1))
        return maps + self.second(F.gelu(self.first(hidden)))


def _concatenate_class_tokens(features: list[Tensor]) -> Tensor:
    """Return the concatenated, normalised class tokens of all taps, [B, C]."""
    return _apply_layer_norm(features[0][..., 0].mT.float()).flatten(1)


def _get_compute_dtype(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32


def _apply_layer_norm(tokens: Tensor) -> Tensor:
    return F.layer_norm(tokens, tokens.shape[-1:])


def _upsample_bilinear(maps: Tensor) -> Tensor:
    return F.interpolate(maps, scale_factor=2, mode="bilinear")
