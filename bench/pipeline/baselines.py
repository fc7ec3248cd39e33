"""Baselines in plain PyTorch: the paper's recipe, and one that is tuned with PyTorch's built-in features."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from transformers import DPTConfig, DPTForDepthEstimation

from sigmadepth.common.precision import autocast
from sigmadepth.common.settings import Precision
from sigmadepth.data.pairs import PairList
from sigmadepth.models.unet import AttentionUNet

MEMBER_COUNT = 6
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
type Size = tuple[int, int]


class BaselineRecipe(NamedTuple):
    """`tuned` selects batching, channels-last, fused Adam, `precision` and, on a GPU, loader processes."""

    tuned: bool
    batch_size: int
    precision: Precision = "auto"
    compiled: bool = ON_GPU

    def autocast(self) -> torch.autocast:
        return autocast(DEVICE, self.precision if self.tuned else "float32")

    def prepare_model(self, model: Any) -> Any:
        model = model.to(DEVICE, memory_format=torch.channels_last if self.tuned else torch.contiguous_format)
        return torch.compile(model) if self.tuned and self.compiled else model

    def iterate_batches(self, dataset: Dataset[Any]) -> Iterator[list[Tensor]]:
        worker_count = 8 if self.tuned and ON_GPU else 0
        loader = DataLoader(
            dataset,
            self.batch_size,
            drop_last=True,
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
            pin_memory=ON_GPU,
        )
        while True:
            for batch in loader:
                yield [part.to(DEVICE, non_blocking=True) for part in batch]

    def train(
        self, model: nn.Module, loss_function: Callable[..., Tensor], dataset: Dataset[Any], step_count: int
    ) -> None:
        prepared_model = self.prepare_model(model)
        optimiser = torch.optim.Adam(model.parameters(), 1e-5, fused=self.tuned)
        for batch in islice(self.iterate_batches(dataset), step_count):
            with self.autocast():
                loss_value = loss_function(prepared_model, *batch)
            loss_value.backward()
            optimiser.step()
            optimiser.zero_grad()


class BaselineDataset(Dataset[list[Tensor]]):
    """Images at `size`, their depth, and the arrays in `predictions` if it is given."""

    def __init__(self, pairs: PairList, size: Size, predictions: Path | None = None) -> None:
        self.pairs = pairs
        self.size = size
        self.predictions = predictions

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> list[Tensor]:
        pair = self.pairs[index]
        image = np.array(Image.open(pair.rgb).resize(self.size[::-1], Image.Resampling.BILINEAR))
        arrays = [
            image.transpose(2, 0, 1) / np.float32(255),
            np.array(Image.open(pair.depth)) / np.float32(1000),
        ]
        return list(
            map(torch.from_numpy, [*arrays, *(np.load(self.predictions) if self.predictions else [])])
        )


class BaselineDpt(nn.Module):
    def __init__(self, config: DPTConfig, size: Size) -> None:
        super().__init__()
        self.model: Any = DPTForDepthEstimation(config)
        del self.model.head.head[4:]
        self.output_conv = nn.Conv2d(32, 2, 1)
        self.size = size

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        states = self.model.dpt(2 * image - 1, output_hidden_states=True).hidden_states
        features = [states[index + 1] for index in self.model.config.backbone_out_indices]
        fused = self.model.neck(features, image.shape[2] // 16, image.shape[3] // 16)[-1]
        raw = F.interpolate(self.output_conv(self.model.head.head(fused)).float(), self.size, mode="bilinear")
        return raw[:, 0].relu() + 1e-3, F.softplus(raw[:, 1]) + 1e-6


def depth_loss(model: nn.Module, image: Tensor, target: Tensor) -> Tensor:
    depth, variance = model(image)
    return ((depth - target).square() / variance + variance.log()).mean() / 2


class BaselineMetaModel(nn.Module):
    """Equations 2 and 3 in the module, so that compilation covers them."""

    def __init__(self) -> None:
        super().__init__()
        self.unet = AttentionUNet(4, MEMBER_COUNT)

    def forward(
        self, image: Tensor, depths: Tensor, variances: Tensor, target: Tensor | None = None
    ) -> Tensor:
        log_weights = (self.unet(torch.cat([image, variances[:, :1]], 1)).float() / variances).log_softmax(1)
        depth = (log_weights.exp() * depths).sum(1)
        if target is None:
            return depth
        oracle = (depths - target[:, None]).abs().argmin(1)
        entropy = -(log_weights.exp() * log_weights).sum(1).mean()
        return F.mse_loss(depth, target) + 0.01 * F.nll_loss(log_weights, oracle) + 1e-4 * entropy


def meta_loss(model: nn.Module, image: Tensor, target: Tensor, depths: Tensor, variances: Tensor) -> Tensor:
    return model(image, depths, variances, target)


def create_ensemble(
    recipe: BaselineRecipe, config: DPTConfig, size: Size, member_count: int
) -> Callable[[Tensor], Tensor]:
    """Return a prediction function that runs one model `member_count` times, to cost as much in less memory."""
    model = recipe.prepare_model(BaselineDpt(config, size).eval())
    meta = recipe.prepare_model(BaselineMetaModel().eval())

    @torch.inference_mode()
    def predict(image: Tensor) -> Tensor:
        with recipe.autocast():
            depths, variances = (
                torch.stack(maps, 1)
                for maps in zip(*(model(image) for _ in range(member_count)), strict=True)
            )
            return (
                meta(F.interpolate(image, size, mode="bilinear"), depths, variances)
                if member_count > 1
                else depths
            ).cpu()

    return predict
