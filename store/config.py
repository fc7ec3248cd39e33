"""The settings of a run. Their defaults are the starting point of every preset."""

from collections import Counter
from pathlib import Path
from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from sigmadepth.common.settings import Runtime, Settings
from sigmadepth.data.room_groups import normalize_room_name
from sigmadepth.ensemble.meta import MetaSpec
from sigmadepth.models.pretrained import OutputType
from sigmadepth.models.spec import NetworkSpec
from sigmadepth.models.transforms import Filter

BASE = "base"
DEFAULT_DETECTOR = "mahalanobis"


class Optimisation(Settings):
    """The settings of a stage's optimiser. AdamW equals Adam when `weight_decay` is 0."""

    # "muon" orthogonalises the steps of the new layers' weight matrices, and uses AdamW for the others.
    optimiser: Literal["adamw", "muon"] = "adamw"
    epochs: PositiveInt = 8
    # Ends the stage early. The schedule then spans this many steps.
    max_steps: PositiveInt | None = None
    # Images per step, over all processes.
    batch_size: PositiveInt = 8
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.05
    # "plateau" lowers the learning rate when the validation loss stops improving, and ends the stage at convergence.
    schedule: Literal["cosine", "constant", "plateau"] = "cosine"
    max_gradient_norm: PositiveFloat | None = 1.0


class NetworkTraining(Optimisation):
    loss: Literal["log_gnll", "gnll", "laplace", "silog", "silog_laplace", "l1"] = "log_gnll"
    # Each pixel's negative log-likelihood is weighted by its variance to this power, as in β-NLL.
    nll_beta: NonNegativeFloat = 0.5
    # The weight of an added term, the scale-invariant root mean square error of log depth.
    sirmse_weight: NonNegativeFloat = 2.0
    # The weight of an added term, the absolute error of the gradients of log depth at four scales.
    gradient_weight: NonNegativeFloat = 0.0
    # 0 freezes the encoder, which a member without `network` then shares with its source.
    encoder_learning_rate: NonNegativeFloat = 0.0
    augment: bool = True
    # Above 1, each image is also trained on as one centre crop, whose zoom is drawn from 1 to this value.
    # Stored checkpoints hash the repr, so it omits this field.
    max_zoom: float = Field(default=1.0, ge=1, le=8, repr=False)


class VideoTraining(Optimisation):
    # "laplace" is the log-likelihood form of the photometric loss.
    loss: Literal["photometric", "laplace"] = "photometric"
    # The camera motion estimator. `train-video` sets "alignment"; runs without this key used a pose network.
    motion: Literal["alignment", "network"] = "network"
    # 0 freezes the encoder.
    encoder_learning_rate: NonNegativeFloat = 1e-4
    # The frame offset of the source frames from which a target frame is reconstructed.
    gap: PositiveInt = 1
    # Also reverse the clips, so that the pose network cannot infer the motion from the image content.
    both_directions: bool = False
    # "guarded" masks only images whose error warping already reduces; "always" is Monodepth2's rule.
    automask: Literal["guarded", "always", "never"] = "guarded"
    # Warp with each image's depth at a fixed scale, so that it cannot drift to the end of its range.
    fix_scale: bool = True
    smoothness: NonNegativeFloat = 1e-3
    augment: bool = True


class MemberConfig(Settings):
    # A depth checkpoint of transformers, by Hub id or directory, which is used without training.
    checkpoint: str | None = None
    # What the checkpoint predicts, if its config does not specify it.
    output: OutputType | None = None
    # Without `checkpoint` or `network`, a member is initialised from `source`: the base or an earlier member.
    network: NetworkSpec | None = None
    source: str = BASE
    # A run directory whose base provides the initial weights of `network`.
    init_from: Path | None = None
    # Start a new decoder on the source's encoder.
    new_decoder: bool = False
    # Without training, the initial weights are used unchanged.
    training: NetworkTraining | None = None
    # The room group to train on; by default, every image.
    group: str | None = None
    filter: Filter = "none"
    mirror: bool = False
    # Input height and width; by default, the network's.
    size: tuple[PositiveInt, PositiveInt] | None = None

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        non_default_fields = set(self.model_dump(exclude_defaults=True))
        if self.checkpoint and non_default_fields - {"checkpoint", "output"}:
            raise ValueError("a checkpoint is used as it is; to train one, name it as network.backbone")
        if self.output and not self.checkpoint:
            raise ValueError("output needs a checkpoint")
        if self.training is None and (self.group or self.new_decoder):
            raise ValueError("group and new_decoder need training")
        if self.network is None and self.init_from:
            raise ValueError("init_from needs a network")
        return self


class Rooms(Settings):
    # "auto" uses the list's categories if it has any, and the method in `fallback` otherwise.
    method: Literal["auto", "categories", "kmeans", "places365", "classifier"] = "auto"
    fallback: Literal["kmeans", "places365"] = "kmeans"
    # Categories or class names by group; "*" matches all others. By default, the five groups of Appendix A.
    groups: dict[str, list[str]] | None = None
    # The number of k-means clusters, or of experts when the categories are not rooms.
    count: int = Field(default=5, ge=1, le=64)
    min_images: PositiveInt = 20
    # A Hugging Face id or directory for "classifier"; a file or URL for "places365", by default the official one.
    model: str | None = None
    # The file or URL of Places365's class names.
    classes: str | None = None

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.method == "classifier" and self.model is None:
            raise ValueError("method 'classifier' needs a model")
        occurrence_counts = Counter(
            name for names in (self.groups or {}).values() for name in set(map(normalize_room_name, names))
        )
        if duplicates := [name for name, count in occurrence_counts.items() if count > 1]:
            raise ValueError(f"'{duplicates[0]}' is in more than one group")
        return self


class MetaTraining(Optimisation):
    # "held_out" trains one U-Net for each fold of the held-out scenes, on the other folds, and uses them only if
    # they outperform the fixed rules. "fitted" follows the paper: one U-Net is trained on the members' training
    # images, and is always used.
    data: Literal["held_out", "fitted"] = "held_out"
    folds: int = Field(default=3, ge=2)
    # The weights of the three terms of `fusion.meta_loss`: the squared error, the cross-entropy with the best
    # member, and the entropy of the weights.
    alpha: NonNegativeFloat = 0.1
    beta: NonNegativeFloat = 0.0
    gamma: NonNegativeFloat = 0.0
    sirmse_weight: NonNegativeFloat = 1.0
    augment: bool = True


class Meta(Settings):
    network: MetaSpec = MetaSpec()
    training: MetaTraining = MetaTraining()


class Distillation(Optimisation):
    # The member that the student starts from; by default, the most accurate on held-out scenes.
    source: str | None = None
    encoder_learning_rate: NonNegativeFloat = 0.0


class BayesCapSettings(Settings):
    width: PositiveInt = 64
    blocks: PositiveInt = 16
    # How the scale and the shape stay positive: by a softplus above a floor, or by the paper's ReLU.
    head: Literal["softplus", "paper"] = "softplus"
    # Depth is divided by this.
    max_depth: PositiveFloat = 10.0
    # The identity term's weight is multiplied by this after each epoch.
    decay: float = Field(default=0.9, gt=0, le=1)


class Ood(Settings):
    # The detector that `train` fits and that predictions use; null for none.
    default: str | None = DEFAULT_DETECTOR
    # The fraction of in-distribution images that the threshold accepts.
    accept: float = Field(default=0.95, gt=0, lt=1)
    # For the detectors that are networks. These two default to the paper's settings.
    training: Optimisation = Optimisation(epochs=20, learning_rate=1e-4, weight_decay=0, schedule="constant")
    bayescap: BayesCapSettings = BayesCapSettings()


class SplitSettings(Settings):
    by: Literal["scene", "image"] = "scene"
    # The fraction of the images to hold out. By default it is a fifth, or up to a third of a small data set.
    held_out: float | None = Field(default=None, gt=0, lt=1)


class Config(Settings):
    seed: NonNegativeInt = 0
    split: SplitSettings = SplitSettings()
    # Height and width at which targets are compared and members are fused.
    size: tuple[PositiveInt, PositiveInt] = (120, 160)
    # Keep each image's aspect ratio. Every size then only sets a pixel count.
    keep_aspect: bool = False
    # The first member, which sets the scale. It is null in a run that `calibrate` made.
    base: MemberConfig | None = MemberConfig(network=NetworkSpec(), training=NetworkTraining())
    rooms: Rooms = Rooms()
    # The template for each room group's expert; null for no experts.
    experts: MemberConfig | None = MemberConfig(training=NetworkTraining(epochs=3, learning_rate=2e-4))
    # Further members by name; null removes a member of the preset.
    members: dict[str, MemberConfig | None] = Field(default_factory=dict)
    meta: Meta = Meta()
    distillation: Distillation | None = None
    # Only for `train-video`.
    video: VideoTraining | None = None
    ood: Ood = Ood()
    runtime: Runtime = Runtime()

    @property
    def image_size(self) -> tuple[int, int]:
        """The size to which every image is first resized, which is the maximum over the members' input sizes."""
        members = [member for member in (self.base, self.experts, *self.members.values()) if member]
        sizes = [member.size for member in members if member.size]
        sizes += [member.network.size for member in members if member.network]
        return (max(size[0] for size in sizes), max(size[1] for size in sizes)) if sizes else self.size

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        if self.base and (self.base.network is None or self.base.group):
            raise ValueError("base needs a network, and takes no group")
        if self.experts and (self.experts.training is None or self.experts.source != BASE):
            raise ValueError("experts need training, and start from the base")
        if any(stage and stage.schedule == "plateau" for stage in (self.meta.training, self.video)):
            raise ValueError(
                "the schedule 'plateau' needs a validation loss, which meta and video do not have"
            )
        source_names = [BASE]
        for name, member in self.members.items():
            if name == BASE:
                raise ValueError("members: the name 'base' is reserved")
            if member is not None:
                if member.source not in source_names:
                    raise ValueError(f"members.{name}.source: '{member.source}' is not among {source_names}")
                if member.checkpoint is None:  # a checkpoint has no sigmadepth decoder to initialise from
                    source_names.append(name)
        if self.distillation and self.distillation.source not in (None, *source_names):
            raise ValueError(f"distillation.source: '{self.distillation.source}' is not among {source_names}")
        return self
