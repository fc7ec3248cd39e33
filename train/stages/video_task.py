"""The dataset and the loss for training on video, which work on triplets of consecutive frames."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sigmadepth.common.processes import map_images
from sigmadepth.common.settings import Runtime
from sigmadepth.data.clips import Triplet
from sigmadepth.data.formats.images import read_image
from sigmadepth.data.samples import MAX_CACHE_BYTES, Sample, create_image_tensor
from sigmadepth.models.depth_net import DepthNet
from sigmadepth.models.networks.laplace_head import compute_unitless_scale
from sigmadepth.models.selfsup.alignment import add_ground_plane_prior, estimate_motion
from sigmadepth.models.selfsup.geometry import Motion
from sigmadepth.models.selfsup.photometric import (
    apply_automask,
    compute_laplace_nll,
    compute_min_photometric_error,
    compute_reprojection_error,
    compute_smoothness_loss,
    normalise_depth_scale,
)
from sigmadepth.models.spec import NetworkSpec
from sigmadepth.store.config import VideoTraining
from sigmadepth.train.engine.task import Task, TaskLoss

# The photometric loss ignores the uncertainty, so a likelihood term with this weight trains it. The weight is small
# because the depth gradient is: at 0.01 the shared layers learn only the uncertainty, and the depth stays flat. Adam is
# invariant to gradient scale, so the uncertainty head learns at the same rate.
SCALE_ONLY_WEIGHT = 1e-4
# The depth that an untrained network predicts. The pose network's translations are scaled to suit it.
FIXED_DEPTH = 0.2


class TripletDataset:
    """A dataset of triplets.

    A sample's `frames` are uint8 [3, 3, *size], in time order. The loss compares these, while the networks receive
    `image`, a copy that may be recoloured. `intrinsics` is [4, 2], with one column for the camera and one for its
    mirror image, so that mirroring a sample along its last axis swaps the two.
    """

    def __init__(self, triplets: Sequence[Triplet], size: tuple[int, int]) -> None:
        self.triplets = triplets
        self.size = size
        self._frame_cache: dict[Path, Tensor] = {}

    def __getitem__(self, index: int) -> Sample:
        clip, files = self.triplets[index]
        frames = torch.stack([self._load_frame(file) for file in files])
        intrinsics = clip.resize_intrinsics(self.size)
        mirrored = replace(intrinsics, cx=self.size[1] - 1 - intrinsics.cx)
        return {
            "frames": frames,
            "image": frames,
            "intrinsics": torch.tensor(
                [(camera.fx, camera.fy, camera.cx, camera.cy) for camera in (intrinsics, mirrored)]
            ).T,
        }

    def describe_sample(self, index: int) -> str:
        return str(self.triplets[index].frames[1])

    def _load_frame(self, file: Path) -> Tensor:
        if file in self._frame_cache:
            return self._frame_cache[file]
        frame = create_image_tensor(read_image(file), self.size)
        if len(self._frame_cache) * 3 * math.prod(self.size) < MAX_CACHE_BYTES:
            self._frame_cache[file] = frame
        return frame


class VideoTask(Task):
    """Fits depth so that each frame can be reconstructed from its neighbours.

    The camera's motion comes from the `pose` network, which is trained too, or else from aligning the frames.
    """

    def __init__(
        self,
        network: DepthNet,
        pose: torch.nn.Module | None,
        spec: NetworkSpec,
        settings: VideoTraining,
        runtime: Runtime,
        held_out: TripletDataset,
    ) -> None:
        super().__init__()
        self.network = network
        self.pose = pose
        self.spec = spec
        self.settings = settings
        self.runtime = runtime
        self.held_out = held_out
        if not settings.encoder_learning_rate:
            self.freeze(network.encoder)
        elif runtime.gradient_checkpointing:
            network.enable_gradient_checkpointing()

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": self.network.encoder.parameters(), "lr": self.settings.encoder_learning_rate},
            {"params": [*self.network.decoder.parameters(), *(self.pose.parameters() if self.pose else ())]},
        ]

    def forward(self, batch: Sample) -> TaskLoss:
        images = batch["image"] / 255
        intrinsics = batch["intrinsics"][..., 0]
        previous_frame, target, next_frame = (batch["frames"] / 255).unbind(1)
        estimates = self.network.decode(self.network.encoder(images[:, 1]))
        depths = [estimate.depth for estimate in estimates]
        if self.settings.fix_scale or not self.pose:  # only a pose network can keep the scale from drifting
            depths = [FIXED_DEPTH * normalise_depth_scale(depth) for depth in depths]
        if self.pose:
            motions = self.pose(images)
        else:
            motions = _estimate_motions(
                target, (previous_frame, next_frame), add_ground_plane_prior(depths[0].detach()), intrinsics
            )
        unwarped = compute_min_photometric_error((previous_frame, next_frame), target)
        losses = []
        for level, (estimate, depth) in enumerate(zip(estimates, depths, strict=True)):
            error = compute_reprojection_error(
                target, (previous_frame, next_frame), depth, motions, intrinsics
            )
            if self.settings.automask != "never":
                error = apply_automask(error, unwarped, guarded=self.settings.automask == "guarded")
            scale = compute_unitless_scale(estimate, self.spec)
            if self.settings.loss == "laplace":
                error = compute_laplace_nll(error, scale)
            else:
                error = error + SCALE_ONLY_WEIGHT * compute_laplace_nll(error.detach(), scale)
            losses.append(
                error.mean()
                + self.settings.smoothness / 2**level * compute_smoothness_loss(estimate.depth, target)
            )
        return TaskLoss(per_image=torch.stack(losses).mean())

    def validate(self) -> dict[str, float]:
        """Return the held-out photometric error with the predicted depth, with a flat depth, and without warping.

        Each depth gets the motion that aligns it best, so the first two differ only by what the depth explains.
        """

        def score_batch(_indices: list[int], batch: Sample) -> Tensor:
            previous_frame, target, next_frame = (batch["frames"] / 255).unbind(1)
            sources = (previous_frame, next_frame)
            intrinsics = batch["intrinsics"][..., 0]
            predicted = normalise_depth_scale(self.network(target).depth)
            errors = [
                compute_reprojection_error(
                    target, sources, depth, _estimate_motions(target, sources, depth, intrinsics), intrinsics
                )
                for depth in (predicted, torch.ones_like(predicted))
            ]
            return (
                torch.stack([*errors, compute_min_photometric_error(sources, target)], 1).mean((2, 3)).cpu()
            )

        indices = range(len(self.held_out.triplets))
        scores = torch.stack(map_images(score_batch, self.held_out, indices, self.runtime, "Validating"))
        return dict(zip(("photometric", "flat", "unwarped"), scores.mean(0).tolist(), strict=True))


def _estimate_motions(
    target: Tensor, sources: Sequence[Tensor], depth: Tensor, intrinsics: Tensor
) -> list[Motion]:
    return [estimate_motion(target, source, depth, intrinsics) for source in sources]
