"""Back end selection and kernel dispatch.

The fused back ends implement the same kernel names, so the callers of `launch` are independent of the back end.
"""

import functools
import importlib.util
from collections.abc import Sequence
from typing import Protocol, get_args

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..checks import check_choice, is_exporting
from ..constants import BackendName
from . import native
from .views import MAX_RESIZED_SIDE, Tensors


class Backend(Protocol):
    def get_unavailable_reason(self, device: torch.device) -> str | None: ...

    def launch(
        self,
        kernel: str,
        target: Tensor | None,
        mask: Tensor | None,
        inputs: Tensors,
        outputs: Tensors,
        settings: Sequence[float],
    ) -> None: ...


_BACKEND_NAMES = get_args(BackendName)
_HAS_TRITON = importlib.util.find_spec("triton") is not None
# In the order that "auto" tries them. CUDA compiles nothing at run time, and has less launch overhead.
_BACKEND_PRIORITY = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}
_IS_INSTALLED = {"cpu": native.CPU.is_installed, "cuda": native.CUDA.is_installed or _HAS_TRITON}
# Torch has no public API for this. If the private one is removed, transforms are detected by their wrapped
# tensors.
_are_transforms_active = getattr(torch._C, "_are_functorch_transforms_active", lambda: False)


@functools.cache
def _load_backend(name: str) -> Backend:
    if name == "triton":
        from .triton import launcher  # importing Triton is slow

        return launcher
    return native.CPU if name == "cpu" else native.CUDA


@functools.cache
def _get_unavailable_reason(name: str, device: torch.device) -> str | None:
    try:
        return _load_backend(name).get_unavailable_reason(device)
    except ImportError as error:
        return str(error)


@functools.cache
def _resolve_backend(requested: str, device: torch.device) -> str:
    if requested == "auto":
        available = (
            name for name in _BACKEND_PRIORITY[device.type] if _get_unavailable_reason(name, device) is None
        )
        return next(available, "reference")
    if reason := _get_unavailable_reason(requested, device):
        raise RuntimeError(f"backend {requested!r} cannot run: {reason}")
    return requested


def backend_status() -> dict[str, str | None]:
    """Return, for each back end, None if it is available on this machine, or else the reason it is not."""
    cpu = torch.device("cpu")
    default_device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else cpu
    return {
        "cuda": _get_unavailable_reason("cuda", default_device),
        "triton": _get_unavailable_reason("triton", default_device),
        "cpu": _get_unavailable_reason("cpu", cpu),
        "reference": None,
    }


def get_fallback_reason(tensors: Tensors) -> str | None:
    """Return the reason that `tensors` require the reference back end, or None if the kernels support them."""
    if _are_transforms_active():
        return "torch.func transforms require the reference back end"
    if torch.jit.is_tracing():
        return "tracing requires the reference back end"
    is_compiling = torch.compiler.is_compiling()
    for tensor in tensors:
        if tensor is None:
            continue
        if tensor.dtype == torch.float64:
            return "float64 requires the reference back end"
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            return "tensor subclasses require the reference back end"
        if not is_compiling and not _has_storage(tensor):
            return "batched and sparse tensors require the reference back end"
        if forward_ad.unpack_dual(tensor).tangent is not None:
            return "forward-mode gradients require the reference back end"
    return None


def _has_storage(tensor: Tensor) -> bool:
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


def select_backend(
    requested: str, *tensors: Tensor, mask: Tensor | None = None, resized_to: Sequence[int] = ()
) -> str:
    """Return the back end to pass to `launch`, or "reference".

    Args:
        requested: The caller's `backend` argument.
        tensors: The operation's inputs.
        mask: Its mask or pixel weights.
        resized_to: The output (height, width) if any input is resampled, and otherwise ().
    """
    check_choice("backend", requested, _BACKEND_NAMES)
    if requested == "reference" or tensors[0].numel() == 0:
        return "reference"
    device = tensors[0].device
    reason = get_fallback_reason((*tensors, mask))
    for size in (resized_to, *(tensor.shape for tensor in tensors)) if resized_to else ():
        if size[-2] > MAX_RESIZED_SIDE or size[-1] > MAX_RESIZED_SIDE:
            reason = (
                f"resampling a side of more than {MAX_RESIZED_SIDE} pixels requires the reference back end"
            )
    if requested != "auto" and reason:
        raise RuntimeError(f"backend {requested!r} cannot run: {reason}")
    if requested == "auto" and (reason or not _IS_INSTALLED.get(device.type) or is_exporting()):
        return "reference"
    # A compiler cannot trace the probing of devices, so a compiled graph resolves the name when it runs.
    return requested if torch.compiler.is_compiling() else _resolve_backend(requested, device)


def launch(
    backend: str,
    kernel: str,
    target: Tensor | None,
    mask: Tensor | None,
    inputs: Tensors,
    outputs: Tensors,
    settings: Sequence[float] = (),
) -> None:
    """Run `kernel` on `backend`.

    Args:
        backend: A fused back end, from `select_backend`.
        kernel: The kernel's name in csrc/module.h.
        target, mask: Define the valid pixels. A floating-point mask also weights them. Either may be None.
        inputs, outputs, settings: In the order of the operation's enums in `csrc/ops`. An output that is None
            is not computed.
    """
    if torch.compiler.is_compiling():
        # Functionalisation cannot handle None in a list of mutated tensors.
        output_mask = [output is not None for output in outputs]
        present_outputs = [output for output in outputs if output is not None]
        torch.ops.sigmadepth.launch(
            backend, kernel, target, mask, inputs, present_outputs, output_mask, settings
        )
    else:
        _load_backend(backend).launch(kernel, target, mask, inputs, outputs, settings)


# `torch.library.custom_op` would wrap each launch in several layers of Python that only autograd needs.
torch.library.define(
    "sigmadepth::launch",
    "(str backend, str kernel, Tensor? target, Tensor? mask, Tensor?[] inputs, "
    "Tensor(a!)[] outputs, bool[] output_mask, float[] settings) -> ()",
    tags=[torch.Tag.pt2_compliant_tag],
)
torch.library.register_fake("sigmadepth::launch", lambda *arguments: None)


@torch.library.impl("sigmadepth::launch", "default")
def _launch_in_graph(
    backend: str,
    kernel: str,
    target: Tensor | None,
    mask: Tensor | None,
    inputs: Tensors,
    outputs: Sequence[Tensor],
    output_mask: Sequence[bool],
    settings: Sequence[float],
) -> None:
    device = outputs[0].device
    present_outputs = iter(outputs)
    resolved = _resolve_backend(backend, device)
    if resolved == "reference":
        raise RuntimeError(
            f"no fused back end runs on {device}: pass backend='reference'. {backend_status()}"
        )
    slots = [next(present_outputs) if is_present else None for is_present in output_mask]
    _load_backend(resolved).launch(kernel, target, mask, inputs, slots, settings)
