"""Predicts depth and its uncertainty for images."""

import logging
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, groupby
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack, overload

import numpy as np
import torch
from torch import Tensor

from sigmadepth.common.errors import InputError
from sigmadepth.common.precision import autocast, get_inference_batch_size, uses_bfloat16, uses_int8
from sigmadepth.common.settings import Precision
from sigmadepth.common.startup import pause_garbage_collector
from sigmadepth.common.threads import CORE_COUNT, DEFAULT_WORKER_COUNT
from sigmadepth.data.cameras.intrinsics import Intrinsics, parse_camera
from sigmadepth.data.depth.units import Encoding, validate_depth_scale
from sigmadepth.data.formats.video import is_video, validate_projection
from sigmadepth.data.points.measurements import MeasuredPoints, load_measurements
from sigmadepth.ensemble.lens import Lens
from sigmadepth.ensemble.members import Images, Photo, Prediction
from sigmadepth.ensemble.meta import Fused
from sigmadepth.ensemble.model import Ensemble, EnsembleOutput
from sigmadepth.ensemble.sources import cast_encoders_to_bfloat16, convert_to_prediction
from sigmadepth.infer.external import ExternalModels, create_external_sources, validate_external_names
from sigmadepth.infer.frames import Frame, FrameSource, open_frames
from sigmadepth.infer.graphs import GraphCache, can_capture_graph
from sigmadepth.infer.inputs import (
    ImageInput,
    PreparedImage,
    get_min_decode_side,
    is_batch,
    load_into_memory,
    prepare_input,
    read_camera,
)
from sigmadepth.infer.measured import apply_measurements, split_measurements
from sigmadepth.infer.reduced_decoding import estimate_decoding_bytes
from sigmadepth.infer.result import Result
from sigmadepth.infer.stream import stream_results
from sigmadepth.infer.untrained import RELATIVE_MODEL, build_checkpoint_ensemble, build_relative_ensemble
from sigmadepth.models.pretrained import OutputType
from sigmadepth.ood.detector_set import DetectorSet, get_required_member_indices
from sigmadepth.store.locate import locate_model
from sigmadepth.store.manifest import Manifest
from sigmadepth.store.networks import load_distilled, load_ensemble
from sigmadepth.store.run import Run

log = logging.getLogger(__name__)

type Device = str | torch.device | None
type Size = tuple[int, int]


class CallOptions(TypedDict, total=False):
    predictions: Mapping[str, Any] | None
    points: Any
    sensor_depth: Any
    sensor_noise: Any
    depth_scale: float | None
    fov: float | None
    intrinsics: Any


class Predictor:
    """Predicts depth for an image, a list or a batch of images, or the frames of a video.

    An array's channels are RGB or RGBA. OpenCV's are BGR, so pass `cv2.imread(path)[..., ::-1]`.
    Transparent pixels and black bars are excluded from the model's input, and are False in `Result.valid`.

    Example:
        result = Predictor.from_pretrained("my_run")("photo.jpg")
        low, high = result.interval(0.9)
    """

    def __init__(
        self,
        model: Ensemble,
        detector_set: DetectorSet | None = None,
        *,
        manifest: Manifest | None = None,
        device: Device = None,
        precision: Precision = "auto",
    ) -> None:
        self.device = _resolve_device(device)
        if uses_int8(self.device, precision) and manifest is not None and not manifest.int8:
            raise InputError(
                "precision is int8, but this run's intervals were not calibrated in it. Repeat its `train` command "
                "with `runtime: {precision: int8}` in the config, or its `calibrate` command with --precision int8."
            )
        self.model = model.to(self.device).eval().requires_grad_(False)
        self.model.to(memory_format=torch.channels_last)
        if uses_bfloat16(self.device, precision):
            cast_encoders_to_bfloat16(model)
        self.detector_set = detector_set and detector_set.to(self.device)
        self.is_relative = model.relative
        self.calibration = model.calibration
        self.manifest = manifest
        self.precision = precision
        self.batch_size = get_inference_batch_size(self.device)
        self.min_decode_side = get_min_decode_side(model)
        self.uses_all_cores = self.device.type == "cpu" and torch.get_num_threads() >= CORE_COUNT
        self._has_warned_of_lens = False
        self._graphs = None
        if self.device.type == "cuda" and can_capture_graph(model, detector_set):
            self._graphs = GraphCache(model, *filter(None, [detector_set]))

    @classmethod
    @pause_garbage_collector()
    def from_pretrained(
        cls,
        run: str | Path,
        device: Device = None,
        *,
        distilled: bool = False,
        precision: Precision | None = None,
        members: ExternalModels | None = None,
        output: OutputType | None = None,
        views: bool = True,
    ) -> Self:
        """Load a run or a depth checkpoint of transformers, from a directory or the Hugging Face Hub.

        Args:
            run: A run directory, a checkpoint directory or a Hub id.
            device: The device to predict on. The default is CUDA if it is available, or else the CPU.
            distilled: Use the run's single distilled model.
            precision: "auto", "float32", "bfloat16" or "int8". The default is the run's setting, or "auto" for
                a checkpoint. A run must have been calibrated in int8 to use it.
            members: A function or a directory of predictions for each of the run's external members, by name.
            output: The output type of a checkpoint ("metres", "relative" or "inverse"), if its config omits it.
            views: Also run a checkpoint on each photo's mirror image. The difference is its sigma, which is
                not calibrated. Without this second pass the depth is the same, and sigma is 0.
        """
        location = locate_model(run)
        if not isinstance(location, Run):
            if distilled:
                raise InputError(f"{run} is a checkpoint, and only a run can have a distilled model")
            validate_external_names(None, members or {})
            return cls(
                build_checkpoint_ensemble(location, output, views),
                device=device,
                precision=precision or "auto",
            )
        if output is not None:
            raise InputError(f"{run} is a run, and output (--output) applies only to a checkpoint")
        sources = create_external_sources(location, members)
        # The detector reads the base's features, which the distilled model does not compute.
        detector_names = (
            []
            if distilled or not location.manifest.default_detector
            else [location.manifest.default_detector]
        )
        device = _resolve_device(device)
        precision = precision or location.config.runtime.precision
        bfloat16 = uses_bfloat16(device, precision)
        if distilled:
            model = load_distilled(location, bfloat16=bfloat16)
        else:
            detector_members = get_required_member_indices(location, detector_names) if detector_names else ()
            model = load_ensemble(location, sources, extra_indices=detector_members, bfloat16=bfloat16)
        return cls(
            model,
            DetectorSet(location, model.members, detector_names) if detector_names else None,
            manifest=location.manifest,
            device=device,
            precision=precision,
        )

    @classmethod
    @pause_garbage_collector()
    def relative(
        cls,
        model: str = RELATIVE_MODEL,
        device: Device = None,
        *,
        views: bool = True,
        precision: Precision = "auto",
    ) -> Self:
        """Create a relative depth predictor that averages a plain, a mirrored and a rescaled pass of a checkpoint.

        Args:
            model: The Hub id or directory of a DPT or Depth Anything checkpoint.
            device: The device to predict on. The default is CUDA if it is available, or else the CPU.
            views: Run all three passes. Sigma is their standard deviation, and is not calibrated. If False,
                there is one pass, and sigma is 0.
            precision: "auto", "float32", "bfloat16" or "int8".
        """
        return cls(build_relative_ensemble(model, views), device=device, precision=precision)

    def compile(self) -> Self:
        """Compile the model, with CUDA graphs on a GPU. The first call at each batch size is then slow."""
        if uses_int8(self.device, self.precision):
            raise InputError("A predictor whose precision is int8 cannot be compiled")
        # Sharpening is excluded, since it would be recompiled for each photo size.
        self.model.fuse_members = torch.compile(  # type: ignore[method-assign]
            partial(Ensemble.fuse_members, self.model), mode="reduce-overhead", dynamic=False
        )
        self._graphs = None
        return self

    @overload
    def __call__(
        self, images: list[Any] | tuple[Any, ...], **options: Unpack[CallOptions]
    ) -> list[Result]: ...
    @overload
    def __call__(self, images: ImageInput, **options: Unpack[CallOptions]) -> Result: ...
    def __call__(
        self,
        images: Any,
        *,
        predictions: Mapping[str, Any] | None = None,
        points: Any = None,
        sensor_depth: Any = None,
        sensor_noise: Any = None,
        depth_scale: float | None = None,
        fov: float | None = None,
        intrinsics: Any = None,
    ) -> Result | list[Result]:
        """Predict for one image, or for a list or a batch. Then `points` and `sensor_depth` are lists too.

        Args:
            images: A path, encoded bytes, a binary file object, a PIL image, or an array or tensor [H, W, C] or
                [C, H, W] in RGB or RGBA order (not BGR), with integers or with floats from 0 to 1. A list of
                these, or an array or tensor with a leading batch axis, gives a list of results.
            predictions: The maps of the run's external members for the images, by name.
            points: Measured distances [N, 3] as x and y in pixels of the upright photo, and depth in metres.
                They correct the depth and reduce its sigma. This may also be the path of a file.
            sensor_depth: A measured map [h, w] of any size over the same view, with 0 where there is no value.
            sensor_noise: The measurements' standard deviation as a fraction of depth, such as 0.01.
            depth_scale: The units per metre of measurements that are not in metres, such as 1000.
            fov: The horizontal field of view of every image, in degrees. It sets the metric scale of DepthPro
                and of a run that knows its own camera. The default is each photo's EXIF focal length.
            intrinsics: Instead of `fov`: (fx, fy, cx, cy) in pixels, a camera matrix, or a calibration file.
        """
        camera = parse_camera(fov, intrinsics)
        if points is None and sensor_depth is None and not (sensor_noise is None and depth_scale is None):
            raise InputError(
                "sensor_noise and depth_scale describe points or sensor_depth, and neither is given"
            )
        encoding = Encoding(None if depth_scale is None else validate_depth_scale(depth_scale))
        predictions = predictions or {}
        is_list = isinstance(images, list | tuple) or is_batch(images)
        if is_list:
            measurements = split_measurements(len(images), points, sensor_depth, sensor_noise)
        else:
            images = [images]
            predictions = {name: [maps] for name, maps in predictions.items()}
            measurements = [(points, sensor_depth, sensor_noise)]
        images = list(map(load_into_memory, images))  # a file object can be read only once
        validate_external_names(self.manifest, predictions)
        for name, maps in predictions.items():
            if len(maps) != len(images):
                raise InputError(
                    f"predictions['{name}']: expected {len(images)} maps, one for each image, but got {len(maps)}"
                )

        validated_points: dict[int, MeasuredPoints | None] = {}

        def read_input(index: int) -> PreparedImage:
            image = images[index]
            prepared = self.prepare_image(
                image, {name: convert_to_prediction(maps[index], name) for name, maps in predictions.items()}
            )
            path = prepared.path
            try:
                validated_points[index] = load_measurements(
                    prepared.size, *measurements[index], encoding, path
                )
            except InputError as error:
                if len(images) == 1:
                    raise
                raise InputError(f"{path or f'Image {index}'}: {error}") from error
            return prepared.with_camera(camera and read_camera(image, camera))

        results = list(stream_results(self, range(len(images)), read_input, lambda _, result: result))
        # A worker has one torch thread, so its correction would round differently from `Result.with_points`.
        results = [
            apply_measurements(result, validated_points[index]) for index, result in enumerate(results)
        ]
        return results if is_list else results[0]

    def stream(
        self, source: FrameSource, every: int = 1, *, fov: float | None = None, intrinsics: Any = None
    ) -> Generator[Result, None, None]:
        """Yield a result for each frame of `source`, in order, with its `frame_index` and `timestamp`.

        Memory is bounded, since only `max_pending_count` frames are read in advance of the model.

        Args:
            source: The path of a video, a directory of images or a glob pattern, or an iterable of the images
                or batches that a call accepts.
            every: Predict only every Nth frame. `frame_index` still counts all frames.
            fov: The horizontal field of view of every frame, in degrees.
            intrinsics: Instead of `fov`: (fx, fy, cx, cy) in pixels, a camera matrix, or a calibration file.

        Example:
            for result in predictor.stream("walk.mp4", every=5, fov=65):
                print(result.frame_index, result.timestamp, result.depth.min())
        """
        camera = parse_camera(fov, intrinsics)
        if camera is not None and is_video(source):
            validate_projection(Path(str(source)).expanduser())

        def read_frame(frame: Frame) -> PreparedImage:
            try:
                prepared = self.prepare_image(frame.image)
                return prepared.with_camera(camera and read_camera(frame.image, camera))
            except InputError as error:
                raise InputError(f"Frame {frame.source_index}: {error}") from error

        def label_result(frame: Frame, result: Result) -> Result:
            path = frame.video_path or result.source
            return replace(result, source=path, frame_index=frame.source_index, timestamp=frame.timestamp)

        return stream_results(
            self,
            open_frames(source, every),
            read_frame,
            label_result,
            read_bytes=lambda frame: (
                frame.byte_count or estimate_decoding_bytes(frame.image, self.min_decode_side)
            ),
            items_hold_pixels=True,
        )

    @property
    def max_pending_count(self) -> int:
        """The maximum number of images in each of the queues before and after the model."""
        return 2 * max(self.batch_size, DEFAULT_WORKER_COUNT)

    def prepare_image(
        self, image: ImageInput, predictions: Mapping[str, Prediction] | None = None, name: str = "the image"
    ) -> PreparedImage:
        """Decode and resize `image` for `submit_batch`. This is thread-safe.

        Args:
            image: An input of a call, or a `Photo`.
            predictions: The external members' predictions for the image, by name.
            name: The image's name in error messages, if `image` is bytes.
        """
        return prepare_input(self.model, image, predictions or {}, name)

    @torch.inference_mode()
    def submit_batch(
        self, batch: Sequence[PreparedImage], *, weights: bool = True
    ) -> list[Callable[[], Result]]:
        """Run the model on `batch`, and return a result getter for each image.

        On a GPU this only enqueues the work, and each getter blocks until it is done. Any thread may call a getter.

        Args:
            batch: Images whose `resized` arrays have the same shape.
            weights: Copy the members' weights to the host. If False, the results have no weights.
        """
        sizes = tuple(image.scene_size for image in batch)
        if self.model.members.size is None and len(set(sizes)) > 1:  # its maps have each photo's size
            same_size_groups = (list(group) for _, group in groupby(batch, lambda image: image.scene_size))
            return [
                get_result
                for group in same_size_groups
                for get_result in self.submit_batch(group, weights=weights)
            ]
        on_gpu = self.device.type == "cuda"
        pixels = torch.empty(len(batch), *batch[0].resized.shape, dtype=torch.uint8, pin_memory=on_gpu)
        np.stack([image.resized for image in batch], out=pixels.numpy())
        pixels = pixels.to(self.device, non_blocking=on_gpu)
        cameras = [image.scene_camera for image in batch]
        lenses = list(map(self.model.resolve_lens, sizes, cameras))
        self._warn_of_lenses(cameras, lenses)
        lens_tensor = torch.tensor(lenses, pin_memory=on_gpu).to(self.device, non_blocking=on_gpu)
        # Only sharpening depends on the photos' sizes.
        target_sizes = sizes if self.model.meta.spec.sharpen else ()
        photos = [image.photo for image in batch if image.photo]
        predict = partial(self._predict, sizes=target_sizes, photos=photos, weights=weights)
        if self._graphs is None:
            outputs = predict(pixels, lens_tensor)
        else:
            outputs = self._graphs(
                predict,
                {"pixels": pixels, "lenses": lens_tensor},
                (target_sizes, weights),
                (self.precision, self.model.calibration),
            )
        scores, *maps = (output.contiguous().to("cpu", non_blocking=on_gpu) for output in outputs)
        copy_event = torch.cuda.Event(blocking=True) if on_gpu else None
        if copy_event is not None:
            copy_event.record(torch.cuda.current_stream(self.device))
        rows = [
            group.select_row(row)
            for group in map(Fused._make, batched(maps, len(Fused._fields)))
            for row in range(len(group.depth))
        ]
        return [
            partial(self._build_result, copy_event, fused, score, image._replace(photo=None), lens)
            for fused, score, image, lens in zip(rows, scores, batch, lenses, strict=True)
        ]

    def _warn_of_lenses(self, cameras: Sequence[Intrinsics | None], lenses: Sequence[Lens]) -> None:
        """Log once why a run's depth is not corrected for a photo's lens."""
        if self._has_warned_of_lens or self.manifest is None or self.is_relative:
            return
        has_unknown_lens = not all(lens.is_known for lens in lenses)
        if self.model.uses_camera and has_unknown_lens:
            log.warning(
                "A photo has no known camera and is not from the run's, so its interval is wider. "
                "Pass fov (--fov) or intrinsics (--intrinsics) to correct its depth for its lens."
            )
        elif not self.model.uses_camera and (
            has_unknown_lens or any(camera and camera.source == "argument" for camera in cameras)
        ):
            log.warning(
                "This run does not know its own camera, so it cannot correct depth for another lens. "
                "To upgrade it, repeat its `train` or `calibrate` command with --fov or --intrinsics."
            )
        else:
            return
        self._has_warned_of_lens = True

    def _predict(
        self, pixels: Tensor, lenses: Tensor, sizes: Sequence[Size], photos: Sequence[Photo], weights: bool
    ) -> list[Tensor]:
        """Run all device computation for uint8 `pixels` [B, H, W, 3].

        Returns the OOD scores, and then the fields of `Fused` for each group of consecutive photos of equal size.
        """
        images = Images.from_pixels(pixels.permute(0, 3, 1, 2), photos, sizes, lenses)
        with autocast(self.device, self.precision):
            output = self.model.predict(images)
            outputs = [self.compute_ood_scores(images, output)]
        for depth, noise, disagreement, member_weights, scale_variance in output.final:
            outputs += [depth, noise, disagreement, member_weights if weights else member_weights[:, :0]]
            outputs.append(depth.new_zeros(len(depth)) if scale_variance is None else scale_variance)
        return outputs

    def compute_ood_scores(self, images: Images, output: EnsembleOutput) -> Tensor:
        """Return the detector's score [B] for `images`, from the model's `output`. It is 0 without a detector."""
        if self.detector_set is None:
            return images.resized.new_zeros(len(images.resized))
        (scores,) = self.detector_set(
            self.detector_set.create_inputs(images, output.depths, output.embedding)
        ).values()
        return scores.float()

    def _build_result(
        self, copy_event: Any, fused: Fused, score: Tensor, image: PreparedImage, lens: Lens
    ) -> Result:
        if copy_event is not None:
            copy_event.synchronize()
        # Copy, so that a result references neither its whole batch nor pinned memory.
        fused = fused.map_tensors(lambda maps: torch.from_numpy(maps.numpy().copy()))
        if fused.weights.numel():
            fused = fused._replace(weights=self.model.expand_weights(fused.weights, self.model.names))
        result = Result(fused, image.size, self.model.names, self.calibration, self.is_relative)
        if self.detector_set is not None:
            (threshold,) = self.detector_set.thresholds.values()
            result.ood_score = float(score)
            result.unfamiliar = result.ood_score > threshold
        result.fov_sets_scale = self.model.uses_camera
        result.unknown_lens = not lens.is_known
        if self.model.uses_camera and self.calibration.lens is not None:
            result.assumed_fov = lens.create_intrinsics(image.scene_size).fov
        return replace(
            result, photo=image.thumbnail, region=image.region, camera=image.camera, source=image.path
        )


def _resolve_device(device: Device) -> torch.device:
    try:
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device '{device}' cannot be used: {error}") from error
