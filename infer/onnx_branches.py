"""Merges ONNX models for several image sizes into one, which selects a branch by its input's shape."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

type Size = tuple[int, int]


def merge_models(models: Mapping[Size, ir.Model]) -> ir.Model:
    """Return one model with the weights stored once. The `models`, which it consumes, differ only in image size."""
    first, *others = models.values()
    if not others:
        return first
    inputs = [_declare_dynamic(value) for value in first.graph.inputs]
    outputs = [_declare_dynamic(value) for value in first.graph.outputs]
    opsets = {domain: version for model in models.values() for domain, version in model.opset_imports.items()}
    graph = ir.Graph(inputs, [], nodes=[], opset_imports=opsets, name="main_graph")
    branches = [
        _convert_to_branch(model.graph, graph, f"size{index}") for index, model in enumerate(models.values())
    ]

    tape = ir.tape.Tape(graph)

    def create_constant(values: object) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.array(values, np.int64))})

    is_equal = tape.op("Equal", [tape.op("Shape", inputs[:1], {"start": 2}), create_constant(list(models))])
    matches = tape.op(
        "ReduceMin",
        [tape.op("Cast", [is_equal], {"to": ir.DataType.INT64}), create_constant([1])],
        {"keepdims": 0},
    )
    # Without a match this node fails, and the runtime's error message quotes its name.
    message = f"image must have one of the exported sizes: {', '.join(f'{w}x{h}' for h, w in models)}"
    index = tape.op("Reshape", [tape.op("NonZero", [matches]), create_constant([1])], name=message)
    conditions = [tape.op("Equal", [index, create_constant([number])]) for number in range(len(others))]

    selected = branches[-1]
    for number in reversed(range(len(others))):
        attributes = {"then_branch": branches[number], "else_branch": selected}
        results = [ir.val(f"if{number}/{output.name}", ir.DataType.FLOAT) for output in outputs]
        node = ir.node("If", [conditions[number]], attributes, outputs=results if number else outputs)
        if number:
            selected = ir.Graph([], results, nodes=[node], name=f"if{number}")
    graph.append(node)
    graph.outputs.extend(outputs)
    merged = ir.Model(graph, ir_version=first.ir_version, producer_name=first.producer_name)
    passes.DeduplicateHashedInitializersPass()(merged)
    return merged


def _declare_dynamic(value: ir.Value) -> ir.Value:
    assert value.shape is not None
    dimensions = list(value.shape) if len(value.shape) == 1 else [*value.shape[:-2], "height", "width"]
    return ir.val(value.name, value.dtype, ir.Shape(dimensions))


def _convert_to_branch(branch: ir.Graph, parent: ir.Graph, prefix: str) -> ir.Graph:
    """Make `branch` read the inputs of `parent`, move its weights there, and give its values unique names."""
    for inner, outer in zip(branch.inputs, parent.inputs, strict=True):
        inner.replace_all_uses_with(outer)
    branch.inputs.clear()
    for name in list(branch.initializers):
        weight = branch.initializers.pop(name)
        weight.name = f"{prefix}/{name}"
        parent.register_initializer(weight)
    for node in branch.all_nodes():
        node.name = f"{prefix}/{node.name}"
        for output in node.outputs:
            output.name = output.name and f"{prefix}/{output.name}"
    branch.name = prefix
    return branch
