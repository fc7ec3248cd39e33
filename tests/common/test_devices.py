import os

import pytest
import torch
from accelerate.state import AcceleratorState

from sigmadepth.common import devices
from sigmadepth.common.errors import InputError
from sigmadepth.common.processes import get_accelerator, select_device


@pytest.fixture
def current_gpus(monkeypatch):
    """Simulate two GPUs, and record each that is made the current device."""
    selected_gpus = []
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(devices, "list_devices", lambda: ["cpu", "cuda:0", "cuda:1", "mps:0"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", selected_gpus.append)
    AcceleratorState._reset_state(True)
    yield selected_gpus
    AcceleratorState._reset_state(True)


@pytest.mark.parametrize("name", ["cpu", "cuda:1"])
def test_selected_device_is_used_for_training(name, current_gpus):
    select_device(name)
    assert get_accelerator().device == torch.device(name)
    assert current_gpus == [torch.device(name)] * (name != "cpu")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cuda:2", "are: cpu, cuda:0, cuda:1"),
        ("gpu", "not available"),
        ("meta", "not available"),
        ("mps", "need the device 'cpu' or 'cuda'"),
        ("cuda:1", "each process needs its own"),
    ],
)
def test_unusable_device_is_rejected(name, message, current_gpus):
    os.environ["WORLD_SIZE"] = "2"
    with pytest.raises(InputError, match=message):
        select_device(name)
