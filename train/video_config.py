"""The settings of `train-video`. Their defaults depend on the network that training starts from."""

from pathlib import Path

from sigmadepth.common.errors import InputError
from sigmadepth.models.spec import NetworkSpec
from sigmadepth.store.config import Config, MemberConfig, Ood, SplitSettings, VideoTraining
from sigmadepth.store.config_files import describe_differences, merge_settings, read_config
from sigmadepth.train.stages.members import open_trained_base

HELD_OUT_FRACTION = 0.1
MONODEPTH2_SPEC = NetworkSpec(family="monodepth2", backbone="published", size=(192, 256), relative=True)
DINOV2_SPEC = NetworkSpec(backbone="facebook/dinov2-small", decoder="light", size=(168, 224), relative=True)
# The defaults before `_get_network_defaults` adapts them to the network.
DEFAULT_VIDEO_CONFIG = Config(
    split=SplitSettings(held_out=HELD_OUT_FRACTION),
    base=MemberConfig(network=MONODEPTH2_SPEC),
    video=VideoTraining(motion="alignment", epochs=20, learning_rate=1e-4, weight_decay=0),
    experts=None,
    ood=Ood(default=None),
)
# The settings that training from video reads.
USED_SETTINGS = {
    "seed": True,
    "split": {"held_out"},
    "size": True,
    "base": {"network", "init_from"},
    "video": True,
    "runtime": True,
}


def load_video_config(file: Path | None = None) -> Config:
    """Return the default video config with the overrides in `file`. `size` is set to the network's input size."""
    requested = DEFAULT_VIDEO_CONFIG if file is None else read_config(file, DEFAULT_VIDEO_CONFIG)
    config = (
        _get_network_defaults(requested)
        if file is None
        else read_config(file, _get_network_defaults(requested))
    )
    if config.base is None or (spec := config.base.network) is None:
        raise InputError(f"{file}: base needs a network")
    unused = describe_differences(
        *(settings.model_dump(exclude=USED_SETTINGS) for settings in (DEFAULT_VIDEO_CONFIG, config))  # type: ignore[arg-type]
    )
    if unused:
        raise InputError(
            f"{file}: {unused[0].split()[0]} has no effect on video; its settings are under video"
        )
    if config.base.init_from:
        specs = (open_trained_base(config.base.init_from)[1].network, spec)
        if changes := describe_differences(
            *(settings.model_dump(exclude={"size", "dropout"}) for settings in specs)
        ):
            raise InputError(
                f"{file}: base.network.{changes[0]}, but the network comes from {config.base.init_from}; "
                "only its size and dropout can change"
            )
    elif not spec.relative:
        raise InputError(
            f"{file}: base.network needs relative: true, since video does not determine the scale of depth"
        )
    elif spec.is_randomly_initialised and config.video and not config.video.encoder_learning_rate:
        raise InputError(
            f"{file}: the encoder starts from random weights and would stay frozen. "
            "Set video.encoder_learning_rate above 0."
        )
    return config.model_copy(update={"size": spec.size})


def _get_network_defaults(requested: Config) -> Config:
    if not (requested.base and requested.base.network and requested.video):
        return DEFAULT_VIDEO_CONFIG
    network = MONODEPTH2_SPEC
    spec = requested.base.network
    # Without `fix_scale`, a pose network is required.
    video: dict[str, object] = {"motion": requested.video.motion if requested.video.fix_scale else "network"}
    # The encoder of a trained network or a vision transformer stays frozen, since video would degrade its features.
    if requested.base.init_from:
        _, base = open_trained_base(requested.base.init_from)
        network = base.network.model_copy(update={"size": base.size})
        video |= {"encoder_learning_rate": 0}
    elif spec.family == "dpt":
        network = DINOV2_SPEC
        video |= {"learning_rate": 1e-3, "encoder_learning_rate": 0}
    elif spec.family == "monodepth2" and not spec.checkpoint and video["motion"] == "alignment":
        video |= {"learning_rate": 4e-4, "encoder_learning_rate": 4e-4}
    changes = {"base": {"network": network.model_dump()}, "video": video}
    return Config.model_validate(merge_settings(DEFAULT_VIDEO_CONFIG.model_dump(), changes))
