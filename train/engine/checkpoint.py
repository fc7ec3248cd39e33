"""Saves and restores a stage's training state, so that it resumes at the same step."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from sigmadepth.common.files import wrap_read_errors
from sigmadepth.store.migrations import migrate_checkpoint
from sigmadepth.store.tensors import write_tensor_file
from sigmadepth.store.weight_names import from_checkpoint_names, to_checkpoint_names
from sigmadepth.train.engine.task import Task

log = logging.getLogger(__name__)


@dataclass
class TrainingProgress:
    step: int = 0
    # The running loss of the current epoch, and one row of metrics per finished epoch.
    loss_sum: float = 0.0
    loss_count: int = 0
    history: list[dict[str, float]] = field(default_factory=list)


def save_checkpoint(path: Path, key: str, task: Task, optimiser: Any, progress: TrainingProgress) -> None:
    """Write a checkpoint to `path`. After the stage's last step, `optimiser` may be None."""
    state = {
        "key": key,
        "task": to_checkpoint_names(task, task.get_trainable_state()),
        "progress": vars(progress),
    }
    if optimiser is not None:
        state |= {"optimiser": optimiser.state_dict(), "parameters": _list_trainable_names(task)}
    with write_tensor_file(path) as temporary_path:
        torch.save(state, temporary_path)


def load_checkpoint(path: Path, key: str, task: Task, optimiser: Any) -> TrainingProgress:
    """Restore `task` and `optimiser` from `path` if it was saved under `key`, and return its progress."""
    if not path.exists():
        return TrainingProgress()
    names = _list_trainable_names(task)
    with wrap_read_errors(path):
        state = torch.load(path, map_location="cpu", weights_only=True)
        state = migrate_checkpoint(state, path.stem, key, names)
        if state["key"] != key:
            return TrainingProgress()
        weights = from_checkpoint_names(task, state["task"])
        if weights.keys() != task.get_trainable_state().keys():
            log.warning("%s does not match the network's parameters, so this stage restarts.", path)
            return TrainingProgress()
        task.load_state_dict(weights, strict=False)
        if "optimiser" in state:
            # Adam's moments are stored by parameter index, and a library that renames layers may also reorder them.
            if state["parameters"] == names:
                optimiser.load_state_dict(state["optimiser"])
            else:
                log.warning(
                    "The network's layers have been renamed since %s, so the optimiser state is reset.", path
                )
        return TrainingProgress(**state["progress"])


def _list_trainable_names(task: Task) -> list[str]:
    return [name for name, parameter in task.named_parameters() if parameter.requires_grad]
