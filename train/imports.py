"""Opens the members passed to `calibrate`, and infers the output type of each."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import copy_files
from sigmadepth.data.pairs import PairList
from sigmadepth.ensemble.alignment import Space
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.members import Member, Prediction
from sigmadepth.ensemble.sources import (
    CheckpointMember,
    EnsembleMember,
    ExternalMember,
    compute_lower_quartile,
    convert_to_prediction,
)
from sigmadepth.evaluate.seen import load_known_split
from sigmadepth.infer.external import create_source
from sigmadepth.infer.files.prediction_directory import PredictionDirectory
from sigmadepth.models.checkpoint import UnknownOutputError
from sigmadepth.models.pretrained import OutputType
from sigmadepth.store.locate import HUB_PREFIX, contains_model, locate_model
from sigmadepth.store.members import ExternalRecord, RunRecord
from sigmadepth.store.networks import load_ensemble
from sigmadepth.store.run import Run
from sigmadepth.store.tensors import compute_digest, save_weights
from sigmadepth.train.caches.cache import TensorCache
from sigmadepth.train.caches.embeddings import subsample_indices
from sigmadepth.train.job import Job
from sigmadepth.train.stages.imported import (
    MemberErrorStatistics,
    cache_raw_predictions,
    is_inverse_depth,
    load_checkpoint_member,
    measure_errors,
)

log = logging.getLogger(__name__)

# A member is relative if its per-image scale error exceeds this threshold and this multiple of its shape error.
_MAX_METRIC_SCALE_ERROR = 0.2
_MAX_SCALE_TO_SHAPE_RATIO = 1.5
# It is also relative if a per-image shift, in addition to a scale, reduces its error by this factor.
_MIN_SHIFT_GAIN = 2.5
# The output type is inferred from this many frames.
_PROBE_FRAME_COUNT = 16


@dataclass(eq=False)
class MemberImport:
    """A member that is being imported into a run.

    `output` is its declared output type. `arrays` has the precomputed predictions that it needs, indexed by member name
    and then by frame index.
    """

    member: Member
    record: Any
    output: OutputType | None = None
    run: Run | None = None
    arrays: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    # The calibration of `run`, if the new run keeps it.
    inherited: Calibration | None = None
    errors: MemberErrorStatistics = field(init=False)
    _prediction_cache: TensorCache = field(init=False)

    def list_seen_signatures(self, pairs: PairList) -> list[bytes]:
        """Return the signatures of the images that a run was trained or calibrated on, where they are known."""
        if self.run is None or (split := load_known_split(self.run, pairs)) is None:
            return []
        self.record.has_split = True
        return [*split.get_signatures("train"), *split.get_signatures("held_out")]

    def measure_member(self, job: Job, token: str) -> None:
        """Run the member on the job's frames, and fit its output type and variance model."""
        member = self.member
        record = self.record
        if record.list_external_members():
            record.digest = compute_digest(token, record.name)

        def get_array_predictions(index: int) -> dict[str, Prediction]:
            return {
                name: convert_to_prediction(maps[job.order[index]], name)
                for name, maps in self.arrays.items()
            }

        self._prediction_cache = cache_raw_predictions(job, member, record.digest, get_array_predictions)
        if isinstance(member, ExternalMember):
            self._infer_output_type(job, member)
        self._fit_variance_model(job)
        if self.output is None and self.errors.scale > max(
            _MAX_METRIC_SCALE_ERROR, _MAX_SCALE_TO_SHAPE_RATIO * self.errors.shape
        ):
            self.make_relative(job)
        if isinstance(member, ExternalMember):
            depths = [
                compute_lower_quartile(
                    member.convert_to_depth(Prediction(**self._prediction_cache[index])).depth
                )
                for index in job.held_out
            ]
            record.depth_range = (min(depths), max(depths))

    def make_relative(self, job: Job) -> None:
        self.member.relative = True
        self._fit_variance_model(job)

    def save_member(self, run: Run, index: int) -> None:
        if isinstance(self.member, CheckpointMember):
            save_weights(self.member.checkpoint, run.get_weights_path(f"checkpoint{index}"))
        elif self.run is not None:
            self.run.verify_weights()  # it may have been replaced since it was measured
            nested_run = run.get_nested_run(self.record, index)
            copy_files(
                {
                    self.run.get_weights_path(stem): nested_run.get_weights_path(stem)
                    for stem in nested_run.manifest.list_network_stems()
                }
            )

    def _infer_output_type(self, job: Job, member: ExternalMember) -> None:
        """Infer from the frames whether the member predicts inverse depth, and whether it has an unknown shift."""
        name = member.name
        probe_indices = subsample_indices(job.held_out, _PROBE_FRAME_COUNT)
        is_inverse = is_inverse_depth(job, self._prediction_cache)
        if self.output is None and len(job.held_out) == 1:
            raise InputError(
                f"Cannot infer from one frame whether '{name}' is metric. Set output (--output {name}=KIND)."
            )
        if is_inverse is None:
            log.warning(
                "'%s' correlates weakly with the ground truth. Check that its predictions match the frames.",
                name,
            )
        elif self.output is not None and is_inverse != (self.output == "inverse"):
            trend = "decrease" if is_inverse else "increase"
            raise InputError(
                f"member '{name}': output is {self.output}, but its values {trend} with distance"
            )
        member.has_sigma = self.record.has_sigma = "variance" in self._prediction_cache[probe_indices[0]]
        member.inverse = self.record.inverse = self.output == "inverse" or bool(is_inverse)
        if member.inverse or self.output == "metres":
            member.relative = member.inverse
            return
        shape_errors: dict[Any, float] = {}
        member.relative = True
        for member.space in get_args(Space):
            shape_errors[member.space] = measure_errors(
                job, member, self._prediction_cache, probe_indices
            ).shape
        # A pure scale fits all three spaces, so prefer "inverse", which assumes the least.
        best_space = min(
            shape_errors, key=lambda space: shape_errors[space] * (1 if space == "inverse" else 1.2)
        )
        member.relative = False
        member.space = "inverse"
        unaligned_error = measure_errors(job, member, self._prediction_cache, probe_indices).shape
        maxima = {
            float(self._prediction_cache[index]["depth"].nan_to_num(0, 0, 0).max()) for index in probe_indices
        }
        is_normalised = len(probe_indices) > 2 and len(maxima) == 1 and maxima <= {1.0, 255.0, 65535.0}
        if (
            self.output == "relative"
            or is_normalised
            or unaligned_error > _MIN_SHIFT_GAIN * shape_errors[best_space] + 0.01
        ):
            member.relative = True
            member.space = best_space
        self.record.space = member.space

    def _fit_variance_model(self, job: Job) -> None:
        self.errors = measure_errors(job, self.member, self._prediction_cache)
        self.member.variance_model = self.record.variance_model = self.errors.variance_model
        self.record.relative = self.member.relative


def open_imports(
    members: Mapping[str, Any] | Sequence[str | Path],
    pairs: PairList,
    output: Mapping[str, OutputType] | OutputType | None,
) -> list[MemberImport]:
    """Open each member. A member named like an external member of a run in `members` is passed to that run."""
    members_by_name = dict(members) if isinstance(members, Mapping) else parse_members(members)
    if not members_by_name or not all(isinstance(name, str) and name for name in members_by_name):
        raise InputError("members must not be empty, and each name must be a non-empty string")
    models = {name: locate_model(model) for name, model in members_by_name.items() if _is_stored_model(model)}
    runs = [run for run in models.values() if isinstance(run, Run)]
    outputs = _parse_outputs(output, list(members_by_name), has_checkpoint=len(runs) < len(models))
    external = {name: model for name, model in members_by_name.items() if name not in models}
    arrays = {
        name: _convert_to_arrays(name, model, len(pairs))
        for name, model in external.items()
        if not _is_source(model)
    }
    sources = {
        name: create_source(name, model, pairs) for name, model in external.items() if name not in arrays
    }
    nested_names = {record.name for run in runs for record in run.manifest.list_external_members()}
    imports = []
    for name in members_by_name:
        stored_model = models.get(name)
        output_type = outputs.get(name)
        if isinstance(stored_model, Run):
            imports.append(_import_run(name, stored_model, sources, output_type))
            imports[-1].arrays = {
                array_name: maps for array_name, maps in arrays.items() if array_name in nested_names
            }
        elif stored_model is not None:
            try:
                member, record = load_checkpoint_member(name, stored_model, output_type)
            except UnknownOutputError:
                if "" not in outputs:
                    raise
                member, record = load_checkpoint_member(name, stored_model, outputs[""])
            imports.append(MemberImport(member, record, member.checkpoint.output))
        elif name not in nested_names:
            source = sources.get(name)
            external_record = ExternalRecord(name=name)
            if isinstance(source, PredictionDirectory) and source.has_relative_depth:
                output_type = output_type or "relative"
            member_arrays = {name: arrays[name]} if name in arrays else {}
            imports.append(
                MemberImport(
                    external_record.create_member(source), external_record, output_type, arrays=member_arrays
                )
            )
    return imports


def _parse_outputs(
    output: Mapping[str, OutputType] | OutputType | None, names: list[str], has_checkpoint: bool
) -> dict[str, OutputType]:
    """Return the declared output types by member name. The key "" is the default for checkpoints that declare none."""
    outputs = dict(output) if isinstance(output, Mapping) else {"": output} if output else {}
    for name, output_type in outputs.items():
        if name not in ("", *names):
            raise InputError(f"output (--output) is set for '{name}', but the members are {', '.join(names)}")
        if output_type not in get_args(OutputType):
            raise InputError(
                f"output (--output) must be metres, relative or inverse, but got '{output_type}'"
            )
    if "" in outputs and not has_checkpoint:
        if len(names) > 1:
            raise InputError(
                f"output must name the member that predicts {outputs['']}, as in --output {names[-1]}={outputs['']}"
            )
        return {names[0]: outputs[""]}
    return outputs


def parse_members(members: Sequence[str | Path]) -> dict[str, Any]:
    """Parse members in command-line syntax: NAME=MODEL, or a model named after its last path component."""
    members_by_name: dict[str, Any] = {}
    for member in [members] if isinstance(members, str | Path) else members:
        if not isinstance(member, str | Path):
            raise InputError("members must be a dict by name if it contains functions or arrays")
        name, _, model = str(member).partition("=")
        if not model or isinstance(member, Path) or Path(member).exists():
            name = Path(member).resolve().name
            model = member  # type: ignore[assignment]
            if not _is_stored_model(model):
                raise InputError(
                    f"{model} is neither a run nor a checkpoint. For a directory of predictions, write NAME={model}"
                )
        elif not model.startswith(HUB_PREFIX):
            model = Path(model)  # type: ignore[assignment]  # a mistyped directory must not be sent to the Hub
        if not name or name in members_by_name:
            raise InputError(f"{member}: each member needs a unique name. Write NAME={model}")
        members_by_name[name] = model
    return members_by_name


def _is_stored_model(model: Any) -> bool:
    """Return whether `model` is a run or checkpoint, local or on the Hub, rather than a source of predictions."""
    if not isinstance(model, str | Path):
        return False
    directory = Path(model).expanduser()
    return not directory.is_dir() or contains_model(directory)


def _import_run(name: str, run: Run, sources: dict[str, Any], output: OutputType | None) -> MemberImport:
    member = EnsembleMember(name, load_ensemble(run, sources), relative=output in ("relative", "inverse"))
    # Copy only the records that prediction needs.
    manifest = run.manifest.model_copy(
        update={"rooms": None, "distilled": None, "detectors": {}, "default_detector": None, "digests": {}}
    )
    record = RunRecord(
        name=name, config=run.config, manifest=manifest, digest=compute_digest(member, manifest)
    )
    return MemberImport(member, record, "relative" if member.relative else "metres", run)


def _is_source(model: Any) -> bool:
    return callable(model) or isinstance(model, str | Path)


def _convert_to_arrays(name: str, model: Any, frame_count: int) -> Sequence[Any]:
    if isinstance(model, tuple) and len(model) == 2 and all(getattr(part, "ndim", 0) > 2 for part in model):
        model = list(zip(*model, strict=False))  # stacks of depths and of sigmas
    if isinstance(model, Mapping) or not hasattr(model, "__len__") or len(model) != frame_count:
        raise InputError(
            f"'{name}' must be a model, or a sequence with a prediction for each of the {frame_count} frames"
        )
    return model
