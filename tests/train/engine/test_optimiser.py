import copy

import pytest
import torch
from torch import nn

from sigmadepth.store.config import Optimisation
from sigmadepth.train.engine.optimiser import create_optimiser

SETTINGS = Optimisation(optimiser="muon", learning_rate=0.01, weight_decay=0.1)


def run_steps(model, optimisers, steps):
    for step in steps:
        model(torch.randn(64, 20, generator=torch.Generator().manual_seed(step))).square().mean().backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 40), nn.Tanh(), nn.Linear(40, 20), nn.Linear(20, 16))


def create_test_optimiser(model, precision="float32"):
    groups = [{"params": list(model[0].parameters()), "lr": 0.001}, {"params": list(model[1:].parameters())}]
    return create_optimiser(groups, SETTINGS, precision)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_optimiser_matches_torch_muon_and_adamw(model, precision):
    initial_model = copy.deepcopy(model)
    reference = copy.deepcopy(model)
    adamw_groups = [
        {"params": reference[0].parameters(), "lr": 0.001},
        {"params": [reference[2].bias, *reference[3].parameters()]},
    ]
    muon = torch.optim.Muon([reference[2].weight], 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    run_steps(reference, [muon, torch.optim.AdamW(adamw_groups, 0.01, weight_decay=0.1)], range(3))
    run_steps(model, [create_test_optimiser(model, precision)], range(3))
    for initial, actual, expected in zip(
        *(module.parameters() for module in (initial_model, model, reference)), strict=True
    ):
        assert torch.cosine_similarity((actual - initial).flatten(), (expected - initial).flatten(), 0) > 0.95
        assert (actual - initial).norm().item() == pytest.approx((expected - initial).norm().item(), rel=0.1)


def test_optimiser_resumes_bit_exactly(model):
    optimiser = create_test_optimiser(model)
    run_steps(model, [optimiser], range(2))
    model_copy = copy.deepcopy(model)
    resumed = create_test_optimiser(model_copy)
    resumed.load_state_dict(copy.deepcopy(optimiser.state_dict()))
    run_steps(model, [optimiser], range(2, 4))
    run_steps(model_copy, [resumed], range(2, 4))
    torch.testing.assert_close(model_copy.state_dict(), model.state_dict(), rtol=0, atol=0)
