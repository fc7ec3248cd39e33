"""The meta-model, which weights the members at each pixel and fuses their depths."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from sigmadepth import fusion
from sigmadepth.common.resize import MAX_WORKING_PIXELS, limit_pixel_count, resize_bilinear
from sigmadepth.common.settings import Settings
from sigmadepth.ensemble.sharpening import (
    apply_joint_bilateral_filter,
    extract_detail,
    upsample_with_sharpening,
)
from sigmadepth.models.unet import AttentionUNet

type Rule = Literal[
    "unet", "base", "mean", "inverse_variance", "softmax_precision", "weighted_mean", "two_band"
]
UNetStart = Literal["inverse_variance", "weighted_mean", "two_band"]
# A logit low enough to mask a member regardless of the other terms of its weight.
MASKED_LOGIT = -1e4
_MIN_INITIAL_WEIGHT = 0.01


class MetaSpec(Settings):
    # How weights are computed from logits and variances; see `fusion.fuse`.
    weighting: Literal["scaled", "precision"] = "precision"
    tau: PositiveFloat = 1.0
    # The U-Net's inputs. "paper" is RGB and the base's variance; "members" adds each member's deviation and sigma.
    inputs: Literal["paper", "members"] = "members"
    width: int = Field(default=16, ge=2, multiple_of=2)
    batch_norm: bool = False
    # The downsampling factor of the U-Net's inputs.
    stride: PositiveInt = 2
    # The rule "two_band" weights high and low frequencies separately. This is the standard deviation of the Gaussian
    # low-pass filter, as a fraction of the long side; 0 disables the rule.
    detail: float = Field(default=0.0, ge=0, le=0.1)
    # The edge-sharpening radius as a fraction of the long side. Sharpened depth is upsampled to the photo's size.
    sharpen: float = Field(default=0.0, ge=0, le=0.1)
    # Two settings of the paper's code: min-max normalise each variance map to [1e-8, 1] before weighting, and keep the
    # base's depth wherever its variance is below a threshold.
    rescale_variances: bool = False
    keep_base_below: float = Field(default=0.0, ge=0)


class Fused(NamedTuple):
    """Fused depth [B, H, W], the two components of its variance, and the active members' weights [B, M, H, W].

    `noise` is the weighted mean of the members' variances, and `disagreement` the weighted variance of their depths.
    `scale_variance` [B] is the part of `noise` / depth² that an unfamiliar lens or image quality adds to the scale.
    """

    depth: Tensor
    noise: Tensor
    disagreement: Tensor
    weights: Tensor
    scale_variance: Tensor | None = None

    @classmethod
    def from_single_member(cls, depth: Tensor, variance: Tensor) -> "Fused":
        return cls(depth, variance, torch.zeros_like(depth), torch.ones_like(depth)[:, None])

    @property
    def sigma(self) -> Tensor:
        return (self.noise + self.disagreement).sqrt()

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Fused":
        return Fused._make(None if maps is None else function(maps) for maps in self)

    def select_rows(self, row_slice: slice) -> "Fused":
        return self.map_tensors(lambda maps: maps[row_slice])

    def select_row(self, index: int) -> "Fused":
        return self.map_tensors(lambda maps: maps[index, None])

    def with_depth(self, depth: Tensor) -> "Fused":
        """Return a copy with a new `depth` of any size, preserving the relative sigma and the weights."""
        relative_variances = torch.stack([self.noise, self.disagreement], 1) / self.depth.square()[:, None]
        noise, disagreement = (
            resize_bilinear(relative_variances, depth.shape[-2:]) * depth.square()[:, None]
        ).unbind(1)
        return self._replace(depth=depth, noise=noise, disagreement=disagreement)


class MetaModel(nn.Module):
    """Weight members by a fixed rule, or by the mean logits of one U-Net per cross-fitting fold.

    Under the rule "two_band", or a U-Net initialised from it, each member's high-frequency detail is first replaced
    by the mean detail under `detail_weights`. A sharp member thus contributes its edges without its low-frequency
    error.

    Args:
        spec: The meta-model's settings.
        members: The member count.
        unets: The number of U-Nets to create.
        rule: The fusion rule.
        active: The indices of the members that have a weight; by default, all. The others need not be run.
        unet_start: The fixed rule to which a U-Net learns a residual under "precision" weighting.
    """

    depth_scales: Tensor
    variance_scales: Tensor
    mean_weights: Tensor
    detail_weights: Tensor

    def __init__(
        self,
        spec: MetaSpec,
        members: int,
        unets: int = 1,
        rule: Rule = "unet",
        active: Sequence[int] | None = None,
        unet_start: UNetStart = "inverse_variance",
    ) -> None:
        super().__init__()
        self.spec = spec
        self.rule = rule
        self.active = list(active or range(members))
        self.unet_start = unet_start
        self.unets = nn.ModuleList()
        for _ in range(unets):
            self.add_unet()
        # The scales correct each member's variance on unseen scenes, and the depth of imported members.
        for name in ("depth_scales", "variance_scales", "mean_weights", "detail_weights"):
            self.register_buffer(name, torch.ones(members))

    @property
    def shares_detail(self) -> bool:
        return (self.unet_start if self.rule == "unet" else self.rule) == "two_band"

    def add_unet(self) -> None:
        spec = self.spec
        active_count = len(self.active)
        unet = AttentionUNet(
            4 if spec.inputs == "paper" else 4 + 2 * active_count, active_count, spec.width, spec.batch_norm
        )
        if spec.weighting == "precision":  # zero logits reproduce the rule `unet_start`
            for parameter in unet.final.parameters():
                nn.init.zeros_(parameter)
        self.unets.append(unet)

    def select_members(self, indices: list[int]) -> None:
        """Restrict the inputs to the members at `indices`, which must include all active members."""
        self.active = [indices.index(index) for index in self.active]
        for name, buffer in list(self.named_buffers(recurse=False)):
            setattr(self, name, buffer[indices])

    def apply_scales(self, depths: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
        """Apply each member's fitted factors. The other methods expect the returned maps."""
        factors = (self.depth_scales, self.variance_scales * self.depth_scales.square())
        return depths * factors[0][:, None, None], variances * factors[1][:, None, None]

    def build_fuse_arguments(self, image: Tensor, depths: Tensor, variances: Tensor) -> dict[str, Any]:
        """Return the arguments that `fusion.fuse` and `fusion.meta_loss` share. The logits may be low-resolution."""
        return self._build_arguments(image, self._apply_shared_detail(depths)[0], variances)

    def _apply_shared_detail(
        self, depths: Tensor, details: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the active members' depths, and the variance of their detail in log depth if they share it."""
        depths = self._select_active(depths)
        if not self.shares_detail:
            return depths, None
        details = (
            extract_detail(depths, self.spec.detail) if details is None else self._select_active(details)
        )
        weights = self._select_active(self.detail_weights[None, :, None, None])
        changes = (weights * details).sum(1, keepdim=True) - details
        return depths * changes.exp(), (weights * changes.square()).sum(1)

    def _build_arguments(self, image: Tensor, depths: Tensor, variances: Tensor) -> dict[str, Any]:
        variances = self._select_active(variances)
        spec = self.spec
        mean_weights = self._select_active(self.mean_weights[None])[0]
        if self.rule != "unet":
            logits = compute_fixed_logits(self.rule, variances, mean_weights)
            return {"logits": logits, "depths": depths, "variances": variances, "weighting": "precision"}
        inputs = self._build_unet_inputs(image, depths, variances)
        logits = torch.stack([unet(inputs) for unet in self.unets]).mean(0)
        if self.unet_start != "inverse_variance":
            # A zero initial weight would have no gradient, so every member gets a minimum.
            logits = logits + compute_fixed_logits(
                self.unet_start,
                resize_bilinear(variances, logits.shape[-2:]),
                mean_weights + _MIN_INITIAL_WEIGHT,
            )
        if spec.rescale_variances:
            low = variances.amin((2, 3), keepdim=True)
            high = variances.amax((2, 3), keepdim=True)
            variances = (variances - low) / (high - low).clamp(min=1e-12) + 1e-8
        if spec.keep_base_below:
            is_below_threshold = variances[:, :1] < spec.keep_base_below
            logits = torch.where(
                is_below_threshold,
                compute_fixed_logits("base", variances),
                resize_bilinear(logits, depths.shape[-2:]),
            )
        maps = {"logits": logits, "depths": depths, "variances": variances}
        return maps | {"tau": spec.tau, "weighting": spec.weighting}

    def forward(
        self, image: Tensor, depths: Tensor, variances: Tensor, details: Tensor | None = None
    ) -> Fused:
        """Fuse the maps. Sampled pixels have no neighbours, so they require precomputed `details`."""
        depths, detail_variance = self._apply_shared_detail(depths, details)
        depth, weights, noise, disagreement = fusion.fuse(
            **self._build_arguments(image, depths, variances),
            size=depths.shape[-2:],
            return_weights=True,
            split_variance=True,
        )
        if self.rule == "unet" and self.spec.rescale_variances:
            # The normalised variances determine only the weights.
            noise = (weights * self._select_active(variances)).sum(1)
        if detail_variance is not None:
            disagreement = disagreement + detail_variance * depth.square()
        return Fused(depth, noise, disagreement, weights)

    def sharpen_maps(self, fused: Fused, image: Tensor, photo_size: Sequence[int] | None = None) -> Fused:
        """Return the sharpened maps, upsampled for `photo_size` unless it is None."""
        if not self.spec.sharpen:
            return fused
        size = limit_pixel_count(photo_size, MAX_WORKING_PIXELS) if photo_size else fused.depth.shape[-2:]
        depth = apply_joint_bilateral_filter(fused.depth, image, self.spec.sharpen)
        return fused.with_depth(upsample_with_sharpening(depth, size, self.spec.sharpen))

    def _select_active(self, maps: Tensor) -> Tensor:
        if len(self.active) == maps.shape[1]:
            return maps
        # Indexing with a list would cause a blocking host-to-device copy.
        return torch.stack([maps[:, index] for index in self.active], 1)

    def _build_unet_inputs(self, image: Tensor, depths: Tensor, variances: Tensor) -> Tensor:
        size = [-(-side // self.spec.stride) for side in depths.shape[-2:]]
        image = resize_bilinear(image, size, antialias=True)
        depths = resize_bilinear(depths, size)
        variances = resize_bilinear(variances, size)
        if self.spec.inputs == "paper":
            return torch.cat([image, variances[:, :1]], 1)
        log_depths = depths.log()
        mean_log_depth = log_depths.mean(1, keepdim=True)
        log_sigmas = variances.log() / 2 - log_depths
        # The constants standardise each input to about zero mean and unit variance.
        shape = mean_log_depth - mean_log_depth.mean((2, 3), keepdim=True)
        deviations = (10 * (log_depths - mean_log_depth)).clamp(-5, 5)
        return torch.cat([4 * image - 2, 3 * shape, deviations, 2 * log_sigmas + 4], 1)


def compute_fixed_logits(rule: Rule, variances: Tensor, mean_weights: Tensor | None = None) -> Tensor:
    """Return the logits with which `fusion.fuse(weighting="precision")` follows a fixed rule."""
    if rule == "inverse_variance":
        return torch.zeros_like(variances)
    if rule == "base":
        return torch.cat(
            [torch.zeros_like(variances[:, :1]), torch.full_like(variances[:, 1:], MASKED_LOGIT)], 1
        )
    # This term cancels the kernel's division by the variance.
    uniform_logits = variances.clamp(min=1e-12).log()
    if rule in ("weighted_mean", "two_band") and mean_weights is not None:
        return uniform_logits + mean_weights.log().clamp(min=MASKED_LOGIT)[:, None, None]
    return uniform_logits + variances.reciprocal() if rule == "softmax_precision" else uniform_logits
