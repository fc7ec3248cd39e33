"""The detector registry, and the module that runs a run's fitted detectors."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import wrap_read_errors
from sigmadepth.ensemble.members import Images, Members
from sigmadepth.ensemble.sources import NetworkMember
from sigmadepth.ood.bayescap import BayesCap
from sigmadepth.ood.detector import Detector, DetectorInput
from sigmadepth.ood.distance import Mahalanobis, NearestNeighbours
from sigmadepth.ood.reconstruction import RawReconstruction, Reconstruction
from sigmadepth.ood.uncertainty import Disagreement, LogLikelihood, McDropout, Mirror
from sigmadepth.store.manifest import NetworkRecord
from sigmadepth.store.run import Run
from sigmadepth.store.tensors import load_tensors

DETECTORS: dict[str, type[Detector]] = {
    "mahalanobis": Mahalanobis,
    "knn": NearestNeighbours,
    "disagreement": Disagreement,
    "reconstruction": Reconstruction,
    "reconstruction_raw": RawReconstruction,
    "log": LogLikelihood,
    "dropout": McDropout,
    "bayescap": BayesCap,
    "mirror": Mirror,
}


def get_detector_class(name: str) -> type[Detector]:
    if name not in DETECTORS:
        raise InputError(f"There is no detector '{name}'. Choose from {', '.join(DETECTORS)}.")
    return DETECTORS[name]


def get_required_member_indices(run: Run, names: Iterable[str]) -> list[int]:
    """Return the indices of the members that these detectors read.

    That is the base, and for `disagreement` also the room experts, or all networks if there are no experts.
    """
    members = run.manifest.members
    needs_experts = any(get_detector_class(name).needs_experts for name in names)
    if not isinstance(members[0], NetworkRecord):
        return run.manifest.active
    if not needs_experts:
        return [0]
    if len(members) == 1:
        raise InputError(f"{run.directory} has one member only, so there is no disagreement to measure.")
    experts = [index for index, member in enumerate(members) if member.group is not None]
    return [0, *(experts or range(1, len(members)))]


class DetectorSet(nn.Module):
    """Run a run's fitted detectors on the features and depths that `members` computed."""

    def __init__(self, run: Run, members: Members, names: list[str]) -> None:
        super().__init__()
        base = members.entries[0]
        records = run.manifest.members
        network = base.network if isinstance(base, NetworkMember) else None
        self.feature_key = base.feature_key if isinstance(base, NetworkMember) else None
        self.experts = [
            members.names.index(records[index].name) for index in get_required_member_indices(run, names)
        ]
        self.thresholds = {name: run.manifest.detectors[name].threshold for name in names}
        self.is_traceable = all(get_detector_class(name).is_traceable for name in names)
        self.detectors = nn.ModuleDict()
        for name in names:
            settings = run.manifest.detectors[name].settings
            detector = get_detector_class(name)(network, settings, relative=base.relative)
            if detector.weights:
                file = run.get_verified_weights(f"ood_{detector.weights}")
                with wrap_read_errors(file):
                    detector.load_state(load_tensors(file))
            self.detectors[name] = detector
            members.embedding_source = run.manifest.detectors[name].member
        self.eval()

    def create_inputs(self, images: Images, depths: Tensor, embedding: Tensor | None) -> DetectorInput:
        if self.feature_key is None:
            return DetectorInput(images.resized, [], depths, embedding)
        _, transform = self.feature_key
        features = images.features[self.feature_key]
        # Indexing with a list would cause a blocking host-to-device copy.
        experts = torch.stack([depths[:, index] for index in self.experts], 1)
        return DetectorInput(transform(images.resized), features, experts, embedding)

    def forward(self, inputs: DetectorInput) -> dict[str, Tensor]:
        """Return each detector's scores."""
        return {name: detector(inputs).score for name, detector in self.detectors.items()}
