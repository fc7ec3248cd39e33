"""Ensembles that need no run: a pretrained checkpoint alone, or with test-time augmentation."""

from pathlib import Path

from sigmadepth.common.errors import InputError
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.members import Members
from sigmadepth.ensemble.meta import MetaModel, MetaSpec
from sigmadepth.ensemble.model import Ensemble
from sigmadepth.ensemble.sources import NetworkMember, StandaloneCheckpointMember
from sigmadepth.models.checkpoint import DepthCheckpoint
from sigmadepth.models.networks.dpt import Dpt
from sigmadepth.models.networks.dpt_decoders import PretrainedDecoder
from sigmadepth.models.pretrained import OutputType
from sigmadepth.models.spec import NetworkSpec
from sigmadepth.models.transforms import InputTransform
from sigmadepth.store.networks import create_network

RELATIVE_MODEL = "Intel/dpt-large"
# This is a multiple of every family's patch size.
_PLACEHOLDER_SIZE = (224, 224)
_SIDE = 384
_SMALLER_SIDE = 288


def build_checkpoint_ensemble(source: str, output: OutputType | None, mirror_check: bool) -> Ensemble:
    checkpoint = DepthCheckpoint.from_pretrained(source, output)
    member = StandaloneCheckpointMember(Path(source).name, checkpoint, mirror_check)
    # The checkpoint reads the original photos, so the resized input can be minimal.
    model = Ensemble(
        Members([member], None), MetaModel(MetaSpec(), 1, 0, "base"), Calibration(scenes=0), (8, 8)
    )
    model.uses_camera = checkpoint.takes_fov
    return model


def build_relative_ensemble(model: str, views: bool) -> Ensemble:
    network = create_network(NetworkSpec(backbone=model, size=_PLACEHOLDER_SIZE))
    if not (isinstance(network, Dpt) and isinstance(network.decoder, PretrainedDecoder)):
        raise InputError(f"{model} is a bare backbone without a depth head; it must be trained first")

    def get_square_size(side: int) -> tuple[int, int]:
        side = round(side / network.size_multiple) * network.size_multiple
        return side, side

    size = get_square_size(_SIDE)
    transforms = {"plain": InputTransform(size)}
    if views:
        transforms |= {
            "mirrored": InputTransform(size, mirror=True),
            "rescaled": InputTransform(get_square_size(_SMALLER_SIDE)),
        }
    members = [
        NetworkMember(name, network, 0, transform, relative=True) for name, transform in transforms.items()
    ]
    meta = MetaModel(MetaSpec(), len(members), unets=0, rule="mean")
    # The variance head is untrained, so sigma consists of the disagreement only.
    return Ensemble(Members(members, size), meta, Calibration(noise=0, scenes=0), size)
