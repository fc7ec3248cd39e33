"""The schema of a run's manifest. It stores no paths, since file names derive from the member indices."""

from typing import Any, Literal, Self

from pydantic import (
    NonNegativeInt,
    model_validator,
)

from sigmadepth.common.settings import ResolvedPrecision
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.meta import MetaSpec, Rule, UNetStart
from sigmadepth.store.config import Ood
from sigmadepth.store.members import (
    ExternalRecord,
    ImportedRecord,
    MemberRecord,
    NetworkRecord,
    Record,
    RunRecord,
)

FORMAT_VERSION = 3


class RoomsRecord(Record):
    method: Literal["categories", "kmeans", "places365", "classifier"]
    # Categories or class names by group, and the number of training images in each.
    groups: dict[str, list[str]]
    counts: dict[str, int]
    architecture: dict[str, Any] = {}


class MetaRecord(Record):
    network: MetaSpec
    unets: NonNegativeInt
    rule: Rule
    # The indices of the members with a non-zero weight; by default, all.
    active: list[NonNegativeInt] | None = None
    unet_start: UNetStart = "inverse_variance"
    robust_alignment: bool = True
    calibration: Calibration = Calibration(scenes=0)
    base_calibration: Calibration = Calibration(scenes=0)
    # The siRMSE of each rule and each member on held-out images.
    rules: dict[str, float] = {}
    members: dict[str, float] = {}


class DistilledRecord(Record):
    member: NetworkRecord
    calibration: Calibration
    sirmse: float


class DetectorRecord(Record):
    threshold: float
    settings: Ood
    # The member whose embeddings it reads; by default, the first active member that has any.
    member: str | None = None


class DataRecord(Record):
    fingerprint: str
    # The training and held-out image counts, and a description of the split.
    fitted: int
    held_out: int
    split: str
    # A digest of the frames' focal lengths, which is empty if none is known.
    cameras: str = ""
    has_several_zooms: bool = False


class Manifest(Record):
    format: Literal[3] = 3
    sigmadepth: str
    data: DataRecord
    finished: bool = False
    # The resolved value of `precision: auto` per device type, which a resumed run keeps.
    auto_precision: dict[str, ResolvedPrecision] = {}
    # Whether sigma and the detectors were fitted to the outputs of int8 encoders.
    int8: bool = False
    # The digest of each weight file by its stem, once the run is finished.
    digests: dict[str, str] = {}
    members: list[MemberRecord] = []
    rooms: RoomsRecord | None = None
    meta: MetaRecord | None = None
    distilled: DistilledRecord | None = None
    detectors: dict[str, DetectorRecord] = {}
    # The detector that predictions use.
    default_detector: str | None = None
    # The wall-clock and CPU seconds of each stage, in the process that finished it.
    seconds: dict[str, tuple[float, float]] = {}

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        student = [self.distilled.member] if self.distilled else []
        for index, member in enumerate([*self.members, *student]):
            if isinstance(member, NetworkRecord) and max(member.encoder, member.decoder) > index:
                raise ValueError(f"member '{member.name}' uses the weights of a later member")
        if self.meta and max(self.meta.active or [0]) >= len(self.members):
            raise ValueError("meta.active has an index that is out of range for members")
        if self.default_detector not in (None, *self.detectors):
            raise ValueError("default_detector is not a key of detectors")
        return self

    def get_member_index(self, name: str) -> int:
        return [member.name for member in self.members].index(name)

    def get_network_record(self, member: int | str) -> NetworkRecord:
        """Return the record of a member, by index or name, that is known to be a sigmadepth network."""
        record = self.members[self.get_member_index(member) if isinstance(member, str) else member]
        assert isinstance(record, NetworkRecord)
        return record

    def list_network_stems(self) -> list[str]:
        """Return the stems of the weight files of the members, the distilled model and the meta-model."""
        members = enumerate([*self.members, *([self.distilled.member] if self.distilled else [])])
        stems = [stem for index, member in members for stem in member.list_weight_stems(index)]
        return [*dict.fromkeys(stems), *(["meta"] if self.meta else [])]

    def list_external_members(self) -> list["ExternalRecord"]:
        """Return the external members, including those of nested runs."""
        return [external for member in self.members for external in member.list_external_members()]

    def list_members_with_unknown_data(self) -> list[str]:
        """Return the names of the imported members whose training images are not known."""
        return [
            member.name
            for member in self.members
            if isinstance(member, ImportedRecord)
            and not (
                isinstance(member, RunRecord)
                and member.has_split
                and not member.manifest.list_members_with_unknown_data()
            )
        ]

    @property
    def active(self) -> list[int]:
        return (self.meta and self.meta.active) or list(range(len(self.members)))


RunRecord.model_rebuild()
