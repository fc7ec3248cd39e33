"""Resized inputs, on every back end, against `F.interpolate` in float64."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.functional import interpolate

from sigmadepth import fusion

from .cases import (
    FLOATS,
    LAYOUTS,
    OTHER_RESIZING_OPERATIONS,
    RESIZING_OPERATIONS,
    BackendRunner,
    allow_sign_changes,
    assert_close,
    assert_matches_float64,
    get_resizing_operation,
    make_resized_inputs,
    measure_allocated_bytes,
    select_arguments,
)

each_operation = pytest.mark.parametrize("name", RESIZING_OPERATIONS)
CPU_RUNNER = BackendRunner("cpu", "cpu")


@pytest.mark.parametrize("name", ["fuse", "meta_loss", "depth_loss", *OTHER_RESIZING_OPERATIONS])
def test_fused_resize_matches_explicit_interpolation(name):
    inputs = make_resized_inputs((7, 9), [(3, 4), (11, 20), (7, 2)])
    function = get_resizing_operation(name, (7, 9))

    def call_after_interpolation(**arguments):
        for key in (
            "logits",
            "depths",
            "variances",
            "log_depth",
            "log_variance",
            "depth",
            "variance",
        ) & arguments.keys():
            stack = arguments[key].reshape(2, -1, *arguments[key].shape[-2:])
            arguments[key] = interpolate(stack, (7, 9), mode="bilinear", align_corners=False)
        return function(**arguments)

    expected = CPU_RUNNER.run_with_gradients(function, inputs, call=call_after_interpolation)
    for key, result in CPU_RUNNER.run_with_gradients(function, inputs).items():
        assert_close(result, expected[key], key)


@pytest.mark.parametrize(
    "sizes",
    [[(3, 4), (4, 9), (4, 9)], [(1, 1), (4, 9), (4, 5)], [(4, 9), (19, 40), (5, 3)]],
    ids=["coarse-logits", "one-pixel-and-full-size", "finer"],
)
@each_operation
def test_values_and_gradients(run, name, sizes):
    inputs = make_resized_inputs((4, 9), sizes, member_count=2)
    assert_matches_float64(run, get_resizing_operation(name, (4, 9)), inputs, factor=-0.5)


@pytest.mark.parametrize(
    "sizes", [[(9, 23), (2, 70), (35, 5)], [(90, 17), (34, 150), (1, 3)]], ids=["coarser", "finer"]
)
@each_operation
def test_several_bands_and_chunks_with_partial_tails(run_fused, name, sizes):
    if run_fused.is_interpreted and name in ("fuse", "meta_loss"):
        pytest.skip("the interpreter is slow, and all kernels iterate over bands with the same code")
    size, image_count, member_count = ((18, 67), 1, 1) if run_fused.is_interpreted else ((35, 67), 2, 2)
    assert_matches_float64(
        run_fused,
        get_resizing_operation(name, size),
        make_resized_inputs(size, sizes, image_count, member_count),
    )


@pytest.mark.parametrize("name", OTHER_RESIZING_OPERATIONS)
def test_every_loss_and_metric_takes_coarse_inputs(run, name):
    size = (3, 9) if run.is_interpreted else (35, 21)
    inputs = make_resized_inputs(size, [(2, 4), (5, 7), size], member_count=2)
    assert_matches_float64(run, get_resizing_operation(name, size), inputs, factor=-0.5)


@pytest.mark.parametrize(
    ("name", "member_count"),
    [("fuse", 2), ("fuse", 6), ("meta_loss", 3), ("meta_loss", 6), ("depth_loss", 1), ("depth_loss", 3)],
)
def test_common_calls_without_a_mask(run_fused, name, member_count):
    """The CUDA back end has separate kernels for these."""
    size = (2, 5) if run_fused.is_interpreted else (70, 21)
    sizes = [(9, 4), size, size] if name == "meta_loss" else [(9, 4) if member_count > 2 else (80, 7)] * 3
    inputs = make_resized_inputs(size, sizes, member_count=member_count) | {"mask": None}
    inputs["logits"] = inputs["logits"].to(torch.bfloat16, memory_format=torch.channels_last)
    gradient_inputs = ["logits", "log_depth", "log_variance"]
    assert_matches_float64(
        run_fused, get_resizing_operation(name, size), inputs, gradient_inputs=gradient_inputs
    )


@pytest.mark.parametrize("member_count", [1, 6, 7, 9])
@pytest.mark.parametrize("name", ["fuse", "meta_loss"])
def test_any_number_of_members(run_fused, name, member_count):
    size = (2, 5) if run_fused.is_interpreted else (37, 5)
    inputs = make_resized_inputs(size, [(5, 2), size, (3, 3)], image_count=1, member_count=member_count)
    assert_matches_float64(run_fused, get_resizing_operation(name, size), inputs)


@pytest.mark.parametrize(
    ("name", "gradient_input"),
    [("meta_loss", "logits"), ("meta_loss", "depths"), ("fuse", "variances"), ("depth_loss", "log_variance")],
)
def test_gradient_of_single_input(run_fused, name, gradient_input):
    inputs = make_resized_inputs((4, 9), [(2, 3), (4, 9), (3, 5)], image_count=1, member_count=2)
    assert_matches_float64(
        run_fused, get_resizing_operation(name, (4, 9)), inputs, gradient_inputs=[gradient_input]
    )


@pytest.mark.parametrize("name", RESIZING_OPERATIONS)
def test_any_mixture_of_sizes_dtypes_and_strides(run_fused, name, monkeypatch):
    if name == "gradient_loss":
        allow_sign_changes(monkeypatch)
    max_height, max_width, example_count = (4, 20, 2) if run_fused.is_interpreted else (70, 70, 25)
    if run_fused.backend == "triton":  # which compiles anew for each mixture
        example_count = min(example_count, 6)

    @settings(
        max_examples=example_count, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(data=st.data())
    def check_example(data):
        any_size = st.tuples(st.integers(1, max_height), st.integers(1, max_width))
        size = data.draw(any_size)
        sizes = [data.draw(any_size | st.just(size)) for _ in range(3)]
        inputs = make_resized_inputs(size, sizes, member_count=data.draw(st.integers(2, 5)))
        # One pixel of a saturated softmax has too small a gradient to compare.
        inputs = select_arguments(
            get_resizing_operation(name, size), inputs | {"variances": inputs["variances"] + 0.5}
        )
        for key, tensor in inputs.items():
            if tensor.is_floating_point():
                tensor = tensor.to(data.draw(st.sampled_from(FLOATS)))
            inputs[key] = LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](tensor)
        # The factor is a loss scale, which keeps float16 gradients above their subnormals.
        assert_matches_float64(
            run_fused, get_resizing_operation(name, size), inputs, factor=1.0 if name == "fuse" else 64.0
        )

    check_example()


@pytest.mark.parametrize("name", ["meta_loss", "depth_loss"])
def test_inputs_read_only_by_invalid_pixels_are_ignored(run, name):
    inputs = make_resized_inputs((4, 24), [(2, 6)] * 3, member_count=2)
    inputs["target"][..., 12:] = 0
    expected = run.run_with_gradients(get_resizing_operation(name, (4, 24)), inputs)
    for key in expected.keys() & inputs.keys():
        inputs[key][..., 4:] = torch.nan
    for key, result in run.run_with_gradients(get_resizing_operation(name, (4, 24)), inputs).items():
        assert torch.equal(result, expected[key]), key


@each_operation
def test_cpu_results_are_independent_of_thread_count(name):
    inputs = make_resized_inputs((150, 170), [(40, 33), (7, 90), (200, 200)])
    thread_count = torch.get_num_threads()
    results = []
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            results.append(CPU_RUNNER.run_with_gradients(get_resizing_operation(name, (150, 170)), inputs))
    finally:
        torch.set_num_threads(thread_count)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["meta_loss", "depth_loss"])
def test_resizing_allocates_no_full_size_tensor(name):
    inputs = make_resized_inputs((256, 256), [(32, 32)] * 3)
    allocated = measure_allocated_bytes(
        lambda: CPU_RUNNER.run_with_gradients(get_resizing_operation(name, (256, 256)), inputs)
    )
    assert 0 < allocated < inputs["target"].nbytes / 2


def test_kernels_support_max_resized_side(run_fused):
    if run_fused.is_interpreted:
        pytest.skip("the interpreter is slow")
    for size, other in [((1, 2**15 - 1), (1, 2**15 - 2)), ((2**15 - 2, 1), (2**15 - 1, 1))]:
        inputs = make_resized_inputs(size, [other] * 3, image_count=1, member_count=1)
        assert_matches_float64(run_fused, get_resizing_operation("depth_loss", size), inputs)


def test_side_above_max_falls_back_to_reference():
    stack = torch.ones(1, 1, 1, 2)
    assert_close(fusion.fuse(stack, stack, stack, size=(1, 2**15)), torch.ones(1, 1, 2**15))
    with pytest.raises(RuntimeError, match="32767"):
        fusion.fuse(stack, stack, stack, size=(1, 2**15), backend="cpu")
