"""The operations under PyTorch's compilers, exporters and transforms."""

import subprocess
import sys
from functools import partial

import pytest
import torch

from sigmadepth import fusion

from .cases import (
    ALL_OUTPUTS,
    OPERATIONS,
    RESIZING_OPERATIONS,
    BackendRunner,
    assert_close,
    assert_matches_float64,
    get_resizing_operation,
    make_inputs,
    make_resized_inputs,
    select_arguments,
)

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
STACKS = ("logits", "depths", "variances")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OPERATIONS)
def test_compiles_to_one_graph_for_all_sizes(name, device):
    def call(**arguments):
        return OPERATIONS[name](**arguments)

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    runner = BackendRunner(device, device)
    assert_matches_float64(runner, OPERATIONS[name], make_inputs(), call=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches_float64(runner, OPERATIONS[name], make_inputs(4, 5, 11, 6), call=compiled, factor=2.0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", RESIZING_OPERATIONS)
def test_resizing_compiles_to_one_graph_for_all_sizes(name, device):
    def call(template, **arguments):
        return get_resizing_operation(name, template.shape)(**arguments)

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, size, input_size in [("default", (7, 9), (4, 5)), ("fail_on_recompile", (40, 21), (6, 8))]:
        inputs = make_resized_inputs(size, [input_size] * 3)
        bound_call = partial(compiled, torch.empty(size))
        with torch.compiler.set_stance(stance):
            assert_matches_float64(
                BackendRunner(device, device),
                get_resizing_operation(name, size),
                inputs,
                call=bound_call,
                factor=2.0,
            )


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_meta_loss_with_logit_gradient_only(device):
    function = OPERATIONS["meta_loss-scaled"]
    inputs = make_inputs()
    inputs["logits"] = inputs["logits"].bfloat16()
    compiled = torch.compile(lambda **arguments: function(**arguments), fullgraph=True, backend="aot_eager")
    assert_matches_float64(
        BackendRunner(device, device), function, inputs, call=compiled, gradient_inputs=["logits"], factor=3.0
    )


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_graph_uses_kernels_by_default(device):
    targets = []
    ones = torch.ones(1, 2, 2, device=device)

    def record_targets(graph, inputs):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    torch.compile(lambda x: fusion.gnll(x, x, x), fullgraph=True, backend=record_targets)(ones)
    assert torch.ops.sigmadepth.launch in targets


@pytest.mark.parametrize("device", DEVICES)
def test_inductor_compiles_graph_with_kernels(device):
    def compute_objective(logits, depths, variances, log_depth, log_variance, target, mask, backend):
        depth, variance = fusion.fuse(logits, depths, variances, return_variance=True, backend=backend)
        loss = fusion.meta_loss(logits, depths, variances, target, mask=mask, backend=backend)
        return (
            loss
            + fusion.gnll(depth, variance, target, backend=backend)
            + fusion.sirmse(depth, target, backend=backend)
            + fusion.depth_loss(log_depth[:, ::2], log_variance, target, backend=backend)
            + fusion.meta_loss(logits[..., :4], depths, variances, target, enlarge=True, backend=backend)
        )

    inputs = make_inputs()
    inputs["logits"] = inputs["logits"].contiguous(memory_format=torch.channels_last)
    assert_matches_float64(
        BackendRunner("auto", device),
        compute_objective,
        inputs,
        call=torch.compile(compute_objective, fullgraph=True),
    )


@pytest.mark.parametrize("device", DEVICES)
def test_opcheck(device):
    inputs = {name: tensor.to(device) for name, tensor in make_inputs().items()}
    kernel_inputs = [*(inputs[name] for name in STACKS), *[None] * 5]
    kernel_outputs = [torch.zeros_like(inputs["logits"]), torch.zeros((), device=device)]
    output_mask = [True, False, False, False, True, False]
    settings = [1.0, 1.0, 0.0, 1.0, 0.1, 0.1]
    arguments = (
        "auto",
        "meta_loss",
        inputs["target"],
        inputs["mask"],
        kernel_inputs,
        kernel_outputs,
        output_mask,
        settings,
    )
    assert set(torch.library.opcheck(torch.ops.sigmadepth.launch, arguments).values()) == {"SUCCESS"}


def test_onnx_export_falls_back_to_reference():
    pytest.importorskip("onnxruntime")
    module = fusion.Fuse(size=(12, 20), tau=0.7, **ALL_OUTPUTS).eval()
    stacks = tuple(make_inputs()[name] for name in STACKS)
    program = torch.onnx.export(module, stacks, dynamo=True, verbose=False)
    for actual, expected in zip(program(*stacks), module(*stacks), strict=True):
        assert_close(actual, expected)


def test_exported_fuse_supports_dynamic_size():
    class FuseAtImageSize(torch.nn.Module):
        def forward(self, image, *stacks):
            return fusion.fuse(*stacks, size=image.shape, split_variance=True)

    module = FuseAtImageSize()
    stacks = [make_inputs()[name] for name in STACKS]
    shapes = torch.export.ShapesCollection()
    shapes[image := torch.empty(7, 9)] = [
        torch.export.Dim(side, min=2, max=4096) for side in ("height", "width")
    ]
    exported = torch.export.export(module, (image, *stacks), dynamic_shapes=shapes).module()
    for image in (torch.empty(7, 9), torch.empty(30, 4)):
        torch.testing.assert_close(exported(image, *stacks), module(image, *stacks), rtol=1e-4, atol=1e-4)


def test_function_transforms_fall_back_to_reference():
    inputs = make_inputs()
    gradient = torch.func.grad(fusion.sirmse)(inputs["depth"], inputs["target"], mask=inputs["mask"])
    assert_close(gradient, BackendRunner("cpu", "cpu").run_with_gradients(fusion.sirmse, inputs)["depth"])


def test_other_devices_fall_back_to_reference():
    stack = torch.empty(2, 3, 4, 5, device="meta")
    assert fusion.fuse(stack, stack, stack).shape == (2, 4, 5)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (fusion.Fuse, "fuse"),
        (fusion.MetaLoss, "meta_loss-precision"),
        (fusion.DepthLoss, "depth_loss"),
        (fusion.GradientLoss, "gradient_loss"),
        (fusion.GNLLLoss, "gnll-beta-sum"),
        (fusion.LaplaceNLLLoss, "laplace_nll"),
        (fusion.SiRMSELoss, "sirmse"),
        (fusion.SILogLoss, "silog-none"),
        (fusion.OracleArgmin, "oracle_argmin"),
    ],
)
def test_modules_call_their_functions(module, name):
    function = OPERATIONS[name]
    arguments = select_arguments(function, make_inputs())
    assert torch.equal(module(**function.keywords)(**arguments), function(**arguments))


def test_transforms_are_detected_without_private_api(monkeypatch):
    monkeypatch.setattr(fusion.backends, "_are_transforms_active", lambda: False)
    test_function_transforms_fall_back_to_reference()


def test_import_and_call_load_no_third_party_modules():
    program = """
import sys, torch
before = set(sys.modules)
from sigmadepth import fusion
fusion.sirmse(torch.ones(1, 2, 2), torch.ones(1, 2, 2))
print([name for name in set(sys.modules) - before if not name.startswith("sigmadepth")])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
