"""Replay functions as CUDA graphs, which launch all their kernels in one call.

A graph repeats only the captured kernels, so it silently gives wrong results for a function that computes on the
host. A graph is therefore used only after its results have matched eager execution on new inputs.
"""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from sigmadepth.common.cuda_graphs import CudaGraphRecorder

log = logging.getLogger(__name__)

# The tensors that a function may modify in place, grouped by the magnitude of their values.
type State = dict[str, list[Tensor]]

# Further input shapes run eagerly.
MAX_GRAPH_COUNT = 32
CALLS_PER_COMPARISON = 256
# Above this many shapes, the entries without a captured graph are evicted.
_MAX_TRACKED_SHAPES = 1000


@dataclass
class _Graph:
    call_count: int = 0
    inputs: dict[str, Tensor] = field(default_factory=dict)
    replay: Any = None
    result: Any = None

    def run(self, inputs: dict[str, Tensor]) -> Any:
        for name, tensor in inputs.items():
            self.inputs[name].copy_(tensor)
        self.replay()
        # All graphs share a memory pool, so the next replay of any graph overwrites `result`.
        return tree_map(torch.clone, self.result)


class CudaGraphReplayer:
    """Calls functions of named tensors, with one graph for each function and each set of input shapes.

    The first two calls run eagerly, and the second is also captured. The third call, and one in every
    `CALLS_PER_COMPARISON` after it, compares a replay with eager execution. All other calls only replay. After a
    failed capture or a mismatch, that function always runs eagerly.

    Args:
        device: The device of the functions' tensors.
        get_state: Returns the tensors that the functions modify in place, which must be the same objects from the
            second call on.
        tolerance: The maximum error of a replay, as a fraction of the norm of a result or of the state's change.
    """

    def __init__(self, device: torch.device, get_state: Callable[[], State], tolerance: float) -> None:
        self.device = device
        self.get_state = get_state
        self.tolerance = tolerance
        self.recorder = CudaGraphRecorder()
        self.graphs: dict[object, _Graph] = {}
        self.eager_functions: set[str] = set()

    def __call__[T](self, function: Callable[..., T], settings: Hashable = None, /, **inputs: Tensor) -> T:
        """Return `function(**inputs)`, a tensor or a list of tensors. `settings` holds its non-tensor dependencies."""
        key = (
            function.__name__,
            settings,
            *((name, tensor.shape, tensor.dtype) for name, tensor in inputs.items()),
        )
        graph = self.graphs.get(key)
        if graph is None or graph.replay is None:
            captured_graphs = {graph_key: graph for graph_key, graph in self.graphs.items() if graph.replay}
            if len(self.graphs) >= _MAX_TRACKED_SHAPES:
                self.graphs = captured_graphs
            graph = self.graphs.setdefault(key, _Graph()) if len(captured_graphs) < MAX_GRAPH_COUNT else None
        if graph is None or function.__name__ in self.eager_functions:
            return function(**inputs)
        graph.call_count += 1
        if graph.call_count % CALLS_PER_COMPARISON == 3:
            return self._verify_replay(graph, function, inputs)
        if graph.call_count > 3:
            return graph.run(inputs)
        result, synchronised = self.recorder.warm_up(lambda: function(**inputs))
        if graph.call_count == 2 and synchronised:  # the first call may synchronise during initialisation
            self._disable_graphs(function, "it synchronises the GPU with the host", logging.INFO)
        elif graph.call_count == 2:
            graph.inputs = {name: tensor.clone() for name, tensor in inputs.items()}
            try:
                graph.replay, graph.result = self.recorder.record(lambda: function(**graph.inputs))
            except RuntimeError as error:
                self._disable_graphs(function, f"recording failed ({error})", logging.WARNING)
        return result

    def _verify_replay(self, graph: _Graph, function: Callable[..., Any], inputs: dict[str, Tensor]) -> Any:
        """Run `graph` and then `function` from the same state, and keep the effects of `function`."""
        state = {name: [tensor.detach() for tensor in tensors] for name, tensors in self.get_state().items()}
        initial_state = _clone_state(state)
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            replayed = _label_results(graph.run(inputs)) | _clone_state(state)
        for name, tensors in state.items():
            for tensor, initial_tensor in zip(tensors, initial_state[name], strict=True):
                if not tensor.equal(initial_tensor):
                    tensor.copy_(initial_tensor)
        result = function(**inputs)
        state |= _label_results(result)
        initial_state |= _label_results(tree_map(torch.zeros_like, result))
        for name, tensors in state.items():
            max_error = self.tolerance * _compute_l2_distance(tensors, initial_state[name])
            if not _compute_l2_distance(tensors, replayed[name]) <= max_error:
                self._disable_graphs(function, f"a replay differed in its {name}", logging.WARNING)
                break
        return result

    def _disable_graphs(self, function: Callable[..., Any], reason: str, level: int) -> None:
        log.log(level, "A function runs without CUDA graphs, since %s.", reason)
        self.eager_functions.add(function.__name__)


def _label_results(result: Any) -> State:
    return {f"result {index}": [tensor] for index, tensor in enumerate(tree_leaves(result))}


def _clone_state(state: State) -> State:
    return {name: [tensor.clone() for tensor in tensors] for name, tensors in state.items()}


def _compute_l2_distance(first_tensors: list[Tensor], second_tensors: list[Tensor]) -> float:
    squares = (
        (first.double() - second.double()).square().sum()
        for first, second in zip(first_tensors, second_tensors, strict=True)
    )
    return float(sum(squares)) ** 0.5
