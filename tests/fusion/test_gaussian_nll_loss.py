"""`gaussian_nll_loss`, compared with the torch function that it replaces."""

import itertools
from functools import partial

import pytest
import torch
from torch.nn.functional import gaussian_nll_loss as torch_gaussian_nll_loss

from sigmadepth import fusion

from .cases import FLOATS, BackendRunner, assert_close, make_upstream_gradient

REDUCTIONS = ["none", "mean", "sum"]


def make_tensors(shape, target_shape=None, var_shape=None):
    """Return (input, target, var). Targets have either sign, and some variances are 0 or below every tested eps."""
    generator = torch.Generator().manual_seed(0)
    input, target, var = (
        torch.randn(shape if override is None else override, generator=generator)
        for override in (None, target_shape, var_shape)
    )
    return input, target, var.square() * (var > -1)


def run_with_gradients(function, tensors, gradient_inputs, **options):
    tensors = [t.detach().requires_grad_(i in gradient_inputs) for i, t in enumerate(tensors)]
    loss = function(*tensors, **options)
    gradients = torch.autograd.grad(
        loss, [tensors[i] for i in gradient_inputs], make_upstream_gradient(loss, 0.5)
    )
    return [result.detach().cpu() for result in (loss, *gradients)]


def assert_matches_torch(run, tensors, gradient_inputs=(0, 2), function=fusion.gaussian_nll_loss, **options):
    expected = run_with_gradients(
        torch_gaussian_nll_loss, [t.double() for t in tensors], gradient_inputs, **options
    )
    actual = run_with_gradients(
        function, map(run.to_device, tensors), gradient_inputs, backend=run.backend, **options
    )
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(), (5,), (5, 5), (5, 5, 5)])
def test_target_and_variance_broadcasting_matches_torch(run, shape, reduction):
    shapes = [shape, (*shape[:-1], 1), shape[:-1]]
    options = itertools.cycle([{}, {"full": True}, {"eps": 0.3}, {"full": True, "eps": 1e-3}])
    for target_shape, var_shape in itertools.product(shapes, shapes):
        tensors = make_tensors(shape, target_shape, var_shape)
        try:
            torch_gaussian_nll_loss(*tensors)
        except ValueError:
            with pytest.raises(ValueError, match="var is of incorrect size"):
                run(fusion.gaussian_nll_loss, *tensors)
        else:
            assert_matches_torch(run, tensors, reduction=reduction, **next(options))


@pytest.mark.parametrize("gradient_inputs", [(0,), (1,), (2,), (0, 1, 2)])
def test_each_argument_has_a_gradient(run, gradient_inputs):
    assert_matches_torch(run, make_tensors((4, 3, 6, 5), (6, 1), (4, 1, 6, 5)), gradient_inputs, eps=0.1)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_channel_slices_match_torch(run, memory_format):
    input, target, var = make_tensors((2, 1, 65, 67))
    input, var = torch.cat([input, var], 1).contiguous(memory_format=memory_format).chunk(2, 1)
    assert_matches_torch(run, (input, target, var), eps=0.1)
    assert_matches_torch(run, (input[:, 0], target[:, 0], var[:, 0]), eps=0.1, reduction="none")


@pytest.mark.parametrize("var", [0.0, 0.5, 2])
def test_scalar_variance_matches_torch(run, var):
    input, target, _ = make_tensors((3, 4))
    assert_close(
        run(fusion.gaussian_nll_loss, input, target, var), torch_gaussian_nll_loss(input, target, float(var))
    )


@pytest.mark.parametrize("target_shape", [(), (6,)])
def test_result_dtype_matches_torch(target_shape):
    dtypes = [*FLOATS, torch.float64]
    for call_dtypes in itertools.product(dtypes, [*dtypes, torch.int64], dtypes):
        input, target, var = make_tensors((6,), target_shape)
        tensors = [t.to(dtype) for t, dtype in zip((input, 3 * target, var + 1), call_dtypes, strict=True)]
        loss = fusion.gaussian_nll_loss(*tensors)
        assert loss.dtype == torch_gaussian_nll_loss(*tensors).dtype, call_dtypes
        assert loss.item() == pytest.approx(
            torch_gaussian_nll_loss(*(t.double() for t in tensors)).item(), rel=1e-2
        )


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("case", ["empty", "nan target", "infinite target", "infinite variance", "no eps"])
def test_edge_cases_match_torch(run, case, reduction):
    input, target, var = make_tensors((0, 3) if case == "empty" else (2, 3))
    target[:1, 0] = {"nan target": torch.nan, "infinite target": torch.inf}.get(case, 0)
    var[:1, 1] = torch.inf if case == "infinite variance" else 0
    options = {"eps": 0 if case == "no eps" else 1e-6, "reduction": reduction}
    actual = run(fusion.gaussian_nll_loss, input, target, var, **options)
    expected = torch_gaussian_nll_loss(input, target, var, **options)
    torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_negative_variance_raises_or_gives_nan(run, reduction):
    input, target, var = make_tensors((3, 40))
    var[2, 37] = -1e-9
    if run.device == "cpu":
        with pytest.raises(ValueError, match="var has negative entry/entries"):
            run(fusion.gaussian_nll_loss, input, target, var, reduction=reduction)
    else:
        assert run(fusion.gaussian_nll_loss, input, target, var, reduction=reduction).isnan().any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"reduction": "abc"}, ValueError, "abc is not valid"),
        ({"var": torch.ones(10, 2, 2)}, ValueError, "var is of incorrect size"),
        ({"var": torch.ones(10, 1, 1)}, ValueError, "var is of incorrect size"),
        ({"var": -1.0}, ValueError, "var has negative entry/entries"),
        ({"target": torch.ones(10, 2, 2)}, RuntimeError, r"\(3\) must match the size of tensor b \(2\)"),
    ],
)
def test_errors_match_torch(change, error, message):
    arguments = dict(zip(("input", "target", "var"), make_tensors((10, 2, 3)), strict=True)) | change
    for function in (torch_gaussian_nll_loss, fusion.gaussian_nll_loss):
        with pytest.raises(error, match=message):
            function(**arguments)


def test_module_matches_torch():
    options = {"full": True, "eps": 0.2, "reduction": "sum"}
    tensors = make_tensors((4, 3), var_shape=(4,))
    assert_close(fusion.GaussianNLLLoss(**options)(*tensors), torch.nn.GaussianNLLLoss(**options)(*tensors))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_compiles_to_one_graph_for_all_sizes(reduction):
    torch.compiler.reset()
    compiled = torch.compile(fusion.gaussian_nll_loss, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_compiled_matches = partial(
        assert_matches_torch, BackendRunner("cpu", "cpu"), function=compiled, reduction=reduction, eps=0.1
    )
    assert_compiled_matches(make_tensors((4, 3), var_shape=(4,)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_compiled_matches(make_tensors((7, 5), var_shape=(7,)))
    input, target, var = make_tensors((4, 3), var_shape=(4,))
    assert compiled(input, target, -1 - var, reduction=reduction).isnan().all()
