"""Saving of a run's networks, and loading of its members and its ensemble."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import wrap_read_errors
from sigmadepth.ensemble.members import Members
from sigmadepth.ensemble.meta import MetaModel, MetaSpec
from sigmadepth.ensemble.model import Ensemble
from sigmadepth.ensemble.sources import (
    Source,
)
from sigmadepth.models.checkpoint import DepthCheckpoint
from sigmadepth.models.depth_net import DepthNet
from sigmadepth.models.low_precision import convert_to_bfloat16
from sigmadepth.models.networks.dpt import Dpt
from sigmadepth.models.plain import build_plain_model
from sigmadepth.models.registry import build_network
from sigmadepth.models.spec import TINY_BACKBONES, NetworkSpec
from sigmadepth.store.locate import resolve_model_name
from sigmadepth.store.members import NetworkRecord, RunRecord
from sigmadepth.store.migrations import migrate_meta_weights
from sigmadepth.store.run import MANIFEST, Run
from sigmadepth.store.tensors import load_tensors, load_weights, save_weights
from sigmadepth.store.weight_names import to_dinov2_checkpoint_names

PARTS = ("encoder", "decoder")
type Sources = Mapping[str, Source]


def create_network(spec: NetworkSpec) -> DepthNet:
    """Build a network with its pretrained weights, if it has any."""
    try:
        if spec.family == "dpt" and spec.backbone not in TINY_BACKBONES:
            return build_network(spec.model_copy(update={"backbone": resolve_model_name(spec.backbone)}))
        return build_network(spec)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot build the {spec.family} network '{spec.backbone}': {error}") from error


def save_network(run: Run, network: DepthNet, record: NetworkRecord, index: int) -> None:
    """Write the parts that the member at `index` owns."""
    for part in PARTS:
        if getattr(record, part) == index:
            save_weights(getattr(network, part), run.get_weights_path(f"{part}{index}"))


def load_network(run: Run, record: NetworkRecord) -> DepthNet:
    """Load a network that can be trained further."""
    return _load_parts(run, record, _build_uninitialised_network(run, record), {})


def _build_uninitialised_network(run: Run, record: NetworkRecord) -> DepthNet:
    from transformers.initialization import no_init_weights

    with wrap_read_errors(run.directory / MANIFEST), no_init_weights():
        return build_network(record.network, record.architecture)


def _build_plain_network(run: Run, record: NetworkRecord) -> DepthNet | None:
    """Build the network without transformers, if `models.plain` has its model and the weight names match."""
    # Initialising the decoder must not advance the caller's random number generator.
    with wrap_read_errors(run.directory / MANIFEST), torch.random.fork_rng(devices=[]):
        if (model := build_plain_model(record.architecture.get("config"))) is None:
            return None
        network = Dpt(record.network, record.architecture, model)
    for part in PARTS:
        file = run.get_weights_path(f"{part}{getattr(record, part)}")
        with wrap_read_errors(file), safe_open(file, "pt") as stored:
            names = to_dinov2_checkpoint_names(dict.fromkeys(stored.keys()))
        if names.keys() != getattr(network, part).state_dict().keys():
            return None
    return network


def _load_parts(run: Run, record: NetworkRecord, network: DepthNet, loaded: dict[str, nn.Module]) -> DepthNet:
    """Load the network's weights. It shares the parts that are in `loaded`, and adds its other parts to them."""
    for part in PARTS:
        name = f"{part}{getattr(record, part)}"
        if name not in loaded:
            loaded[name] = getattr(network, part)
            load_weights(loaded[name], run.get_verified_weights(name))
        setattr(network, part, loaded[name])
    return network.eval()


@dataclass
class MemberLoader:
    """Load a run's networks for prediction. With `bfloat16`, they use less memory and require autocast."""

    run: Run
    sources: Sources
    bfloat16: bool
    _shared_parts: dict[str, nn.Module] = field(default_factory=dict)

    def load_network(self, record: NetworkRecord) -> DepthNet:
        network = _build_plain_network(self.run, record) or _build_uninitialised_network(self.run, record)
        if self.bfloat16:
            convert_to_bfloat16(network.get_bfloat16_layers(), keep_values=False)
        return _load_parts(self.run, record, network, self._shared_parts)

    def load_checkpoint(self, architecture: dict[str, Any], stem: str) -> DepthCheckpoint:
        with wrap_read_errors(self.run.directory / MANIFEST):
            checkpoint = DepthCheckpoint.from_architecture(architecture)
        if self.bfloat16:
            convert_to_bfloat16(checkpoint.get_bfloat16_layers(), keep_values=False)
        load_weights(checkpoint, self.run.get_verified_weights(stem))
        return checkpoint

    def load_nested_run(self, record: RunRecord, index: int) -> Ensemble:
        return load_ensemble(self.run.get_nested_run(record, index), self.sources, bfloat16=self.bfloat16)


def load_members(
    run: Run,
    indices: Iterable[int] | None = None,
    sources: Sources | None = None,
    *,
    bfloat16: bool = False,
) -> Members:
    """Load the members at `indices`, or all of them. `sources` maps the names of external members to their sources."""
    records = run.manifest.members
    meta = run.manifest.meta
    loader = MemberLoader(run, sources or {}, bfloat16)
    members = [
        records[index].load_member(loader, index)
        for index in (range(len(records)) if indices is None else indices)
    ]
    robust = meta is None or meta.robust_alignment
    return Members(members, run.config.size, robust=robust, keep_aspect=run.config.keep_aspect).eval()


def load_meta(run: Run) -> MetaModel:
    record = run.meta
    meta = MetaModel(
        record.network, len(run.manifest.members), record.unets, record.rule, record.active, record.unet_start
    )
    with wrap_read_errors(run.get_weights_path("meta")):
        meta.load_state_dict(migrate_meta_weights(meta, load_tensors(run.get_verified_weights("meta"))))
    return meta.eval()


def load_ensemble(
    run: Run, sources: Sources | None = None, *, extra_indices: Iterable[int] = (), bfloat16: bool = False
) -> Ensemble:
    """Load a run's ensemble for prediction.

    Args:
        run: The finished run.
        sources: The source of each external member, by name.
        extra_indices: The indices of inactive members to load in addition to the active members.
        bfloat16: Whether to store encoder weights in bfloat16, which requires autocast.
    """
    meta = load_meta(run)
    indices = sorted({*run.manifest.active, *extra_indices})
    meta.select_members(indices)
    names = [member.name for member in run.manifest.members]
    members = load_members(run, indices, sources, bfloat16=bfloat16)
    return Ensemble(members, meta, run.meta.calibration, run.config.image_size, names).eval()


def load_distilled(run: Run, *, bfloat16: bool = False) -> Ensemble:
    record = run.manifest.distilled
    if record is None:
        raise InputError(
            f"{run.directory} has no distilled model. Train with `distillation: {{}}` in the config."
        )
    student = record.member.load_member(MemberLoader(run, {}, bfloat16), len(run.manifest.members))
    members = Members([student], run.config.size, keep_aspect=run.config.keep_aspect)
    return Ensemble(members, create_student_meta(run), record.calibration, run.config.image_size).eval()


def create_student_meta(run: Run) -> MetaModel:
    """Return the meta-model of a run's distilled network, which only sharpens."""
    return MetaModel(MetaSpec(sharpen=run.meta.network.sharpen), 1, unets=0, rule="base")
