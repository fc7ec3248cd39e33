"""The two decoders of a DPT: a new one for a bare backbone, and a depth checkpoint's pretrained one."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sigmadepth.common.resize import resize_bilinear
from sigmadepth.models.depth_net import MIN_DEPTH, DepthEstimate
from sigmadepth.models.precision import run_in_float32

TAP_COUNT = 4
MIN_RELATIVE_VARIANCE = 1e-6
# An untrained variance channel outputs 0, which corresponds to an error of about 20%.
INITIAL_LOG_VARIANCE = -3.0


class DptDecoder(nn.Module):
    """Maps features to two raw channels, which `compute_estimate` converts to depth and variance."""

    log_scale: Tensor
    output: nn.Conv2d
    min_depth = MIN_DEPTH

    def __init__(self, head: str) -> None:
        super().__init__()
        self.head = head
        self.register_buffer("log_scale", torch.zeros(()))

    def _compute_log_depth(self, raw: Tensor) -> Tensor:
        """Convert the first raw channel to log depth, before `log_scale` is added."""
        return raw

    def _apply_output_layer(self, hidden: Tensor) -> Tensor:
        return run_in_float32(self.output, F.relu(hidden))

    def compute_estimate(self, raw: Tensor) -> DepthEstimate:
        raw_depth, raw_variance = raw.float().unbind(1)
        if self.head == "paper":
            return DepthEstimate(F.relu(raw_depth) + MIN_DEPTH, F.softplus(raw_variance) + MIN_DEPTH**2)
        depth = (
            (self._compute_log_depth(raw_depth) + self.log_scale).clamp(math.log(self.min_depth), 12.0).exp()
        )
        relative_variance = (raw_variance + INITIAL_LOG_VARIANCE).clamp(max=6.0).exp() + MIN_RELATIVE_VARIANCE
        return DepthEstimate(depth, relative_variance * depth.square())

    def fit_output_scale(self, raw: Tensor, target: Tensor) -> None:
        """Fit the scale of the untrained output `raw` to the measured depth `target`."""
        valid = target > 0
        if self.head == "log" and valid.any():
            self._fit_depth_mapping(
                resize_bilinear(raw[:, 0].float(), target.shape[-2:])[valid], target[valid].log()
            )
        elif valid.any():
            # The new layer's output can be negative at every pixel, where the ReLU passes no gradient.
            self.output.bias.data[0] += target[valid].mean() - raw[:, 0].float().mean()  # type: ignore[union-attr]

    def _fit_depth_mapping(self, raw: Tensor, log_target: Tensor) -> None:
        self.log_scale.copy_((log_target - self._compute_log_depth(raw)).mean())


class FusionDecoder(DptDecoder):
    """DPT's reassemble and fusion stages. Finer stages have fewer channels, so each costs about the same."""

    def __init__(
        self, channels: list[int], hierarchical: bool, width: int, head: str, dropout: float, outputs: int = 2
    ) -> None:
        super().__init__(head)
        widths = [width // 2, width, 2 * width, 2 * width]
        factors = [1] * TAP_COUNT if hierarchical else [4, 2, 1, 1]
        self.stages = nn.ModuleList(
            _FusionStage(*sizes, dropout)
            for sizes in zip(channels, widths, [*widths[1:], 0], factors, strict=True)
        )
        self.readout = None if hierarchical else nn.Linear(2 * channels[-1], sum(widths))
        self.widths = widths
        self.output = EdgePaddedConv(widths[0], outputs)
        if head == "log":
            zero_parameters(self.output)

    def forward(self, features: list[Tensor]) -> Tensor:
        context: list[Any] = [0.0] * TAP_COUNT
        if self.readout is not None:
            class_tokens = _normalise_channels(features[0][:, :, -2:]).flatten(1)
            context = self.readout(class_tokens)[:, :, None, None].split(self.widths, 1)
        fused: Any = None
        for index in reversed(range(TAP_COUNT)):
            fused = self.stages[index](features[index - TAP_COUNT], context[index], fused)
        return self._apply_output_layer(fused)


class EdgePaddedConv(nn.Conv2d):
    """A 3×3 convolution with replicate padding."""

    def __init__(self, channels: int, outputs: int) -> None:
        super().__init__(channels, outputs, 3, padding=1, padding_mode="replicate")

    def forward(self, maps: Tensor) -> Tensor:
        if not (torch.compiler.is_compiling() and maps.requires_grad):
            return super().forward(maps)
        # The compiled gradient of torch's own padding fails on channels-last maps, whose strides it mispredicts.
        maps = torch.cat([maps[:, :, :1], maps, maps[:, :, -1:]], 2)
        return F.conv2d(torch.cat([maps[..., :1], maps, maps[..., -1:]], 3), self.weight, self.bias)


class _FusionStage(nn.Module):
    def __init__(self, channels: int, width: int, deeper_width: int, factor: int, dropout: float) -> None:
        super().__init__()
        self.reassemble = nn.Sequential(
            nn.Dropout2d(dropout), nn.Conv2d(channels, width * factor**2, 1), nn.PixelShuffle(factor)
        )
        self.narrow = nn.Conv2d(deeper_width, width, 1) if deeper_width else nn.Identity()
        self.residual = nn.Sequential(
            nn.ReLU(), nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)
        )

    def forward(self, tap: Tensor, context: Tensor | float, deeper: Tensor | None) -> Tensor:
        fused = self.reassemble(_normalise_channels(tap)) + context
        if deeper is not None:
            fused = fused + resize_bilinear(self.narrow(deeper), fused.shape[-2:])
        return fused + self.residual(fused)


def zero_parameters(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _normalise_channels(maps: Tensor) -> Tensor:
    return F.layer_norm(maps.permute(0, 2, 3, 1), maps.shape[1:2]).permute(0, 3, 1, 2)


class PretrainedDecoder(DptDecoder):
    """A checkpoint's neck and head, with a second output channel for the variance.

    Checkpoints predict depth or inverse depth in arbitrary units. Log depth is therefore
    `log_scale + power * ln(output + offset)`, and these three buffers are fitted to the data before training.
    """

    power: Tensor
    offset: Tensor

    def __init__(self, model: Any, head: str, dropout: float, *, inverse: bool) -> None:
        super().__init__(head)
        self.neck = model.neck
        self.dropout = nn.Dropout2d(dropout)
        self.tap_is_tokens = [
            self.neck.reassemble_stage is not None
            and index not in (getattr(model.config, "neck_ignore_stages", None) or ())
            for index in range(TAP_COUNT)
        ]
        config = model.config
        # The head's convolutions are found by their order, since transformers may rename them.
        *projection, first, self.after, last = (
            layer for layer in model.head.modules() if isinstance(layer, nn.Conv2d)
        )
        self.before = nn.Sequential(*projection, nn.ReLU(), first) if projection else nn.Sequential(first)
        is_depth_anything = config.model_type == "depth_anything"
        self.patch = config.patch_size if is_depth_anything else 0
        is_bounded = is_depth_anything and config.depth_estimation_type == "metric"
        self.activation = nn.Sigmoid() if is_bounded else nn.ReLU()
        self.output = nn.Conv2d(last.in_channels, 2, 1)
        if head == "log":
            self.output.load_state_dict(
                {
                    name: torch.cat([value, torch.zeros_like(value)])
                    for name, value in last.state_dict().items()
                }
            )
        unit = config.max_depth if is_bounded else 1.0
        self.log_scale.fill_(math.log(unit))
        self.register_buffer("power", torch.tensor(-1.0 if inverse else 1.0))
        self.register_buffer("offset", torch.tensor(1e-2 if inverse else MIN_DEPTH / unit))
        # The store derives the neck's weight names from the model, which needs none of its other submodules.
        for name in dict(model.named_children()).keys() - {"neck"}:
            delattr(model, name)
        self.borrowed_from = {"neck": model}

    def forward(self, features: list[Tensor]) -> Tensor:
        taps = features[-TAP_COUNT:]
        grid = features[-1].shape[-2:]
        class_tokens = list(features[0].squeeze(3).unbind(2)) if any(self.tap_is_tokens) else []
        for index in reversed(range(TAP_COUNT)):
            if self.tap_is_tokens[index]:
                taps[index] = torch.cat([class_tokens.pop()[:, None], taps[index].flatten(2).mT], 1)
        fused = self.before(self.dropout(self.neck(taps, *grid)[-1]))
        size = [side * self.patch for side in grid] if self.patch else [2 * side for side in fused.shape[-2:]]
        fused = F.interpolate(fused, size, mode="bilinear", align_corners=True)
        return self._apply_output_layer(self.after(fused))

    def _compute_log_depth(self, raw: Tensor) -> Tensor:
        return self.power * (self.activation(raw) + self.offset).log()

    def _fit_depth_mapping(self, raw: Tensor, log_target: Tensor) -> None:
        output = self.activation(raw)
        offsets = output.mean().clamp(min=1e-3) * torch.logspace(-3, 1, 17, device=raw.device)
        _, power, offset = min(
            (float((log_target - power * (output + offset).log()).var()), power, float(offset))
            for power in (-1.0, 1.0)
            for offset in offsets
        )
        self.power.fill_(power)
        self.offset.fill_(offset)
        super()._fit_depth_mapping(raw, log_target)
