"""A predictor as an `nn.Module` of tensors, which can be appended to a network, traced and exported."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from sigmadepth.common.errors import InputError
from sigmadepth.common.resize import resize_bilinear
from sigmadepth.data.cameras.intrinsics import FOV_RANGE
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.members import PhotoBatch, Prediction
from sigmadepth.infer.external import validate_external_names
from sigmadepth.infer.predictor import Device, Predictor

log = logging.getLogger(__name__)

type MemberOutput = Tensor | tuple[Tensor, Tensor]


def validate_outputs(calibration: Calibration, sigma_parts: bool, interval: float | None) -> None:
    """Raise `InputError` unless `calibration` supports the optional outputs of `PredictorModule`."""
    if sigma_parts and not calibration.shape_fitted:
        raise InputError(
            "sigma_parts (--sigma-parts) requires calibrated scale and shape sigma, but this model has neither"
        )
    if interval is not None:
        calibration.get_half_width(interval)


class PredictorModule(nn.Module):
    """Computes the maps of `Predictor` in float32, without reading a tensor's values on the host.

    A trace of it is valid for any batch size, at the traced height and width. It does not detect black bars.

    Args:
        predictor: Its model is shared, and converted to float32 in place.
        sigma_parts: Add the outputs `shape_sigma` and `scale_sigma`.
        interval: Add the outputs `low` and `high`, the ends of the interval of this probability.

    Attributes:
        output_names: The name of each output, in order.
        ood_threshold: The `ood_score` above which an image is unfamiliar, or None without a detector.

    Example:
        calibration = PredictorModule.from_pretrained("fused")
        depth, sigma = calibration(images, predictions={"mine": my_network(images)})
    """

    def __init__(
        self, predictor: Predictor, *, sigma_parts: bool = False, interval: float | None = None
    ) -> None:
        super().__init__()
        validate_outputs(predictor.model.calibration, sigma_parts, interval)
        self.ensemble = predictor.model.float()
        self.manifest = predictor.manifest
        self.half_width = None if interval is None else self.ensemble.calibration.get_half_width(interval)
        self.sigma_parts = sigma_parts
        detector_set = predictor.detector_set
        if detector_set is not None and not detector_set.is_traceable:
            log.warning("The run's detector samples random numbers, so there is no output ood_score.")
            detector_set = None
        self.detector_set = detector_set
        self.ood_threshold = None if detector_set is None else next(iter(detector_set.thresholds.values()))
        self.output_names = [
            *(["relative", "relative_sigma"] if self.ensemble.relative else ["depth", "sigma"]),
            *["shape_sigma", "scale_sigma"] * sigma_parts,
            *["low", "high"] * (interval is not None),
            *["ood_score"] * (detector_set is not None),
        ]
        self.eval()

    @classmethod
    def from_pretrained(
        cls,
        run: str | Path,
        device: Device = "cpu",
        *,
        sigma_parts: bool = False,
        interval: float | None = None,
    ) -> Self:
        """Load `run` onto `device`, as `Predictor.from_pretrained` does. The options are those of the class."""
        predictor = Predictor.from_pretrained(run, device, precision="float32")
        return cls(predictor, sigma_parts=sigma_parts, interval=interval)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, for which the calibration was fitted."""
        return super().train(False)

    def forward(
        self,
        image: Tensor,
        fov: Tensor | float | None = None,
        predictions: Mapping[str, MemberOutput] | None = None,
    ) -> tuple[Tensor, ...]:
        """Return the outputs in `output_names`. Maps are [B, H, W], and `scale_sigma` and `ood_score` are [B].

        Args:
            image: RGB photos [B, 3, H, W] as floats from 0 to 1, neither resized nor normalised. They are
                rounded to 8 bits.
            fov: The horizontal field of view in degrees, [B] or one for all. 0 or None means unknown. Any other
                value outside 5 to 170 makes that photo's outputs NaN.
            predictions: The depth [B, h, w] or [B, 1, h, w] of each external member, or a tuple of its depth and
                sigma, by name.
        """
        if image.ndim != 4 or image.shape[1] != 3 or not image.is_floating_point():
            raise InputError(
                f"image: expected floats [B, 3, H, W], but got {image.dtype} {list(image.shape)}"
            )
        validate_external_names(self.manifest, predictions or {})
        fovs = torch.zeros_like(image[:, 0, 0, 0], dtype=torch.float32) + (0 if fov is None else fov)
        is_known = (fovs >= FOV_RANGE[0]) & (fovs <= FOV_RANGE[1])
        batch = PhotoBatch(
            (255 * image.float()).round(),
            fovs.where(is_known, 0),
            {name: _convert_prediction(maps, name, image) for name, maps in (predictions or {}).items()},
        )
        with torch.autocast(image.device.type, enabled=False):
            outputs = self._compute_outputs(batch)
        if fov is None:
            return tuple(outputs)
        # A graph cannot raise an error, and a field of view in radians must not give a plausible depth.
        is_valid = is_known | (fovs == 0)
        return tuple(
            output.where(is_valid if output.ndim == 1 else is_valid[:, None, None], torch.nan)
            for output in outputs
        )

    def _compute_outputs(self, batch: PhotoBatch) -> list[Tensor]:
        calibration = self.ensemble.calibration
        images = self.ensemble.create_images(batch)
        if calibration.lens is not None:
            images.lenses = calibration.lens.resolve_lenses(batch.size, batch.fovs)
        output = self.ensemble.predict(images)
        (fused,) = output.final
        if self.ensemble.relative:  # as `Result` does
            depth = resize_bilinear(fused.depth.reciprocal(), batch.size).reciprocal()
        else:
            depth = resize_bilinear(fused.depth, batch.size)
        sigma = resize_bilinear(fused.sigma, batch.size)
        outputs = [depth, sigma]
        if self.sigma_parts:
            outputs.append(resize_bilinear(calibration.compute_shape_sigma(fused), batch.size))
            outputs.append(calibration.compute_scale_sigma(fused))
        if self.half_width is not None:
            factor = (self.half_width * sigma / depth).exp()
            outputs += [depth / factor, depth * factor]
        if self.detector_set is not None:
            inputs = self.detector_set.create_inputs(images, output.depths, output.embedding)
            outputs += self.detector_set(inputs).values()
        return outputs


def _convert_prediction(output: MemberOutput, name: str, image: Tensor) -> Prediction:
    def convert_maps(maps: Tensor) -> Tensor:
        maps = maps[:, 0] if maps.ndim == 4 and maps.shape[1] == 1 else maps
        if maps.ndim != 3 or maps.shape[0] != image.shape[0]:
            raise InputError(
                f"predictions['{name}']: expected [B, h, w] or [B, 1, h, w] for the image {list(image.shape)}, "
                f"but got {list(maps.shape)}"
            )
        return maps.float()

    if isinstance(output, Tensor):
        return Prediction(convert_maps(output))
    depth, sigma = map(convert_maps, output)
    return Prediction(depth, sigma.square())
