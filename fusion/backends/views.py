"""The kernels' view of a tensor: [images, members, pixels], with a stride for each."""

from collections.abc import Sequence

from torch import Tensor

type Tensors = Sequence[Tensor | None]
type View = tuple[Tensor, int, int, int]

# For each kernel that resizes, the number of leading inputs that may be resized, and of leading outputs that
# are their gradients. These are `kResizedInputCount` and `kResizedOutputCount` in csrc/ops.
RESIZED_TENSOR_COUNTS = {
    "fuse": (3, 0),
    "fuse_backward": (3, 3),
    "meta_loss": (3, 3),
    "depth_loss": (2, 0),
    "depth_loss_backward": (2, 2),
    "nll": (2, 2),
    "silog": (1, 0),
    "silog_backward": (1, 1),
    "gradient_loss": (1, 0),
    "oracle_argmin": (1, 0),
    "depth_metrics": (1, 0),
    "compare_rules": (3, 0),
    "pavpu_keys": (2, 0),
    "uncertainty_sums": (2, 0),
    "uncertainty_histograms": (2, 0),
    "joint_bilateral_filter": (1, 0),
    "blend_edges": (1, 0),
}
# The output that has a launch's size, for the kernels in which neither a target nor the last input has it.
_SIZE_OUTPUTS = {"fuse": 1, "blend_edges": 0}
MAX_RESIZED_SIDE = 2**15 - 1  # so that the kernels' coordinates fit in 32 bits


def as_view(tensor: Tensor) -> View:
    """Return `tensor` and its strides. Copy it only if it is lazy, or if its pixels have no uniform stride."""
    if tensor.is_neg() or not tensor.data_ptr():  # a lazy negation, or a ZeroTensor with no storage
        tensor = tensor.new_empty(tensor.shape).copy_(tensor)
    strides = tensor.stride()
    if len(strides) < 3:
        return tensor, strides[0] if strides else 0, 0, 0
    shape = tensor.shape
    pixel_stride = strides[-1] if shape[-1] > 1 else strides[-2]
    if shape[-2] > 1 and strides[-2] != shape[-1] * pixel_stride:
        return as_view(tensor.contiguous())
    return tensor, strides[0], strides[1] if len(strides) == 4 else 0, pixel_stride


def get_launch_extent(
    kernel: str, target: Tensor | None, inputs: Tensors, outputs: Tensors
) -> tuple[Tensor, int, int, int, int]:
    """Return a tensor on the kernel's device, and the image count, member count, height and width of the launch."""
    first_tensor = inputs[0] if inputs else target
    assert first_tensor is not None
    if kernel in _SIZE_OUTPUTS:
        target = outputs[_SIZE_OUTPUTS[kernel]]
    elif target is None:
        target = [tensor for tensor in inputs if tensor is not None][-1]
    assert target is not None
    shape = first_tensor.shape
    size = target.shape
    return first_tensor, shape[0], shape[1] if len(shape) == 4 else 1, size[-2], size[-1]


def get_resized_input_sizes(
    kernel: str, inputs: Tensors, height: int, width: int
) -> dict[int, tuple[int, int]]:
    """Return the height and width of each input that the kernel must resize, by the input's index."""
    sizes = {}
    for index in range(RESIZED_TENSOR_COUNTS[kernel][0] if kernel in RESIZED_TENSOR_COUNTS else 0):
        shape = inputs[index].shape  # type: ignore[union-attr]
        if shape[-2] != height or shape[-1] != width:
            sizes[index] = shape[-2], shape[-1]
    return sizes
