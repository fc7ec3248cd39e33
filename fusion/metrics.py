"""Metrics of a whole data set, with the protocol of torchmetrics: `update`, `compute`, `reset` and `state_dict`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from .accumulators import SumAccumulator, sum_metric_rows, sum_over_processes
from .constants import METRIC_NAMES, SPARSIFICATION_METRICS, BackendName
from .ops.metrics import depth_metrics
from .ops.pavpu import pavpu_scores
from .ops.uncertainty import UncertaintyResult, resolve_z_scores, uncertainty_metrics


class _Metric(SumAccumulator, ABC):
    def __init__(
        self,
        total_count: int,
        log_space: bool,
        backend: BackendName,
        sync_on_compute: bool,
        process_group: "distributed.ProcessGroup | None",
    ) -> None:
        super().__init__(torch.zeros(total_count, dtype=torch.float64))
        self.log_space = log_space
        self.backend = backend
        self.sync_on_compute = sync_on_compute
        self.process_group = process_group

    @abstractmethod
    def _sum_batch(self, prediction: Any, target: Tensor, mask: Tensor | None) -> Tensor: ...

    @abstractmethod
    def _summarise(self, totals: Tensor) -> dict[str, Tensor]: ...

    def update(self, prediction: Any, target: Tensor, mask: Tensor | None = None) -> None:
        """Add a batch, without synchronising with its device.

        Args:
            prediction: The prediction that the class describes, of any size.
            target: The ground-truth depth.
            mask: Excludes the pixels at which it is 0.
        """
        self._add_totals(self._sum_batch(prediction, target, mask))

    def forward(self, prediction: Any, target: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        """Add a batch as `update` does, and return the metrics of that batch alone."""
        totals = self._sum_batch(prediction, target, mask)
        self._add_totals(totals)
        return self._summarise(totals)

    def compute(self) -> dict[str, Tensor]:
        """Return the metrics of all batches since `reset` as float64 scalars, which are NaN without a valid pixel."""
        if not self.sync_on_compute:
            return self._summarise(self.totals)
        return self._summarise(sum_over_processes(self.totals, self.process_group))


class DepthMetrics(_Metric):
    """The means of `depth_metrics` over the images that have a valid pixel, by `METRIC_NAMES`.

    Args:
        log_space, backend: As in `depth_metrics`.
        sync_on_compute: Whether `compute` covers all processes, if `torch.distributed` is initialised. Every
            process must then call it.
        process_group: The processes. None selects the default group.

    Example:
        >>> metrics = DepthMetrics()
        >>> for image, target in loader:
        ...     metrics.update(model(image), target)
        >>> metrics.compute()["sirmse"]
    """

    def __init__(
        self,
        *,
        log_space: bool = False,
        backend: BackendName = "auto",
        sync_on_compute: bool = True,
        process_group: "distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(len(METRIC_NAMES) + 2, log_space, backend, sync_on_compute, process_group)

    def add_scores(self, metrics: Tensor) -> None:
        """Add the results of `depth_metrics`, for a caller that also needs each image's."""
        self._add_totals(sum_metric_rows(metrics))

    def _sum_batch(self, prediction: Tensor, target: Tensor, mask: Tensor | None) -> Tensor:
        return sum_metric_rows(
            depth_metrics(prediction, target, log_space=self.log_space, mask=mask, backend=self.backend)
        )

    def _summarise(self, totals: Tensor) -> dict[str, Tensor]:
        return dict(zip(METRIC_NAMES, totals[:-2] / totals[-2], strict=True))


class UncertaintyMetrics(_Metric):
    """The results of `uncertainty_metrics` for predictions that are pairs of depth and variance.

    `nll`, `ause` and `aurg` are means over the images that have a valid pixel. The last two are of `rel`, and have
    variants that end in `_rmse` and `_delta1`. `pa`, `pu` and `pavpu` pool all pixels, as do each level's
    `coverage90`, `width90` and `interval_score90`, in which 90 is the level in percent.

    Args:
        levels, z_scores, log_space, backend: As in `uncertainty_metrics`.
        sync_on_compute, process_group: As in `DepthMetrics`.

    Example:
        >>> metrics = UncertaintyMetrics(levels=(0.5, 0.9), log_space=True)
        >>> metrics.update((log_depth, log_variance), target)
        >>> metrics.compute()["coverage90"]
    """

    def __init__(
        self,
        *,
        levels: Sequence[float] = (0.9,),
        z_scores: Sequence[float] | None = None,
        log_space: bool = False,
        backend: BackendName = "auto",
        sync_on_compute: bool = True,
        process_group: "distributed.ProcessGroup | None" = None,
    ) -> None:
        suffixes = ["" if name == "rel" else f"_{name}" for name in SPARSIFICATION_METRICS]
        image_names = ["nll", *(area + suffix for area in ("ause", "aurg") for suffix in suffixes)]
        pixel_names = [
            f"{name}{100 * level:g}" for name in ("coverage", "width", "interval_score") for level in levels
        ]
        # The sums over images and their count, the sums over pixels and their count, and PAvPU's counts.
        part_sizes = [len(image_names), 1, len(pixel_names), 1, 4]
        super().__init__(sum(part_sizes), log_space, backend, sync_on_compute, process_group)
        self.levels = tuple(levels)
        self.z_scores = resolve_z_scores(levels, z_scores)
        self._names = image_names + pixel_names
        self._part_sizes = part_sizes

    def add_scores(self, scores: UncertaintyResult) -> None:
        """Add the results of `uncertainty_metrics` at the same levels, for a caller that also needs each image's."""
        self._add_totals(self._sum_scores(scores))

    def _sum_batch(self, prediction: Sequence[Tensor], target: Tensor, mask: Tensor | None) -> Tensor:
        if not isinstance(prediction, (tuple, list)) or len(prediction) != 2:
            raise TypeError(f"prediction must be a pair (depth, variance), not {type(prediction).__name__}")
        scores = uncertainty_metrics(
            prediction[0],
            prediction[1],
            target,
            levels=self.levels,
            z_scores=self.z_scores,
            log_space=self.log_space,
            mask=mask,
            backend=self.backend,
        )
        return self._sum_scores(scores)

    def _sum_scores(self, scores: UncertaintyResult) -> Tensor:
        if scores.coverage.shape[1] != len(self.levels):
            raise ValueError(f"scores must have {len(self.levels)} levels, not {scores.coverage.shape[1]}")
        count = scores.pixel_count[:, None].double()
        interval_sums = count * torch.cat([scores.coverage, scores.interval_width, scores.interval_score], 1)
        columns = [
            scores.nll[:, None],
            scores.ause,
            scores.aurg,
            count.sign(),
            interval_sums,
            count,
            scores.pavpu_counts,
        ]
        return torch.cat(columns, 1).masked_fill(count == 0, 0).sum(0)

    def _summarise(self, totals: Tensor) -> dict[str, Tensor]:
        image_sums, image_count, pixel_sums, pixel_count, counts = totals.split(self._part_sizes)
        means = torch.cat([image_sums / image_count, pixel_sums / pixel_count])
        return dict(zip(self._names, means, strict=True)) | pavpu_scores(counts)._asdict()
