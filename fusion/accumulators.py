"""Running totals of metrics, over batches and over processes."""

from typing import Self

import torch
from torch import Tensor, distributed, nn

from .constants import METRIC_NAMES
from .ops.pavpu import PavpuScores, pavpu_scores


def sum_over_processes(
    totals: Tensor, group: "distributed.ProcessGroup | None", device: torch.device | None = None
) -> Tensor:
    """Return the sum of `totals` over the processes of `group`, if `torch.distributed` is initialised."""
    if distributed.is_available() and distributed.is_initialized():
        if device is None:  # a process that had no batch still has its totals on the CPU
            device = (
                torch.device("cuda")
                if distributed.get_backend(group) == "nccl" and totals.is_cpu
                else totals.device
            )
        totals = totals.to(device, copy=True)
        distributed.all_reduce(totals, group=group)
    return totals


class SumAccumulator(nn.Module):
    """A running sum, stored on the device of the latest batch so that an update never synchronises with a GPU.

    It is in `state_dict`, but is not a buffer, which `half` would round and DistributedDataParallel would broadcast.
    """

    def __init__(self, zeros: Tensor) -> None:
        super().__init__()
        self.totals = zeros

    def reset(self) -> None:
        """Discard everything that was accumulated."""
        self.totals = torch.zeros_like(self.totals)

    def get_extra_state(self) -> Tensor:
        return self.totals

    def set_extra_state(self, state: Tensor) -> None:
        if state.shape != self.totals.shape:
            raise ValueError(f"state must have shape {list(self.totals.shape)}, not {list(state.shape)}")
        self.totals = state.to(self.totals.dtype, copy=True)

    def _add_totals(self, totals: Tensor) -> None:
        self.totals = self.totals.to(totals.device) + totals

    def merge(self, other: Self) -> Self:
        """Add the totals of `other` to this accumulator, and return it."""
        self._add_totals(other.totals)
        return self

    def all_reduce(
        self, group: "distributed.ProcessGroup | None" = None, device: torch.device | None = None
    ) -> Self:
        """Sum the totals over all processes, if `torch.distributed` is initialised. Call once in every process.

        Args:
            group: The process group. None selects the default group.
            device: The device of the reduction. None selects that of the totals, or the current GPU for NCCL.
        """
        self.totals = sum_over_processes(self.totals, group, device)
        return self


def sum_metric_rows(metrics: Tensor) -> Tensor:
    """Return the float64 sums of `metrics` over images, followed by the counts of scored and of skipped images."""
    rows = (metrics.cpu() if metrics.is_mps else metrics).flatten(1).double()  # MPS has no float64
    # A NaN prediction leaves the δ fractions finite, so its row is not skipped and the mean becomes NaN.
    is_empty = rows.isnan().all(1, keepdim=True)
    return torch.cat([rows.masked_fill(is_empty, 0), ~is_empty, is_empty], dim=1).sum(0)


class MetricAccumulator(SumAccumulator):
    """Accumulate the mean over images of `depth_metrics` or `compare_rules`.

    Args:
        rules: None for `depth_metrics`, or `len(RULE_NAMES)` for `compare_rules`.
    """

    def __init__(self, rules: int | None = None) -> None:
        self.shape = (len(METRIC_NAMES),) if rules is None else (rules, len(METRIC_NAMES))
        super().__init__(torch.zeros(torch.Size(self.shape).numel() + 2, dtype=torch.float64))

    def update(self, metrics: Tensor) -> None:
        """Add a batch of `metrics`, [B, 10] or [B, rules, 10]. All-NaN rows are counted in `skipped`."""
        if metrics.shape[1:] != self.shape:
            raise ValueError(f"metrics must have shape {['B', *self.shape]}, not {list(metrics.shape)}")
        self._add_totals(sum_metric_rows(metrics))

    @property
    def images(self) -> int:
        """The number of scored images."""
        return int(self.totals[-2])

    @property
    def skipped(self) -> int:
        """The number of images with no valid pixel."""
        return int(self.totals[-1])

    def compute(self) -> Tensor:
        """Return the means in float64, of shape [10] or [rules, 10]. They are NaN if no image was scored."""
        return (self.totals[:-2] / self.totals[-2]).reshape(self.shape)


class PavpuAccumulator(SumAccumulator):
    """Accumulate the results of `pavpu_counts`."""

    def __init__(self) -> None:
        super().__init__(torch.zeros(4, dtype=torch.int64))

    def update(self, counts: Tensor) -> None:
        """Add a batch of `counts`, [B, 4]."""
        self._add_totals(counts.sum(0))

    def compute(self) -> PavpuScores:
        """Return `pavpu_scores` of the accumulated counts."""
        return pavpu_scores(self.totals)
