"""`sigmadepth doctor`."""

import platform
from importlib.metadata import version

from sigmadepth.cli.terminal import print_escaped


def doctor() -> None:
    """Show versions, devices, and which kernel back ends can run here, or why not."""
    import torch

    from sigmadepth import fusion

    versions = [f"{name} {version(name)}" for name in ("sigmadepth", "torch", "transformers")]
    print_escaped(f"{', '.join(versions)}, Python {platform.python_version()}")
    print_escaped(f"CPU: {platform.machine()}, {torch.get_num_threads()} threads")
    print_escaped(
        f"GPU: {', '.join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))) or 'none'}"
    )
    for name, reason in fusion.backend_status().items():
        print_escaped(f"{name}: {'ready' if reason is None else f'unavailable, {reason}'}")
