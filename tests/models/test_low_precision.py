import copy

import pytest
import torch

from sigmadepth.models import low_precision
from sigmadepth.models.low_precision import convert_to_bfloat16


@pytest.mark.parametrize("can_pack", [True, False])
@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_converted_layers_match_autocast_after_weight_updates(monkeypatch, can_pack, bias):
    if can_pack and not low_precision._can_pack():
        pytest.skip("oneDNN cannot pack bfloat16 weights here")
    monkeypatch.setattr(low_precision, "_can_pack", lambda: can_pack)
    torch.manual_seed(0)
    converted = torch.nn.Linear(256, 300, bias)
    inputs = torch.randn(2, 256, 3, 5).movedim(1, -1)
    convert_to_bfloat16([converted], keep_values=False)
    for _ in range(2):
        reference = torch.nn.Linear(256, 300, bias)
        converted.load_state_dict(reference.state_dict())
        with torch.autocast("cpu", torch.bfloat16):
            for layer in (converted, converted, converted, copy.deepcopy(converted)):
                torch.testing.assert_close(layer(inputs), reference(inputs), rtol=0.02, atol=0.01)
        assert (
            converted in low_precision._PACKED_WEIGHTS
            and low_precision._PACKED_WEIGHTS[converted].weight is not None
        ) == can_pack
    torch.testing.assert_close(converted.float()(inputs), reference(inputs), rtol=0.02, atol=0.01)
