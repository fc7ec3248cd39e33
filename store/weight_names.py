"""Conversion of weight names, so that every version of transformers can read stored weights.

transformers renames its layers from time to time. For example, DINOv2's `attention.attention.query` became
`attention.q_proj` in 5.18. It keeps the checkpoints on the Hub loading through a table of conversions, from
their "checkpoint names" to the current "internal names". We store checkpoint names, and let the table of the
installed version convert them. Tensors are only ever matched by name, since many have the same shape.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

type Weights = dict[str, Tensor]


class _ModelPart(NamedTuple):
    """The weights under `prefix` in our module, which are those under `model_prefix` in `model`."""

    prefix: str
    model: Any
    model_prefix: str = ""

    def extract_weights(self, weights: Weights) -> Weights:
        """Remove this part's tensors from `weights`, and return them under the model's names."""
        names = [name for name in weights if name.startswith(self.prefix)]
        return {self.model_prefix + name.removeprefix(self.prefix): weights.pop(name) for name in names}

    def restore_prefix(self, weights: Weights) -> Weights:
        return {self.prefix + name.removeprefix(self.model_prefix): value for name, value in weights.items()}


def find_model_parts(module: nn.Module) -> list[_ModelPart]:
    """Return the submodules that transformers defines in `module`.

    A module that holds only a submodule of a model, such as its neck, lists it in `borrowed_from`, which maps the
    child's name to the model. The child has the same name in both.
    """
    parts: list[_ModelPart] = []
    for name, child in module.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        if any(prefix.startswith(part.prefix) for part in parts):
            continue
        if _is_transformers_model(child):
            parts.append(_ModelPart(prefix, child))
        for child_name, model in getattr(child, "borrowed_from", {}).items():
            if _is_transformers_model(model):
                parts.append(_ModelPart(f"{prefix}{child_name}.", model, f"{child_name}."))
    return parts


def _is_transformers_model(module: nn.Module) -> bool:
    """Detect a `PreTrainedModel` without importing transformers, which a module may not need."""
    return hasattr(type(module), "base_model_prefix")


def to_checkpoint_names(module: nn.Module, weights: Weights | None = None) -> Weights:
    """Name the module's `state_dict`, or the part of it in `weights`, as `save_pretrained` would."""
    from transformers.core_model_loading import revert_weight_conversion

    weights = dict(module.state_dict() if weights is None else weights)
    for part in find_model_parts(module):
        # A loaded model caches only the conversions that its checkpoint needed, so the copy clears the cache.
        model = copy.copy(part.model)
        model._weight_conversions = None
        internal = part.extract_weights(weights)
        reverted = revert_weight_conversion(model, internal)
        # The tables of a few models, such as Pixio, cannot be inverted.
        reversible = _convert_weights(model, reverted, internal).keys() == internal.keys()
        weights |= part.restore_prefix(reverted if reversible else internal)
    return weights


def from_checkpoint_names(module: nn.Module, stored: Weights) -> Weights:
    """Undo `to_checkpoint_names`, which may have run under another version of transformers.

    A name that matches none of the module's weights is unchanged, so that `load_state_dict` reports it.
    """
    weights = dict(stored)
    module_weights = dict(module.state_dict())
    for part in find_model_parts(module):
        actual = part.extract_weights(weights)
        expected = part.extract_weights(module_weights)
        candidates = (
            _convert_weights(part.model, variant, expected) for variant in _generate_name_variants(actual)
        )
        matching = (candidate for candidate in candidates if candidate.keys() <= expected.keys())
        weights |= part.restore_prefix(next(matching, {}) or _convert_weights(part.model, actual, expected))
    return weights


def to_dinov2_checkpoint_names(stored: dict[str, Any]) -> dict[str, Any]:
    """Rename a DINOv2 encoder's weights to their checkpoint names, which `models.plain` has too."""
    return _rename_weights(stored, _DINOV2)


def _convert_weights(model: Any, stored: Weights, expected: Weights) -> Weights:
    """Apply the conversions that `from_pretrained` would. `expected` has the internal names."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    conversions = get_model_conversion_mapping(model)
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    renamings: list[Any] = [entry for entry in conversions if not isinstance(entry, WeightConverter)]
    converted: Weights = {}
    # Converters split, join or rearrange tensors, so each must first collect all of its inputs.
    pending: dict[str, Any] = {}
    for key, tensor in stored.items():
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected:
            name = key
            pattern = None
        if name in converted:  # a weight stored under two names, which the caller must reject
            return stored
        if pattern is None:
            converted[name] = tensor
            continue
        converter = next(entry for entry in converters if pattern in entry.source_patterns)
        pending.setdefault(name, copy.deepcopy(converter)).add_tensor(name, key, pattern, tensor)
    for name, converter in pending.items():
        for target, value in converter.convert(name, model=model, config=model.config).items():
            converted[target] = value[0] if isinstance(value, list) else value
    return converted


def _create_attention_renames(inner: str) -> dict[str, str]:
    return {
        "attention.q_proj": f"attention.{inner}.query",
        "attention.k_proj": f"attention.{inner}.key",
        "attention.v_proj": f"attention.{inner}.value",
        "attention.o_proj": "attention.output.dense",
    }


# The internal names of transformers 5.17 to 5.27 that differ from checkpoint names, and those checkpoint
# names. Runs now store checkpoint names, so later renames need no entry.
_DINOV2 = _create_attention_renames("attention") | {"mlp.down_proj": "mlp.weights_out"}
_MLP = {"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"}
_VIT_AND_BEIT = {
    **_create_attention_renames("attention"),
    **_MLP,
    "layers": "encoder.layer",
    "relative_position_bias": "attention.attention.relative_position_bias",
    "shared_position_bias": "encoder.relative_position_bias",
}
_SWIN = _create_attention_renames("self") | _MLP | {"attention.relative_position_bias": "attention.self"}
_DINOV3 = {"model.layer": "layer", "model.stages": "stages"}


def _generate_name_variants(stored: Weights) -> Iterator[Weights]:
    """Yield the weights as each family's checkpoints would name them. The caller selects the variant that matches."""
    yield stored
    yield _rename_weights(_join_swiglu(stored), _DINOV2)
    for renames in (_VIT_AND_BEIT, _SWIN, _DINOV3):
        yield _rename_weights(stored, renames)
    # Models that reuse DINOv2's layers were renamed with it, though their checkpoints have other names.
    yield _rename_weights(_split_swiglu(stored), {old: new for new, old in _DINOV2.items()})


def _rename_weights(weights: Weights, renames: dict[str, str]) -> Weights:
    pattern = re.compile(rf"\b({'|'.join(map(re.escape, renames))})\b")
    renamed = {pattern.sub(lambda match: renames[match[0]], name): value for name, value in weights.items()}
    return renamed if len(renamed) == len(weights) else weights


def _join_swiglu(weights: Weights) -> Weights:
    """Concatenate the gate and up projections into one tensor, as DINOv2-giant's checkpoints store them."""
    weights = dict(weights)
    for gate in [name for name in weights if ".mlp.gate_proj." in name]:
        halves = [weights.pop(gate), weights.pop(gate.replace("gate_proj", "up_proj"))]
        weights[gate.replace("gate_proj", "weights_in")] = torch.cat(halves)
    return weights


def _split_swiglu(weights: Weights) -> Weights:
    weights = dict(weights)
    for name in [name for name in weights if ".mlp.weights_in." in name]:
        for half, value in zip(("gate_proj", "up_proj"), weights.pop(name).chunk(2), strict=True):
            weights[name.replace("weights_in", half)] = value
    return weights
