"""Validates the name of a torch device."""

import torch

from sigmadepth.common.errors import InputError


def list_devices() -> list[str]:
    """Return the names of the devices that torch can use, such as "cpu" and "cuda:0"."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return ["cpu"]
    return ["cpu", *(f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count()))]


def validate_device(name: str) -> torch.device:
    """Return the device `name`, such as "cuda" or "cuda:1". Raise `InputError` if it is not available."""
    names = list_devices()
    if name not in names and f"{name}:0" not in names:
        raise InputError(f"device '{name}' is not available. The available devices are: {', '.join(names)}")
    return torch.device(name)
