"""The manifest's record of each member type, which also names the member's weight files and loads it."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from sigmadepth.ensemble.alignment import Space
from sigmadepth.ensemble.members import Member
from sigmadepth.ensemble.sources import (
    CheckpointMember,
    EnsembleMember,
    ExternalMember,
    NetworkMember,
    Source,
)
from sigmadepth.models.spec import NetworkSpec
from sigmadepth.models.transforms import Filter, InputTransform
from sigmadepth.store.config import Config

if TYPE_CHECKING:
    from sigmadepth.store.manifest import Manifest
    from sigmadepth.store.networks import MemberLoader


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _MemberRecord(Record):
    name: str
    # Identifies everything that the member's predictions depend on.
    digest: str = ""
    relative: bool = False
    # The room group that it was trained on.
    group: str | None = None

    def list_external_members(self) -> list["ExternalRecord"]:
        """Return the members whose predictions the user must pass in to run this member."""
        return []

    def list_weight_stems(self, index: int) -> list[str]:
        """Return the stems of the weight files that the member at `index` reads."""
        return []

    def load_member(self, loader: "MemberLoader", index: int) -> Member:
        raise NotImplementedError


class NetworkRecord(_MemberRecord):
    """A sigmadepth network."""

    kind: Literal["network"] = "network"
    network: NetworkSpec
    architecture: dict[str, Any]
    # The indices of the members that store this member's encoder and decoder.
    encoder: NonNegativeInt
    decoder: NonNegativeInt
    size: tuple[PositiveInt, PositiveInt]
    filter: Filter = "none"
    mirror: bool = False
    keep_aspect: bool = False

    @property
    def transform(self) -> InputTransform:
        return InputTransform(self.size, self.filter, self.mirror, self.keep_aspect)

    def list_weight_stems(self, index: int) -> list[str]:
        return [f"encoder{self.encoder}", f"decoder{self.decoder}"]

    def load_member(self, loader: "MemberLoader", index: int) -> Member:
        return NetworkMember(
            self.name, loader.load_network(self), self.encoder, self.transform, self.relative
        )


class ImportedRecord(_MemberRecord):
    """A member that was trained elsewhere, and has only been calibrated here."""

    variance_model: tuple[NonNegativeFloat, ...] = ()


class CheckpointRecord(ImportedRecord):
    kind: Literal["checkpoint"] = "checkpoint"
    architecture: dict[str, Any]

    def list_weight_stems(self, index: int) -> list[str]:
        return [f"checkpoint{index}"]

    def load_member(self, loader: "MemberLoader", index: int) -> Member:
        checkpoint = loader.load_checkpoint(self.architecture, *self.list_weight_stems(index))
        return CheckpointMember(self.name, checkpoint, self.relative, self.variance_model)


class RunRecord(ImportedRecord):
    """A copy of another run. The names of its weight files start with "memberN."."""

    kind: Literal["run"] = "run"
    config: Config
    manifest: "Manifest"
    # Whether the images that it was fitted to are known, and so are in this run's split.
    has_split: bool = False

    def list_external_members(self) -> list["ExternalRecord"]:
        return self.manifest.list_external_members()

    def list_weight_stems(self, index: int) -> list[str]:
        return [f"member{index}.{stem}" for stem in self.manifest.list_network_stems()]

    def load_member(self, loader: "MemberLoader", index: int) -> Member:
        return EnsembleMember(
            self.name, loader.load_nested_run(self, index), self.relative, self.variance_model
        )


class ExternalRecord(ImportedRecord):
    """A user's function or predictions, which they pass again by name. See `ExternalMember`."""

    kind: Literal["external"] = "external"
    inverse: bool = False
    has_sigma: bool | None = None
    depth_range: tuple[float, float] | None = None
    space: Space = "inverse"

    def list_external_members(self) -> list["ExternalRecord"]:
        return [self]

    def load_member(self, loader: "MemberLoader", index: int) -> Member:
        return self.create_member(loader.sources.get(self.name))

    def create_member(self, source: Source | None) -> ExternalMember:
        return ExternalMember(source=source, **self.model_dump(exclude={"kind", "digest", "group"}))


type MemberRecord = Annotated[
    NetworkRecord | CheckpointRecord | RunRecord | ExternalRecord, Field(discriminator="kind")
]
