import pytest


@pytest.fixture(scope="session")
def frozen_config(quick_config, pretrained):
    """Return a factory of configs like the default preset: a light decoder, dropout, a frozen encoder and Muon."""
    network = {
        "backbone": pretrained.dinov2,
        "size": [28, 42],
        "decoder": "light",
        "width": 24,
        "dropout": 0.2,
    }
    training = {
        "encoder_learning_rate": 0,
        "optimiser": "muon",
        "gradient_weight": 8,
        "epochs": 3,
        "batch_size": 4,
    }
    settings = {"keep_aspect": True, "experts": None, "ood": {"default": None}}
    return lambda **changes: quick_config(
        base={"network": network, "training": training}, **settings | changes
    )
