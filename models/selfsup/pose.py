"""The network that estimates the camera motion between two frames."""

import torch
from torch import Tensor, nn

from sigmadepth.models.networks.published import has_pose_weights, load_pose_weights
from sigmadepth.models.networks.timm_encoder import create_resnet_encoder
from sigmadepth.models.precision import run_in_float32
from sigmadepth.models.selfsup.geometry import Motion
from sigmadepth.models.spec import NetworkSpec

# Keeps the initial motions small enough for the photometric error to have a useful gradient.
OUTPUT_SCALE = 0.01


class PoseNet(nn.Module):
    """Monodepth2's pose network. Its size and initial weights follow those of the depth network in `spec`."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        is_published = spec.backbone != "tiny"
        width = 256 if is_published else 64
        checkpoint = spec.checkpoint if spec.checkpoint and has_pose_weights(spec.checkpoint) else None
        self.encoder = create_resnet_encoder(
            published=is_published, pretrained=spec.pretrained and not checkpoint, frame_count=2
        )
        self.head = nn.Sequential(
            nn.Conv2d(self.encoder.channels[-1], width, 1),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, 6, 1),
        )
        if checkpoint:
            load_pose_weights(self.encoder, self.head, checkpoint)

    def forward(self, frames: Tensor) -> tuple[Motion, Motion]:
        """Return the motions from the middle frame to the other two. `frames` is [B, 3, 3, H, W], in time order."""
        pairs = torch.cat([frames[:, :2], frames[:, 1:]]).flatten(1, 2)
        hidden = self.head[:-1](self.encoder(pairs)[-1])
        vectors = run_in_float32(self.head[-1], hidden).mean((2, 3)) * OUTPUT_SCALE
        previous_to_middle, middle_to_next = map(Motion.from_vector, vectors.chunk(2))
        return previous_to_middle.inverse(), middle_to_next
