"""The CPU and CUDA back ends: the modules compiled from `csrc/`, which take pointers and sizes."""

import contextlib
import functools
import importlib
import importlib.util
import struct
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from .views import RESIZED_TENSOR_COUNTS, Tensors, as_view, get_launch_extent, get_resized_input_sizes

# `Call` and `Dtype` in csrc/call.h.
_MAX_SETTING_COUNT = 16
_MAX_INPUT_COUNT = 8
_MAX_OUTPUT_COUNT = 6
_HEADER = struct.Struct(f"5q{_MAX_SETTING_COUNT}f")
_VIEW = struct.Struct("P4q2i")
_DTYPE_CODES = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.uint8: 3,
    torch.bool: 3,
    torch.int64: 4,
    torch.float64: 5,
}
_DTYPE_CODES_AND_SIZES = {dtype: (code, dtype.itemsize) for dtype, code in _DTYPE_CODES.items()}
_NULL_VIEW = bytes(_VIEW.size)
_FIRST_INPUT_SLOT = 2
_FIRST_OUTPUT_SLOT = 2 + _MAX_INPUT_COUNT
_NULL_CONTEXT = contextlib.nullcontext()  # less overhead than `torch.cuda.device`
# The private call builds no `Stream` object, so it is faster. The public one is the fallback.
_get_current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)


class NativeBackend:
    """A compiled module that runs on the CPU."""

    def __init__(self, module_name: str) -> None:
        self.module_name = f"{__package__}.{module_name}"
        self.is_installed = importlib.util.find_spec(self.module_name) is not None

    @functools.cached_property
    def module(self) -> ModuleType:
        return importlib.import_module(self.module_name)

    def get_unavailable_reason(self, device: torch.device) -> str | None:
        if not self.is_installed:
            return "its module was not compiled: install sigmadepth with pip and a C++17 compiler"
        return self.module.unavailable_reason(0) if device.type == "cpu" else f"the tensors are on {device}"

    def launch(
        self,
        kernel: str,
        target: Tensor | None,
        mask: Tensor | None,
        inputs: Tensors,
        outputs: Tensors,
        settings: Sequence[float],
    ) -> None:
        first_tensor, image_count, member_count, height, width = get_launch_extent(
            kernel, target, inputs, outputs
        )
        resized_slots = {}
        for index, size in get_resized_input_sizes(kernel, inputs, height, width).items():
            resized_slots[_FIRST_INPUT_SLOT + index] = size
            if index < RESIZED_TENSOR_COUNTS[kernel][1]:
                resized_slots[_FIRST_OUTPUT_SLOT + index] = size

        views = [_NULL_VIEW] * (_FIRST_OUTPUT_SLOT + _MAX_OUTPUT_COUNT)
        live_tensors = []  # keeps the copies made by `as_view` alive
        for slot, tensor in enumerate(
            (target, mask, *inputs, *[None] * (_MAX_INPUT_COUNT - len(inputs)), *outputs)
        ):
            if tensor is None:
                continue
            tensor, image_stride, member_stride, pixel_stride = as_view(tensor)
            live_tensors.append(tensor)
            dtype, item_size = _DTYPE_CODES_AND_SIZES[tensor.dtype]
            view_height, view_width = resized_slots.get(slot, (0, 0))
            views[slot] = _VIEW.pack(
                tensor.data_ptr(),
                dtype,
                image_stride * item_size,
                member_stride * item_size,
                pixel_stride * item_size,
                view_height,
                view_width,
            )
        padding = [0.0] * (_MAX_SETTING_COUNT - len(settings))
        call = _HEADER.pack(
            image_count, member_count, height * width, height, width, *settings, *padding
        ) + b"".join(views)

        scratch_bytes = self.module.scratch_bytes(kernel, call)
        scratch = first_tensor.new_empty(scratch_bytes, dtype=torch.uint8) if scratch_bytes else None
        self.run_kernel(kernel, call, 0 if scratch is None else scratch.data_ptr(), first_tensor.get_device())

    def run_kernel(self, kernel: str, call: bytes, scratch: int, device: int) -> None:
        self.module.run(kernel, call, scratch, torch.get_num_threads(), 0, 0)


class CudaBackend(NativeBackend):
    """A compiled module that runs on the tensors' GPU, in torch's current stream."""

    def get_unavailable_reason(self, device: torch.device) -> str | None:
        if not self.is_installed:
            return "its module was not compiled: nvcc was missing, or failed, when sigmadepth was installed"
        if device.type != "cuda":
            return f"the tensors are on {device}" if torch.cuda.is_available() else "torch sees no GPU"
        with torch.cuda.device(device):
            return self.module.unavailable_reason(device.index)

    def run_kernel(self, kernel: str, call: bytes, scratch: int, device: int) -> None:
        with _NULL_CONTEXT if device == torch.cuda.current_device() else torch.cuda.device(device):
            self.module.run(kernel, call, scratch, 0, device, _get_current_stream(device))


def get_instruction_sets() -> list[str]:
    """Return the instruction sets that this processor and the CPU modules support, widest first."""
    widest_first = ["avx512", "avx2", "default"]
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return widest_first[widest_first.index(capability) :] if capability in widest_first else ["default"]


CPU = NativeBackend(f"_cpu_{get_instruction_sets()[0]}")
CUDA = CudaBackend("_cuda")
