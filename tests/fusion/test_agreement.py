"""Every operation on every back end, against the reference in float64."""

import itertools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from .cases import (
    DIFFERENTIABLE_OPERATIONS,
    FLOATS,
    LAYOUTS,
    OPERATIONS,
    REPRESENTATIVE_OPERATIONS,
    BackendRunner,
    assert_close,
    assert_matches_float64,
    is_prediction,
    make_inputs,
)

ENSEMBLE_OPERATIONS = ["fuse-all-precision", "meta_loss-scaled", "oracle_argmin", "compare_rules"]


@pytest.mark.parametrize("name", OPERATIONS)
def test_values_and_gradients(run, name):
    assert_matches_float64(run, OPERATIONS[name], make_inputs())


@pytest.mark.parametrize("name", REPRESENTATIVE_OPERATIONS)
def test_several_chunks_with_partial_tail(run_fused, name):
    inputs = make_inputs(member_count=2, height=83, width=101) | {"mask": None}
    assert_matches_float64(run_fused, OPERATIONS[name], inputs)


@pytest.mark.parametrize("member_count", [1, 4, 6, 9, 16, 19])
@pytest.mark.parametrize("name", ENSEMBLE_OPERATIONS)
def test_any_number_of_members(run_fused, name, member_count):
    assert_matches_float64(run_fused, OPERATIONS[name], make_inputs(image_count=1, member_count=member_count))


@pytest.mark.parametrize("layout", list(LAYOUTS)[1:])
@pytest.mark.parametrize("name", ["meta_loss-scaled", "gnll-none"])
def test_strided_layouts(run_fused, name, layout):
    inputs = {
        key: LAYOUTS[layout](t)
        for key, t in make_inputs(member_count=6, height=8, width=10).items()
        if t.dim() > 1
    }
    assert_matches_float64(run_fused, OPERATIONS[name], inputs)


@pytest.mark.parametrize("axis", [0, 1, 3], ids=["images", "members", "pixels"])
def test_offsets_exceed_int32(run_fused, axis):
    if run_fused.device != "cpu":
        pytest.skip("test_gpu.py does this with full-size tensors")
    inputs = make_inputs(3, 3, 1, 3)
    strides = [9, 3, 3, 1]
    strides[axis] = 2**30 + 64
    wide_strided = torch.empty_strided(
        (3, 3, 1, 3), strides, dtype=torch.bfloat16
    )  # only a few pages are touched
    inputs["depths"] = wide_strided.copy_(inputs["depths"])
    assert_matches_float64(run_fused, OPERATIONS["oracle_argmin"], inputs)


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_channels_last_logits_over_several_tiles(run_fused, dtype):
    inputs = make_inputs(member_count=5, height=21, width=27)
    inputs["logits"] = inputs["logits"].to(dtype, memory_format=torch.channels_last)
    results = assert_matches_float64(
        run_fused, OPERATIONS["meta_loss-scaled"], inputs, gradient_inputs=["logits"]
    )
    assert results["logits"].stride() == inputs["logits"].stride()


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("name", REPRESENTATIVE_OPERATIONS)
def test_half_precision(run, name, dtype):
    inputs = {key: t.to(dtype) if t.is_floating_point() else t for key, t in make_inputs().items()}
    assert_matches_float64(run, OPERATIONS[name], inputs)


def test_float16_gradient_overflows_to_infinity(run):
    inputs = make_inputs(height=9, width=11)
    inputs["variance"] = inputs["variance"].half()
    assert (
        assert_matches_float64(run, OPERATIONS["gnll-none"], inputs, factor=256.0)["variance"].isinf().any()
    )


@pytest.mark.parametrize("member_count", [3, 6])
@pytest.mark.parametrize("name", [*REPRESENTATIVE_OPERATIONS, "gnll-none", "gnll-weighted"])
def test_half_precision_in_aligned_runs_over_several_chunks(run_fused, name, member_count):
    """The CUDA back end loads these two or four pixels at a time."""
    size = (4, 5) if run_fused.is_interpreted else (68, 71)
    inputs = make_inputs(2, member_count, *size)
    for key, dtype in zip(inputs, itertools.cycle(FLOATS[1:])):
        if inputs[key].is_floating_point() and key != "variance":
            inputs[key] = inputs[key].to(dtype)
    if member_count == 6:
        inputs |= {"target": make_inputs(2, member_count, *size)["target"], "mask": None}
    assert_matches_float64(run_fused, OPERATIONS[name], inputs, factor=1.0 if "-" in name else 64.0)


@pytest.mark.parametrize("name", ["gnll-none", "sirmse", "depth_loss", "meta_loss-scaled", "depth_metrics"])
def test_unbatched_image_with_uint8_mask(run, name):
    inputs = make_inputs(image_count=1)
    unbatched = {key: tensor[0] for key, tensor in inputs.items()} | {"mask": inputs["mask"][0].byte() * 128}
    actual, expected = (run.run_with_gradients(OPERATIONS[name], case) for case in (unbatched, inputs))
    for key, result in actual.items():
        has_batch = expected[key].dim() > 0 and name != "depth_metrics"
        assert_close(result, expected[key][0] if has_batch else expected[key], key)


@settings(max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_mixture_of_sizes_dtypes_and_strides(run_fused, data):
    function = OPERATIONS[data.draw(st.sampled_from(list(OPERATIONS)))]
    sizes = data.draw(st.tuples(st.integers(1, 3), st.integers(1, 7), st.integers(1, 24), st.integers(1, 24)))
    inputs = make_inputs(*sizes, seed=data.draw(st.integers(0, 1000)))
    for name, tensor in inputs.items():
        if tensor.is_floating_point():
            tensor = tensor.to(data.draw(st.sampled_from(FLOATS)))
        inputs[name] = (
            LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](tensor) if tensor.dim() > 1 else tensor
        )
    # The second is a loss scale, which keeps float16 gradients above their subnormals.
    factors = [64.0] if torch.float16 in (t.dtype for t in inputs.values()) else [1.0, -0.5]
    assert_matches_float64(run_fused, function, inputs, factor=data.draw(st.sampled_from(factors)))


@pytest.mark.parametrize("name", [name for name in OPERATIONS if not name.startswith("fuse")])
def test_values_at_invalid_pixels_are_ignored(run, name):
    inputs = make_inputs()
    invalid = ~(inputs["mask"] & (inputs["target"] > 0) & inputs["target"].isfinite())
    invalid_values = (
        torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -1, 1e38, 1e-40]).repeat(18).view(2, 7, 9)
    )

    def expand_like(tensor, other):
        return tensor[:, None].expand_as(other) if other.dim() == 4 else tensor

    corrupted = {
        key: torch.where(expand_like(invalid, t), expand_like(invalid_values, t), t)
        if is_prediction(key, t)
        else t
        for key, t in inputs.items()
    }
    expected = run.run_with_gradients(OPERATIONS[name], inputs)
    actual = run.run_with_gradients(OPERATIONS[name], corrupted)
    for key, result in actual.items():
        assert torch.equal(result, expected[key]), key
        if key in inputs:
            assert not result[expand_like(invalid, result)].any(), key


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE_OPERATIONS if not name.startswith("fuse")])
def test_loss_is_zero_without_valid_pixels(run, name):
    inputs = make_inputs() | {"target": torch.full((2, 7, 9), torch.nan)}
    for result in run.run_with_gradients(OPERATIONS[name], inputs).values():
        assert not result.any()


@pytest.mark.parametrize("sizes", [(0, 3, 4, 5), (2, 3, 0, 5)])
@pytest.mark.parametrize("name", REPRESENTATIVE_OPERATIONS)
def test_empty_tensors(name, sizes):
    assert_matches_float64(BackendRunner("cpu", "cpu"), OPERATIONS[name], make_inputs(*sizes))


@pytest.mark.parametrize("name", REPRESENTATIVE_OPERATIONS)
def test_cpu_results_are_independent_of_thread_count(name):
    inputs = make_inputs(3, 2, 150, 170)
    results = []
    thread_count = torch.get_num_threads()
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(BackendRunner("cpu", "cpu").run_with_gradients(OPERATIONS[name], inputs))
    finally:
        torch.set_num_threads(thread_count)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)
