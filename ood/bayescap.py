"""The BayesCap detector.

A small network takes the frozen model's depth map, and predicts a generalised Gaussian distribution around it
with the mean μ, the scale α and the shape β. An image's score is the mean variance of that distribution.
"""

from typing import Any

import torch
from torch import Tensor, nn

from sigmadepth.common.resize import resize_bilinear
from sigmadepth.models.precision import run_in_float32
from sigmadepth.ood.detector import DetectorInput, OodScore, TrainedDetector, compute_mean_score

# The weights of the two loss terms, which the paper calls T1 and T2. The first decays with each epoch.
IDENTITY_WEIGHT = 10.0
LIKELIHOOD_WEIGHT = 1.0
# A relative network's disparity spans 0.01 to 10.
MAX_DISPARITY = 10.0
# The lower bounds of 1/α and β. The paper's ReLU lets both reach 0, where the gradient vanishes and one pixel's
# variance dominates the score. These bound the scale by the depth range, and the variance by 120 α².
MIN_INVERSE_SCALE = 1.0
MIN_SHAPE = 0.5


class BayesCap(TrainedDetector):
    weights = "bayescap"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        width = self.settings.bayescap.width

        def create_conv9x9(in_channels: int, out_channels: int) -> nn.Conv2d:
            return nn.Conv2d(in_channels, out_channels, 9, padding=4)

        def create_conv_norm() -> list[nn.Module]:
            return [nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)]

        def create_positive_head(minimum: float) -> nn.Sequential:
            output_conv = create_conv9x9(width, 1)
            nn.init.ones_(output_conv.bias)  # type: ignore[arg-type]  # a ReLU at 0 has no gradient
            positive = nn.ReLU() if self.settings.bayescap.head == "paper" else _ShiftedSoftplus(minimum)
            return nn.Sequential(
                create_conv9x9(width, width),
                nn.PReLU(),
                create_conv9x9(width, width),
                nn.PReLU(),
                output_conv,
                positive,
            )

        self.stem = nn.Sequential(create_conv9x9(1, width), nn.PReLU())
        self.blocks = nn.ModuleList(
            nn.Sequential(*create_conv_norm(), nn.PReLU(), *create_conv_norm())
            for _ in range(self.settings.bayescap.blocks)
        )
        self.closing = nn.Sequential(*create_conv_norm())
        self.mean = create_conv9x9(width, 1)
        self.inverse_scale = create_positive_head(MIN_INVERSE_SCALE)
        self.shape = create_positive_head(MIN_SHAPE)

    def _normalise_output(self, output: Tensor) -> Tensor:
        return output / (MAX_DISPARITY if self.relative else self.settings.bayescap.max_depth)

    def _predict_distribution(self, inputs: DetectorInput) -> list[Tensor]:
        """Return the frozen model's output, and the distribution's μ, 1/α and β."""
        with torch.no_grad():
            frozen = self._normalise_output(self.get_output(self.network.decode(inputs.features)[0]))
        hidden = stem_output = run_in_float32(self.stem, frozen[:, None])
        for block in self.blocks:
            hidden = hidden + block(hidden)
        hidden = stem_output + self.closing(hidden)
        positive = (run_in_float32(head[-2:], head[:-2](hidden)) for head in (self.inverse_scale, self.shape))
        return [frozen, *(maps[:, 0] for maps in (run_in_float32(self.mean, hidden), *positive))]

    def compute_loss(self, inputs: DetectorInput, target: Tensor, epoch: Tensor) -> Tensor:
        frozen, mean, inverse_scale, shape = (
            resize_bilinear(maps, target.shape[-2:]) for maps in self._predict_distribution(inputs)
        )
        valid = target > 0
        normalised_target = self._normalise_output(
            torch.where(valid, target, 1) ** (-1 if self.relative else 1)
        )
        if self.relative:  # median-scale the target to the relative prediction
            normalised_target = (
                normalised_target
                * torch.where(valid, frozen / normalised_target, torch.nan)
                .flatten(1)
                .nanmedian(1)
                .values.nan_to_num(1)[:, None, None]
            )
        nll = compute_generalised_gaussian_nll(
            (mean - normalised_target).abs(), inverse_scale + 1e-4, shape + 1e-4
        )
        likelihood = ((nll * valid).sum((1, 2)) / valid.sum((1, 2)).clamp(min=1)).mean()
        identity_weight = IDENTITY_WEIGHT * self.settings.bayescap.decay**epoch
        return identity_weight * (mean - frozen).abs().mean() + LIKELIHOOD_WEIGHT * likelihood

    def forward(self, inputs: DetectorInput) -> OodScore:
        _, _, inverse_scale, shape = self._predict_distribution(inputs)
        return compute_mean_score(compute_generalised_gaussian_variance(inverse_scale + 1e-5, shape + 0.01))


class _ShiftedSoftplus(nn.Module):
    def __init__(self, minimum: float) -> None:
        super().__init__()
        self.minimum = minimum

    def forward(self, raw: Tensor) -> Tensor:
        return self.minimum + nn.functional.softplus(raw)


def compute_generalised_gaussian_nll(residual: Tensor, inverse_scale: Tensor, shape: Tensor) -> Tensor:
    """Return the negative log-likelihood (r/α)^β + ln α − ln β + ln Γ(1/β). The first term is clamped to e^7."""
    power = (shape * (inverse_scale * residual).clamp(min=1e-6).log()).clamp(max=7).exp()
    return power - inverse_scale.log() - shape.log() + shape.reciprocal().lgamma()


def compute_generalised_gaussian_variance(inverse_scale: Tensor, shape: Tensor) -> Tensor:
    """Return the variance α² Γ(3/β) / Γ(1/β), computed in log space, since the gamma function overflows."""
    return ((3 / shape).lgamma() - (1 / shape).lgamma() - 2 * inverse_scale.log()).clamp(max=30).exp()
