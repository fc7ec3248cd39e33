"""Member types: sigmadepth networks, pretrained checkpoints, nested ensembles and external predictions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sigmadepth.common.errors import InputError
from sigmadepth.common.resize import limit_pixel_count, resize_bilinear
from sigmadepth.ensemble.alignment import Space, align_depth
from sigmadepth.ensemble.external_checks import validate_view
from sigmadepth.ensemble.members import Images, Member, Photo, PhotoBatch, Prediction, disable_compilation
from sigmadepth.ensemble.model import Ensemble
from sigmadepth.models.checkpoint import MIN_OUTPUT_FRACTIONS, DepthCheckpoint
from sigmadepth.models.depth_net import DepthNet
from sigmadepth.models.low_precision import convert_to_bfloat16
from sigmadepth.models.transforms import InputTransform

# Returns the prediction for a photo, from a user's function or a directory of files.
type Source = Callable[[Photo], Prediction]

# A prediction outside the calibrated depth range by this factor is assumed to be in another unit.
_UNIT_MISMATCH_FACTOR = 4
# Relative depth is rejected as inverted if its correlation with the base's is below this threshold.
_MIN_BASE_CORRELATION = -0.7
_MAX_MAP_PIXELS = 2_000_000


class NetworkMember(Member):
    """A sigmadepth network. Members with the same `encoder` index and transform share one encoder pass."""

    needs_photos = False

    def __init__(
        self, name: str, network: DepthNet, encoder: int, transform: InputTransform, relative: bool = False
    ) -> None:
        super().__init__(name, relative)
        self.network = network
        self.transform = transform
        self.feature_key = (encoder, transform)

    def forward(self, images: Images) -> Prediction:
        if self.feature_key not in images.features:
            self._encode(images)
        features = images.features[self.feature_key]
        depth, variance = map(self.transform.flip, self.network.decode(features)[0])
        return Prediction(depth, variance, self.network.embed(features))

    def _encode(self, images: Images) -> None:
        """Encode this member's view and, if another member requires it, the mirrored view in the same batch."""
        mirrored_key = (self.feature_key[0], self.transform._replace(mirror=not self.transform.mirror))
        view = self.transform(images.resized)
        if mirrored_key not in images.required_feature_keys or mirrored_key in images.features:
            images.features[self.feature_key] = self.network.encoder(view)
            return
        batched_features = [
            maps.unflatten(0, (2, -1)) for maps in self.network.encoder(torch.cat([view, view.flip(-1)]))
        ]
        for view_index, key in enumerate((self.feature_key, mirrored_key)):
            images.features[key] = [maps[view_index] for maps in batched_features]


class CheckpointMember(Member):
    """A pretrained model of transformers."""

    def __init__(
        self,
        name: str,
        checkpoint: DepthCheckpoint,
        relative: bool = False,
        variance_model: Sequence[float] = (),
    ) -> None:
        super().__init__(name, relative or checkpoint.output != "metres", variance_model)
        self.checkpoint = checkpoint

    @disable_compilation
    def forward(self, images: Images) -> list[Prediction]:
        depths, embeddings = self.checkpoint(
            _to_channels_first(images), [photo.fov for photo in images.photos]
        )
        return [
            Prediction(depth, None, embedding) for depth, embedding in zip(depths, embeddings, strict=True)
        ]

    def predict_photo_batch(self, batch: PhotoBatch, size: Sequence[int] | None) -> Prediction:
        depth, embedding = self.checkpoint.predict_batch(batch.pixels, batch.fovs)
        return self._resize_batch(Prediction(depth, None, embedding), size)


class StandaloneCheckpointMember(CheckpointMember):
    """A checkpoint that is used without a run. Its depth is upsampled as in the transformers pipeline.

    With `mirror_check` it also predicts each photo's mirror image, and half the squared difference in log depth
    is its variance. The depth is always that of the unmirrored pass.
    """

    def __init__(self, name: str, checkpoint: DepthCheckpoint, mirror_check: bool) -> None:
        super().__init__(name, checkpoint)
        self.mirror_check = mirror_check

    @disable_compilation
    def forward(self, images: Images) -> list[Prediction]:
        photos = _to_channels_first(images)
        fovs = [photo.fov for photo in images.photos] * (2 if self.mirror_check else 1)
        maps = self.checkpoint(photos + [photo.flip(-1) for photo in photos if self.mirror_check], fovs).maps
        batches = (
            self._combine_passes(photo.shape[1:], *(depth[None] for depth in maps[index :: len(photos)]))
            for index, photo in enumerate(photos)
        )
        return [batch.map_tensors(lambda part: part[0]) for batch in batches]

    def predict_photo_batch(self, batch: PhotoBatch, size: Sequence[int] | None) -> Prediction:
        pixels, fovs, _ = batch
        if self.mirror_check:
            depth, _ = self.checkpoint.predict_batch(torch.cat([pixels, pixels.flip(-1)]), fovs.repeat(2))
            passes = depth.unflatten(0, (2, -1)).unbind()
        else:
            passes = self.checkpoint.predict_batch(pixels, fovs)[:1]
        return self._resize_batch(self._combine_passes(batch.size, *passes), size)

    def _combine_passes(
        self, photo_size: Sequence[int], unmirrored: Tensor, mirrored: Tensor | None = None
    ) -> Prediction:
        """Return the upsampled prediction, from the depth [B, h, w] of each pass."""
        # `Result` upsamples beyond this size, lazily for each map that is read.
        size = limit_pixel_count(photo_size, _MAX_MAP_PIXELS)
        power = -1 if self.checkpoint.output == "inverse" else 1
        values = unmirrored**power
        # Bicubic interpolation overshoots, which could make depth negative.
        bounds = (values.amin((1, 2), keepdim=True), values.amax((1, 2), keepdim=True))
        depth = F.interpolate(values[:, None], size, mode="bicubic")[:, 0].clamp(*bounds) ** power
        if mirrored is None:
            return Prediction(depth)
        flipped = align_depth(mirrored.flip(-1), unmirrored) if self.relative else mirrored.flip(-1)
        return Prediction(
            depth, resize_bilinear((flipped / unmirrored).log().square() / 2, size) * depth.square()
        )


def _to_channels_first(images: Images) -> list[Tensor]:
    return [
        torch.from_numpy(np.require(photo.pixels, requirements=["C", "W"])).permute(2, 0, 1)
        for photo in images.photos
    ]


class EnsembleMember(Member):
    """A nested run, with its calibrated variance."""

    def __init__(
        self, name: str, ensemble: Ensemble, relative: bool = False, variance_model: Sequence[float] = ()
    ) -> None:
        super().__init__(name, relative or ensemble.relative, variance_model)
        self.ensemble = ensemble

    def forward(self, images: Images) -> Prediction | list[Prediction]:
        if images.photos:
            return self._predict_photos(images)
        size = self.ensemble.get_input_size(images.resized.shape[-2:])
        return self._predict(Images(resize_bilinear(images.resized, size, antialias=True)))

    def predict_photo_batch(self, batch: PhotoBatch, size: Sequence[int] | None) -> Prediction:
        return self._predict(self.ensemble.create_images(batch)).resize_maps(size)

    def _predict(self, images: Images) -> Prediction:
        output = self.ensemble.predict(images)
        (fused,) = output.final
        return Prediction(fused.depth, fused.noise + fused.disagreement, output.embedding)

    @disable_compilation
    def _predict_photos(self, images: Images) -> Prediction | list[Prediction]:
        """Resize the photos as the nested run does, and forward the predictions of its external members."""
        ensemble = self.ensemble
        external_names = {member.name for member in ensemble.modules() if isinstance(member, ExternalMember)}
        batches = []
        depends_on_photo_size = ensemble.members.keep_aspect or ensemble.meta.spec.sharpen > 0
        for _, group in groupby(
            images.photos, lambda photo: depends_on_photo_size and photo.pixels.shape[:2]
        ):
            photos = [_select_predictions(photo, external_names) for photo in group]
            pixels = torch.stack([ensemble.resize_input(photo.pixels) for photo in photos])
            batch = Images.from_pixels(
                pixels.to(images.resized.device),
                photos if ensemble.members.needs_photos else (),
                [photo.pixels.shape[:2] for photo in photos],
            )
            batches.append(self._predict(batch))
        if len(batches) == 1:
            return batches[0]
        return [
            Prediction(batch.depth[row], *(None if part is None else part[row] for part in batch[1:]))
            for batch in batches
            for row in range(len(batch.depth))
        ]


def _select_predictions(photo: Photo, names: set[str]) -> Photo:
    return replace(
        photo, predictions={name: photo.predictions[name] for name in names & set(photo.predictions)}
    )


class ExternalMember(Member):
    """A model that a run cannot store. Its predictions come from `source` or from `Photo.predictions`.

    Args:
        source: Returns the prediction for a photo. If None, predictions must be precomputed.
        inverse: Whether its values are inverse depth.
        has_sigma: Whether it returned a sigma during calibration. Later predictions must match.
        depth_range: The range of `compute_lower_quartile` over the calibration frames.
        space: The space in which relative depth is aligned.
    """

    def __init__(
        self,
        name: str,
        source: Source | None,
        relative: bool = False,
        variance_model: Sequence[float] = (),
        *,
        inverse: bool = False,
        has_sigma: bool | None = None,
        depth_range: tuple[float, float] | None = None,
        space: Space = "inverse",
    ) -> None:
        super().__init__(name, relative or inverse, variance_model)
        # The tuple prevents a user's `nn.Module` from being registered as a submodule, and so moved or saved.
        self._source = (source,)
        self.inverse = inverse
        self.has_sigma = has_sigma
        self.depth_range = depth_range
        self.space = space

    @property
    def source(self) -> Source | None:
        return self._source[0]

    @disable_compilation
    def forward(self, images: Images) -> list[Prediction]:
        # The user's code controls its precision.
        with torch.autocast(images.resized.device.type, enabled=False):
            return [self._validate_prediction(self._get_prediction(photo), photo) for photo in images.photos]

    def has_precomputed(self, images: Images) -> bool:
        return False  # `forward` reads and validates precomputed predictions too

    def _get_prediction(self, photo: Photo) -> Prediction:
        if self.name in photo.predictions:
            return photo.predictions[self.name]
        if self.source is None:
            raise create_missing_source_error(self.name)
        return self.source(photo)

    def _validate_prediction(self, prediction: Prediction, photo: Photo) -> Prediction:
        subject = f"{photo.path or 'A photo'}: the prediction of '{self.name}'"
        if not prediction.depth.isfinite().any() or not prediction.depth.nan_to_num().any():
            raise InputError(f"{subject} has no valid value")
        validate_view(prediction.depth.numpy(force=True), photo.pixels, subject)
        return prediction

    def predict_photo_batch(self, batch: PhotoBatch, size: Sequence[int] | None) -> Prediction:
        if self.name not in batch.predictions:
            raise InputError(f"predictions must contain the maps of the external member '{self.name}'")
        prediction = batch.predictions[self.name]
        valid = self._find_valid_pixels(prediction)
        values = prediction.depth
        # The search for the nearest valid pixel cannot be traced, so a hole takes the mean.
        mean = values.where(valid, 0).sum((1, 2), keepdim=True) / valid.float().sum((1, 2), keepdim=True)
        maximum = values.where(valid, mean).amax((1, 2), keepdim=True)
        filled = values.where(valid, maximum.where(values == torch.inf, mean))
        return self._resize_batch(self._convert_filled(prediction._replace(depth=filled), valid), size)

    @property
    def _is_shifted(self) -> bool:
        """Whether the values have an unknown shift, so that zero and negative ones are valid."""
        return self.inverse or self.space != "inverse"

    def _find_valid_pixels(self, prediction: Prediction) -> Tensor:
        if self.has_sigma not in (None, prediction.variance is not None):
            expected = "a sigma" if self.has_sigma else "no sigma"
            raise InputError(
                f"'{self.name}' was calibrated with {expected}, so each of its predictions needs {expected}"
            )
        values = prediction.depth
        return values.isfinite() if self._is_shifted else values.isfinite() & (values > 0)

    def convert_to_depth(self, prediction: Prediction) -> Prediction:
        values = prediction.depth
        valid = self._find_valid_pixels(prediction)
        if not valid.any():
            raise InputError(f"A prediction of '{self.name}' has no depth above 0")
        if not valid.all():
            from scipy.ndimage import distance_transform_edt  # slow to import

            nearest = distance_transform_edt(~valid.numpy(), return_distances=False, return_indices=True)
            # Positive infinity means beyond the maximum depth, so it is not filled from a neighbour.
            values = torch.where(
                values.isposinf(), values[valid].max(), values[tuple(torch.from_numpy(nearest))]
            )
        if not (self._is_shifted or self.relative):
            self.validate_range(values, _UNIT_MISMATCH_FACTOR, _UNIT_MISMATCH_FACTOR)
        return self._convert_filled(prediction._replace(depth=values), valid)

    def _convert_filled(self, prediction: Prediction, valid: Tensor) -> Prediction:
        """Convert values [..., h, w] to depth. Those that are not `valid` must have been filled."""
        values, variance, embedding, _ = prediction
        if self._is_shifted:
            values = values - values.amin((-2, -1), keepdim=True).clamp(max=0)
            values = values.maximum(
                MIN_OUTPUT_FRACTIONS["inverse"] * values.amax((-2, -1), keepdim=True) + 1e-20
            )
        depth = values.reciprocal() if self.inverse else values
        if variance is not None:
            valid = valid & variance.isfinite()
            variance = (variance / values.square()).where(valid, 0).clamp(max=1e4) * depth.square()
        return Prediction(depth, variance, embedding, (~valid).float())

    def validate_range(self, values: Tensor, near_margin: float, far_margin: float) -> None:
        """Raise an `InputError` if `values` lie outside `depth_range` by more than these factors."""
        depth = compute_lower_quartile(values)
        low, high = self.depth_range or (depth, depth)
        if not low / near_margin < depth < high * far_margin:
            raise InputError(
                f"A prediction of '{self.name}' has a lower quartile of {depth:.3g}, but the calibrated range is "
                f"{low:.3g} to {high:.3g}, so it is probably in another unit"
            )

    @disable_compilation
    def validate_against_base(self, depth: Tensor, base: Tensor) -> None:
        centred_depth, centred_base = (
            maps.log().flatten(1) - maps.log().mean((1, 2))[:, None] for maps in (depth, base)
        )
        if (
            self.depth_range
            and (F.cosine_similarity(centred_depth, centred_base) < _MIN_BASE_CORRELATION).any()
        ):
            kind = "inverse depth" if self.inverse else "depth"
            raise InputError(
                f"'{self.name}' was calibrated as {kind}, but this prediction is ordered the other way: "
                f"its correlation with the base's depth is below {_MIN_BASE_CORRELATION}"
            )


def compute_lower_quartile(depth: Tensor) -> float:
    """Return the lower quartile of `depth`. Unlike the median, it is rarely a sky value."""
    sample = depth.flatten()[:: depth.numel() // 4096 + 1]
    return float(sample.quantile(0.25))


def convert_to_prediction(output: Any, name: str) -> Prediction:
    """Convert an array or tensor [h, w], or a (depth, sigma) pair, from the member `name` to a `Prediction`."""
    if isinstance(output, Prediction):
        return output
    if hasattr(output, "depth") and hasattr(output, "sigma"):  # a `Result`
        output = (output.depth, output.sigma)
    depth, sigma = output if isinstance(output, tuple) and len(output) == 2 else (output, None)
    depth = _convert_to_map(depth, name)
    if sigma is None:
        return Prediction(depth)
    sigma = _convert_to_map(sigma, name, depth.shape)
    if (sigma < 0).any():
        raise InputError(f"'{name}' returned a negative sigma, so it is not a standard deviation")
    return Prediction(depth, sigma.square())


def _convert_to_map(values: Any, name: str, expected_shape: torch.Size | None = None) -> Tensor:
    """Return `values` as float32 [h, w] on the CPU. It always copies, since a model may reuse its output buffer."""
    if torch.is_tensor(values):
        values = values.detach().float().cpu().numpy()
    try:
        array = np.array(values, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"'{name}' must give an array of depth, not a {type(values).__name__}") from error
    result = torch.from_numpy(array).squeeze()
    if result.ndim != 2 or expected_shape not in (None, result.shape):
        raise InputError(
            f"'{name}' must give depth [h, w], or depth and sigma of one shape, not {list(array.shape)}"
        )
    return result


def create_function_source(function: Callable[[np.ndarray], Any], name: str) -> Source:
    """Wrap a user's function of a uint8 image [H, W, 3]. It receives a copy, which it may modify."""

    def predict(photo: Photo) -> Prediction:
        try:
            output = function(photo.pixels.copy())
        except Exception as error:
            error.add_note(
                f"The member '{name}' was called with a uint8 NumPy array {list(photo.pixels.shape)} of RGB."
            )
            raise
        return convert_to_prediction(output, name)

    return predict


def cast_encoders_to_bfloat16(ensemble: Ensemble) -> None:
    """Cast to bfloat16 the weights that autocast would cast on every call. They then require autocast."""
    for module in ensemble.modules():
        if isinstance(module, DepthNet | DepthCheckpoint):
            convert_to_bfloat16(module.get_bfloat16_layers())


def create_missing_source_error(name: str) -> InputError:
    return InputError(
        f"The run does not store its member '{name}'. Pass its predictions with --member {name}=DIRECTORY "
        "(serve cannot take them) or, from "
        f"Python, pass members={{'{name}': function}} when loading or predictions={{'{name}': array}} when predicting."
    )
