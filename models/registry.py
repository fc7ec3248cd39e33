"""Builds a network from its spec."""

from importlib import import_module
from typing import Any

from sigmadepth.models.depth_net import DepthNet
from sigmadepth.models.spec import NetworkSpec


def build_network(spec: NetworkSpec, architecture: dict[str, Any] | None = None) -> DepthNet:
    """Build a network that is ready to train or, given a stored `architecture`, one to load weights into.

    Each family is a module in `networks` that has a function `build_network(spec, architecture)`.

    Args:
        spec: The network's settings.
        architecture: The stored output of `DepthNet.architecture`. If it is set, nothing is downloaded.
    """
    network: DepthNet = import_module(f"sigmadepth.models.networks.{spec.family}").build_network(
        spec, architecture
    )
    # Only the declared limits are checked here. A family's override may run the network, which needs weights.
    DepthNet.check_size(network, spec.size)
    return network
