"""The sharpening operations against float64. tests/ensemble/test_sharpening.py tests their effect on edges."""

from functools import partial

import pytest
import torch
from torch.nn.functional import interpolate

from sigmadepth import fusion

from .cases import LAYOUTS, SHARPENING_OPERATIONS, assert_close, make_inputs, select_arguments

each_operation = pytest.mark.parametrize("name", SHARPENING_OPERATIONS)


def make_scene(size, image_size):
    """Return depth with flat regions and edges, and an image."""
    depth = make_inputs(2, 1, 3, 5)["depth"][:, None]
    depth = interpolate(depth, size) * (1 + 0.01 * make_inputs(2, 1, *size)["variances"])
    return {"depth": depth[:, 0], "image": 0.3 * make_inputs(2, 1, *image_size)["image"]}


def assert_matches_reference(run, function, inputs):
    arguments = select_arguments(function, inputs)
    expected = function(**{name: tensor.double() for name, tensor in arguments.items()})
    actual = run(function, **arguments)
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.double(), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("size", "image_size", "dilations"),
    [
        ((9, 75), (20, 170), (8, 2, 1)),
        ((7, 3), (2, 2), (2,)),
        ((5, 32), (5, 32), (1, 3)),
        ((1, 1), (3, 3), (0,)),
    ],
)
def test_bilateral_filter_matches_float64(run, size, image_size, dilations):
    function = partial(fusion.joint_bilateral_filter, dilations=dilations)
    assert_matches_reference(run, function, make_scene(size, image_size))


@pytest.mark.parametrize(
    ("size", "output_size", "radius"),
    [((9, 75), (35, 101), 3), ((7, 3), None, 2), ((12, 32), (5, 9), 11), ((1, 1), (2, 3), 0)],
)
def test_steepening_matches_float64(run, size, output_size, radius):
    function = partial(fusion.steepen_edges, radius=radius, size=output_size)
    assert_matches_reference(run, function, make_scene(size, (1, 1)))


@each_operation
def test_half_precision_and_strided_inputs(run_fused, name):
    scene = make_scene((6, 11), (9, 7))
    inputs = {
        "depth": LAYOUTS["cropped"](scene["depth"].bfloat16()),
        "image": LAYOUTS["channels-last"](scene["image"].half()),
    }
    assert_matches_reference(run_fused, SHARPENING_OPERATIONS[name], inputs)


@each_operation
def test_nan_stays_in_its_image(run, name):
    inputs = select_arguments(SHARPENING_OPERATIONS[name], make_scene((6, 11), (6, 11)))
    inputs["depth"][1, 0, 0] = torch.nan
    result = run(SHARPENING_OPERATIONS[name], **inputs)
    assert result[0].isfinite().all() and result[1, 0, 0].isnan()


@each_operation
def test_gradients_use_the_reference(name):
    function = SHARPENING_OPERATIONS[name]
    inputs = select_arguments(function, make_scene((6, 11), (6, 11)))
    inputs["depth"].requires_grad_()
    assert torch.autograd.grad(function(**inputs).sum(), inputs["depth"])[0].any()
    with pytest.raises(RuntimeError, match="gradients require the reference"):
        function(**inputs, backend="cpu")


def test_sharpening_compiles_to_one_graph_and_exports():
    class Sharpen(torch.nn.Module):
        def forward(self, depth, image):
            return fusion.steepen_edges(fusion.joint_bilateral_filter(depth, image, (2,)), 1, size=(9, 20))

    inputs = tuple(make_scene((6, 11), (9, 7)).values())
    expected = Sharpen()(*inputs)
    assert_close(torch.compile(Sharpen(), fullgraph=True, backend="aot_eager")(*inputs), expected)
    exported = torch.export.export(Sharpen(), inputs)
    assert "sigmadepth" not in str(exported.graph)
    assert_close(exported.module()(*inputs), expected)
