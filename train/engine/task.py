"""The interface between the training loop and what it trains."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sigmadepth import fusion
from sigmadepth.data.samples import Sample


class SampleKey(NamedTuple):
    """The key of a training sample. `seed` determines its augmentation."""

    index: int  # type: ignore[assignment]
    seed: int


class TaskLoss(NamedTuple):
    """The loss terms that are averaged over valid pixels, and over images with a valid pixel.

    Micro-batches can have different valid pixel counts. The loop weights each term by its own count, so that their sum
    is the loss of the full batch.
    """

    per_pixel: Tensor | float = 0.0
    per_image: Tensor | float = 0.0


class Task(nn.Module, ABC):
    """A model together with its loss. `forward` takes a batch and returns the loss."""

    # The number of finished epochs. It is a tensor, so that a change does not trigger recompilation.
    epoch: Tensor

    def __init__(self) -> None:
        super().__init__()
        self._frozen: list[nn.Module] = []
        self.register_buffer("epoch", torch.zeros(()))

    @abstractmethod
    def forward(self, batch: Sample) -> TaskLoss: ...

    def validate(self) -> dict[str, float]:
        """Return the metrics to log after each epoch. They must be equal in every process."""
        return {}

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimiser's parameter groups. A group without "lr" uses the stage's learning rate."""
        return [{"params": list(self.parameters())}]

    def count_loss_elements(self, batch: Sample) -> Tensor:
        """Count the valid pixels and images, which are the denominators of the two loss terms."""
        if "target" not in batch:
            first_input = next(iter(batch.values()))
            return first_input.new_full((2,), len(first_input), dtype=torch.float32)
        return fusion.compute_normaliser(batch["target"])

    def freeze(self, module: nn.Module) -> None:
        """Stop training `module`, and keep it in eval mode, so that it has no dropout or batch statistics."""
        self._frozen.append(module.requires_grad_(False).eval())

    def freeze_unused_parameters(self, batch: Sample) -> None:
        """Freeze the parameters that receive no gradient, on which distributed training would block."""
        trainable = [parameter for parameter in self.eval().parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(sum(self(batch)), trainable, allow_unused=True)  # type: ignore[arg-type]
        for parameter, gradient in zip(trainable, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)

    def train(self, mode: bool = True) -> "Task":
        super().train(mode)
        for module in self._frozen:
            module.eval()
        return self

    def get_trainable_state(self) -> dict[str, Tensor]:
        """Return a CPU copy of every tensor that training updates."""
        frozen = {name for name, parameter in self.named_parameters() if not parameter.requires_grad}
        return {
            name: tensor.to("cpu", copy=True)
            for name, tensor in self.state_dict().items()
            if name not in frozen
        }
