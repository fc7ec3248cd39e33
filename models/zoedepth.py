"""Runs ZoeDepth's metric head so that an image's depth does not depend on the rest of its batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def run_metric_head(head: Any, **inputs: Tensor | list[Tensor]) -> tuple[Tensor, None]:
    """Run the head in float32. Given a batch, it would choose its indoor or outdoor bins once for all images."""
    batch = next(value for value in inputs.values() if isinstance(value, Tensor))
    with torch.autocast(batch.device.type, enabled=False):
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            run_head = _run_all_domains if hasattr(head, "mlp_classifier") else type(head).forward
            return run_head(head, **inputs)[0], None  # type: ignore[arg-type]
        depths = [
            type(head).forward(head, **{name: _select_image(value, index) for name, value in inputs.items()})[
                0
            ]
            for index in range(len(batch))
        ]
    return torch.cat(depths), None


def _select_image(value: Tensor | list[Tensor], index: int) -> Any:
    if isinstance(value, Tensor):
        return value[index, None].float()
    return [_select_image(element, index) for element in value]


def _run_all_domains(
    head: Any, outconv_activation: Tensor, bottleneck: Tensor, feature_blocks: list[Tensor], **_: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute every domain's depth and select one for each image. The library's `if` on a value cannot be traced."""
    features = head.conv2(bottleneck)
    domain_logits = head.mlp_classifier(head.patch_transformer(features)[:, 0])
    embeddings = [
        head.seed_projector(features),
        *(projector(block) for projector, block in zip(head.projectors, feature_blocks, strict=True)),
    ]

    def upsample_maps(maps: Tensor) -> Tensor:
        return F.interpolate(maps, outconv_activation.shape[-2:], mode="bilinear", align_corners=True)

    last_embedding = upsample_maps(embeddings[-1])
    depths = []
    for domain in head.bin_configurations:
        name = domain["name"]
        bins = head.seed_bin_regressors[name](features)[1]
        if head.bin_centers_type in ("normed", "hybrid2"):
            bins = (bins - domain["min_depth"]) / (domain["max_depth"] - domain["min_depth"])
        for attractor, previous, embedding in zip(
            head.attractors[name], embeddings, embeddings[1:], strict=False
        ):
            bins, centres = attractor(embedding, bins, previous, interpolate=True)
        probabilities = head.conditional_log_binomial[name](outconv_activation, last_embedding)
        depths.append((probabilities * upsample_maps(centres)).sum(1))
    domain_indices = domain_logits.argmax(1)[:, None, None, None].expand_as(depths[0][:, None])
    return torch.stack(depths, 1).gather(1, domain_indices), domain_logits
