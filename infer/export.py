"""ONNX export of a predictor. The file is written only if onnxruntime's outputs match those of `Predictor`."""

import gc
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import onnxruntime
import onnxscript.optimizer
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sigmadepth.common.errors import InputError
from sigmadepth.common.output_files import stage_output_file, validate_output_paths
from sigmadepth.common.progress import show_progress, track_progress
from sigmadepth.common.resize import limit_pixel_count
from sigmadepth.common.startup import pause_garbage_collector
from sigmadepth.data import synthetic
from sigmadepth.data.limits import validate_size
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.members import Photo
from sigmadepth.ensemble.sources import ExternalMember, convert_to_prediction
from sigmadepth.infer.external import validate_external_names
from sigmadepth.infer.module import PredictorModule, validate_outputs
from sigmadepth.infer.onnx_branches import Size, merge_models
from sigmadepth.infer.predictor import Predictor
from sigmadepth.infer.result import Result
from sigmadepth.models.checkpoint import DepthCheckpoint
from sigmadepth.store.locate import locate_model
from sigmadepth.store.manifest import Manifest
from sigmadepth.store.members import ExternalRecord, RunRecord
from sigmadepth.store.run import Run

TOLERANCE = 0.002
_PROBABILITIES = (0.5, 0.8, 0.9, 0.95, 0.99)
_CHECKPOINT_SIZE = (480, 640)
_MIN_SIDE = 8
_MAX_SIZE_COUNT = 16
_MAX_RENDERED_PIXELS = 240 * 320
# The field of view of the second photo of the check, which differs from that of most cameras.
_CHECK_FOV = 40.0


class ExportSummary(NamedTuple):
    input_names: list[str]
    output_names: list[str]
    batch_size: int | None  # None if it is dynamic
    # For each height and width, the largest relative difference from `Predictor` in any output.
    differences: dict[Size, float]


class _ExportedModel(nn.Module):
    """Appends `module` to the networks of its external members."""

    def __init__(self, module: PredictorModule, members: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.module = module
        self.member_names = list(members)
        self.networks = nn.ModuleList(members.values())

    def run_networks(self, image: Tensor) -> dict[str, Tensor]:
        return {name: network(image) for name, network in zip(self.member_names, self.networks, strict=True)}

    def forward(self, image: Tensor, fov: Tensor | None = None) -> tuple[Tensor, ...]:
        return self.module(image, fov, self.run_networks(image))


class _SplitBySlicing(TorchFunctionMode):
    """Replaces a split by the symbolic batch size, as in ZoeDepth, on which onnxscript's optimiser fails."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.split and len(args) == 2 and isinstance(args[1], torch.SymInt):
            tensor, length = args
            axis = (kwargs or {}).get("dim", 0)
            return tuple(
                tensor.narrow(axis, index * length, length) for index in range(tensor.shape[axis] // length)
            )
        return function(*args, **(kwargs or {}))


def validate_export_path(path: Path) -> None:
    """Raise `InputError` if exporting to `path` would replace anything but an unmodified earlier export."""
    if path.suffix != ".onnx":
        raise InputError(f"{path}: expected the suffix .onnx")
    weights_path = path.with_name(f"{path.name}.data")
    validate_output_paths(path, weights_path)
    if weights_path.exists() and not path.exists():
        raise InputError(
            f"{weights_path}: exists, and a renamed model may still read it. Choose another name."
        )


def validate_sizes(sizes: Sequence[Size], batch_size: int | None) -> None:
    if batch_size is not None and batch_size < 1:
        raise InputError(f"batch_size (--batch-size) must be at least 1, but got {batch_size}")
    if len(sizes) > _MAX_SIZE_COUNT:
        raise InputError(f"sizes (--size) may have {_MAX_SIZE_COUNT} entries, but got {len(sizes)}")
    for size in sizes:
        if np.shape(size) != (2,) or min(size) < _MIN_SIDE:
            raise InputError(
                f"each of sizes (--size) must be a height and a width of at least {_MIN_SIDE}, but got {size}"
            )
        validate_size("sizes (--size)", *size)


def validate_model(name: str | Path, *, distilled: bool, sigma_parts: bool, interval: float | None) -> None:
    """Raise `InputError` if the stored model `name` cannot be exported with these options. No weights are loaded."""
    run = locate_model(name)
    calibration = Calibration(scenes=0)
    if isinstance(run, Run):
        student = run.manifest.distilled if distilled else None
        calibration = (student or run.meta).calibration
        _reject_external_members(run.manifest)
    validate_outputs(calibration, sigma_parts, interval)


def export_onnx(
    predictor: Predictor,
    path: str | Path,
    *,
    sizes: Sequence[Size] = (),
    batch_size: int | None = None,
    members: Mapping[str, nn.Module] | None = None,
    sigma_parts: bool = False,
    interval: float | None = None,
) -> ExportSummary:
    """Export `predictor` to ONNX, and compare the file with `predictor` on two photos of each size.

    Args:
        predictor: The predictor to export. Its model is converted to float32 in place.
        path: The `.onnx` file to write. Weights that are too large for one file go to `path.data`.
        sizes: The heights and widths of the photos that the file accepts. The default is that of the run's camera.
        batch_size: The only batch size that the file accepts. By default it accepts any, or 1 with DepthPro.
        members: A network for each external member, by name, which is set to evaluation mode. It takes the `image`
            of `PredictorModule.forward`, and returns an entry of its `predictions`.
        sigma_parts: Add the outputs `shape_sigma` and `scale_sigma`.
        interval: Add the outputs `low` and `high`, the ends of the interval of this probability.
    """
    path = Path(path)
    members = members or {}
    validate_export_path(path)
    validate_sizes(sizes, batch_size)
    validate_external_names(predictor.manifest, members)
    for member in predictor.model.modules():
        if isinstance(member, ExternalMember) and not isinstance(members.get(member.name), nn.Module):
            raise _create_external_error(member.name)
        if isinstance(member, DepthCheckpoint) and not member.supports_dynamic_batch:
            batch_size = batch_size or 1
    module = PredictorModule(predictor, sigma_parts=sigma_parts, interval=interval)
    model = _ExportedModel(module, members).eval()
    reference = Predictor(module.ensemble, module.detector_set, device=predictor.device, precision="float32")
    input_names = ["image", "fov"] if module.ensemble.uses_camera else ["image"]
    sizes = list(
        dict.fromkeys((int(height), int(width)) for height, width in sizes or [_choose_size(predictor)])
    )
    with stage_output_file(path) as temporary_path:
        programs = {
            size: _convert_to_onnx(model, size, batch_size, input_names, predictor.device)
            for size in track_progress(sizes, "Exporting")
        }
        with show_progress("Saving"):
            program = programs[sizes[0]]
            program.model = merge_models({size: program.model for size, program in programs.items()})
            program.model.metadata_props.update(_build_metadata(module, sizes))
            program.save(temporary_path)
            del program, programs
            gc.collect()  # the graphs have reference cycles, and hold copies of the weights
            options = onnxruntime.SessionOptions()
            options.enable_cpu_mem_arena = False
            options.intra_op_num_threads = torch.get_num_threads()
            # Folding the position biases of ZoeDepth's attention takes over 10 GB.
            session = onnxruntime.InferenceSession(
                temporary_path, options, ["CPUExecutionProvider"], disabled_optimizers=["ConstantFolding"]
            )
        differences = {}
        for size in track_progress(sizes, "Checking"):
            errors = _compare_outputs(session, model, reference, size, batch_size or 1, interval)
            differences[size] = float(np.max(list(errors.values())))
            if not differences[size] <= TOLERANCE:
                name = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=np.inf))
                raise InputError(
                    f"{path} was not written: at {size[1]}x{size[0]}, its {name} differs from Predictor's by "
                    f"{errors[name]:.2%}, and the tolerance is {TOLERANCE:.2%}"
                )
    return ExportSummary(input_names, module.output_names, batch_size, differences)


def _reject_external_members(manifest: Manifest) -> None:
    for record in (manifest.members[index] for index in manifest.active):
        if isinstance(record, ExternalRecord):
            raise _create_external_error(record.name)
        if isinstance(record, RunRecord):
            _reject_external_members(record.manifest)


def _create_external_error(name: str) -> InputError:
    return InputError(
        f"Cannot export '{name}', since the run does not store this member. From Python, pass its nn.Module as "
        f"export_onnx(predictor, path, members={{'{name}': network}}), or append PredictorModule to it."
    )


def _choose_size(predictor: Predictor) -> Size:
    """Return the size of the run's most frequent camera, or else its networks' input size."""
    model = predictor.model
    if (lens_model := model.calibration.lens) is None:
        return _CHECKPOINT_SIZE if model.members.size is None else model.image_size
    short_side, long_side = lens_model.cameras[0].sides
    is_portrait = lens_model.seen_ranges[1][1] < 0
    return (long_side, short_side) if is_portrait else (short_side, long_side)


@pause_garbage_collector()  # tracing allocates millions of objects
@torch.no_grad()
def _convert_to_onnx(
    model: _ExportedModel, size: Size, batch_size: int | None, input_names: list[str], device: torch.device
) -> torch.onnx.ONNXProgram:
    row_count = batch_size or 2  # torch.export specialises on 1
    image = torch.zeros(row_count, 3, *size, device=device)
    inputs = (image, image.new_zeros(row_count))[: len(input_names)]
    dynamic_shapes = None if batch_size else tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs)
    with _SplitBySlicing():
        graph = torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes)
    program = torch.onnx.export(
        graph, input_names=input_names, output_names=model.module.output_names, optimize=False, verbose=False
    )
    assert program is not None
    # The default of two iterations takes as long as the tracing, and runtimes optimise the graph again.
    onnxscript.optimizer.optimize(program.model, num_iterations=1)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they contain stack traces with local paths
    for value in (*program.model.graph.inputs, *program.model.graph.outputs):
        assert value.shape is not None
        value.shape = value.shape.copy()
        value.shape[0] = batch_size or "batch"
    return program


def _build_metadata(module: PredictorModule, sizes: Sequence[Size]) -> dict[str, str]:
    metadata = {
        "input": "RGB from 0 to 1, [batch, 3, height, width], at one of `sizes`",
        "sizes": json.dumps([{"height": height, "width": width} for height, width in sizes]),
        "unit": "relative" if module.ensemble.relative else "metres",
    }
    if module.ensemble.uses_camera:
        metadata["fov"] = "horizontal field of view in degrees, [batch]; 0 if it is unknown"
    if module.ood_threshold is not None:
        metadata["ood_threshold"] = json.dumps(module.ood_threshold)
    calibration = module.ensemble.calibration
    if half_widths := {
        p: calibration.get_half_width(p) for p in _PROBABILITIES if calibration.supports_probability(p)
    }:
        metadata["interval"] = "depth * exp(-k * sigma / depth) to depth * exp(k * sigma / depth)"
        metadata["interval_k"] = json.dumps(half_widths)
        if module.sigma_parts:
            for part in ("shape", "scale"):
                metadata[f"{part}_interval_k"] = json.dumps(
                    {p: calibration.get_half_width(p, part) for p in half_widths}
                )
    return metadata


def _render_photos(size: Size) -> Iterator[tuple[np.ndarray, float | None]]:
    """Yield a room with an unknown lens, and a dark, blurred one with another lens, for which sigma is inflated."""
    rng = np.random.default_rng(0)
    pose = synthetic.create_pose(np.array([0.0, -1.5, 0.0]), 0.2, 0.25)
    for is_degraded in (False, True):
        room = synthetic.generate_room("office", rng)
        pixels, _ = synthetic.render_room(room, pose, limit_pixel_count(size, _MAX_RENDERED_PIXELS))
        pixels = cv2.resize(pixels, size[::-1])
        if is_degraded:
            pixels = cv2.GaussianBlur(pixels, (0, 0), math.sqrt(math.prod(size)) / 200) // 4
        # Darker pixels could be taken for black bars.
        yield pixels.clip(min=21), _CHECK_FOV if is_degraded else None


@torch.no_grad()
def _compare_outputs(
    session: onnxruntime.InferenceSession,
    model: _ExportedModel,
    reference: Predictor,
    size: Size,
    batch_size: int,
    interval: float | None,
) -> dict[str, float]:
    """Return each output's largest difference, as a fraction of the expected value."""
    names = model.module.output_names
    errors = []
    for pixels, fov in _render_photos(size):
        image = torch.tensor(pixels).permute(2, 0, 1)[None].contiguous() / 255
        predictions = {
            name: convert_to_prediction(maps, name)
            for name, maps in model.run_networks(image.to(reference.device)).items()
        }
        result = _predict_without_unit_checks(reference, Photo(pixels, predictions=predictions), fov)
        expected = {"relative": result.depth, "relative_sigma": result.sigma}
        if interval is not None:
            expected["low"], expected["high"] = result.interval(interval)
        inputs = {
            "image": image.numpy().repeat(batch_size, 0),
            "fov": np.full(batch_size, fov or 0, np.float32),
        }
        outputs = session.run(names, {entry.name: inputs[entry.name] for entry in session.get_inputs()})
        errors.append(
            [
                _measure_error(output, expected[name] if name in expected else getattr(result, name), result)
                for name, output in zip(names, outputs, strict=True)
            ]
        )
    return dict(zip(names, np.max(errors, 0).tolist(), strict=True))


def _measure_error(actual: np.ndarray, expected: np.ndarray | float, result: Result) -> float:
    # An uncalibrated sigma is a difference of depths, which may be 0.
    min_scale = result.depth if np.ndim(expected) and not result.calibrated else 1e-3
    if result.relative and np.ndim(expected):
        # The rounding error is that of inverse depth, which is nearly 0 at far pixels.
        min_scale = result.depth * np.maximum(result.depth / np.median(result.depth), 1)
    return float(np.max(np.abs(actual - expected) / np.maximum(expected, min_scale)))


def _predict_without_unit_checks(predictor: Predictor, photo: Photo, fov: float | None) -> Result:
    """Rendered rooms may lie outside the depth range that an external member was calibrated on."""
    with ExitStack() as stack:
        stack.enter_context(torch.backends.cudnn.flags(allow_tf32=False))
        for member in predictor.model.modules():
            if isinstance(member, ExternalMember):
                stack.callback(setattr, member, "depth_range", member.depth_range)
                member.depth_range = None
        return predictor(photo, fov=fov)
