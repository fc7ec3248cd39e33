"""Loads the weights that the authors of Monodepth2 and MonoViT publish.

Each rename table maps this package's tensor names to the authors', by regular expressions applied in order.
The published files contain no uncertainty heads, so those keep their initial weights.
"""

import re
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from sigmadepth.models.networks.multiscale import SCALE_COUNT, MultiScaleNet
from sigmadepth.models.torch_files import load_torch_file

type Weights = dict[str, Any]

POSE_FILES = ("pose_encoder.pth", "pose.pth")
# The authors save these options beside the weights.
TRAINING_OPTIONS = ("height", "width", "use_stereo")

RESNET_RENAMES = {r"^body\.": "encoder."}
RESNET_IGNORED_KEYS = r"encoder\.fc\."
POSE_HEAD_RENAMES = {rf"^{2 * layer}\.": f"net.{layer}." for layer in range(4)}

UNET_RENAMES = {
    **{rf"^trunk\.narrow\.{level}\.0": f"decoder.{8 - 2 * level}.conv.conv" for level in range(5)},
    **{rf"^trunk\.merge\.{level}\.0": f"decoder.{9 - 2 * level}.conv.conv" for level in range(5)},
    **{rf"^depth_heads\.{scale}": f"decoder.{10 + scale}.conv" for scale in range(SCALE_COUNT)},
}

MPVIT_RENAMES = {
    r"^stages\.(\d)\.links\.(\d)": r"patch_embed_stages.\1.patch_embeds.\2.patch_conv",
    r"patch_conv\.0": "patch_conv.dwconv",
    r"patch_conv\.1\.conv": "patch_conv.pwconv",
    r"patch_conv\.1\.bn": "patch_conv.bn",
    r"^stages": "mhca_stages",
    r"local\.0": "InvRes.conv1",
    r"local\.1\.conv": "InvRes.dwconv",
    r"local\.1\.bn": "InvRes.norm",
    r"local\.2": "InvRes.conv2",
    r"\.paths\.": ".mhca_blks.",
    r"\.position\.": ".cpe.proj.",
    r"\.relative_position\.": ".crpe.conv_list.",
    r"\.layers\.(\d)\.(qkv|proj)": r".layers.\1.factoratt_crpe.\2",
    r"\.layers\.": ".MHCA_layers.",
}
# Every layer repeats the position encodings that its path shares.
MPVIT_IGNORED_KEYS = r".*\.MHCA_layers\.\d\.(cpe|crpe|factoratt_crpe\.crpe)\.|cls_head\."

NESTED_RENAMES = {
    r"^trunk\.entries\.(\d)\.gate": r"convs.f\1.ca.gate",
    r"^trunk\.entries\.(\d)\.conv": r"convs.f\1.conv_se",
    r"^trunk\.nodes\.(\d)_(\d)\.merge\.gate": r"convs.X_\1\2_attention.gate",
    r"^trunk\.nodes\.(\d)_(\d)\.merge\.conv": r"convs.X_\1\2_attention.conv_se",
    r"^trunk\.nodes\.(\d)_(\d)\.merge\.squeeze": r"convs.X_\1\2_downsample.conv",
    # The authors name a node's blocks after the node that feeds it from below.
    **{
        rf"^trunk\.nodes\.{row}_{column + 1}\.{block}\.0": f"convs.X_{row + 1}{column}_Conv_{index}.conv.conv"
        for row in range(4)
        for column in range(4 - row)
        for index, block in enumerate(["narrow", r"merge\.block"])
    },
    r"^trunk\.narrow\.0": "convs.X_04_Conv_0.conv.conv",
    r"^trunk\.finish\.0": "convs.X_04_Conv_1.conv.conv",
    r"^depth_heads\.(\d)": r"convs.dispconv\1.conv",
    r"gate\.fc1": "fc.0",
    r"gate\.fc2": "fc.2",
}
# The file duplicates every block under a numeric key, and contains four unused blocks.
NESTED_IGNORED_KEYS = r"decoder\.\d+\.|convs\.X_0[0-3]_Conv_0\."


def load_monodepth2(network: MultiScaleNet, checkpoint: Path) -> None:
    """Load weights into `network`. `checkpoint` is the directory of encoder.pth and depth.pth, or either file."""
    directory = _get_checkpoint_directory(checkpoint)
    _load_weights(network.encoder, directory / "encoder.pth", RESNET_RENAMES, RESNET_IGNORED_KEYS)
    _load_weights(network.decoder, directory / "depth.pth", UNET_RENAMES)


def load_monovit(network: MultiScaleNet, checkpoint: Path) -> None:
    """Load weights from a directory as for Monodepth2, a combined depth.pth, or MPViT's ImageNet file."""
    file = checkpoint
    if checkpoint.is_dir() or checkpoint.name == "encoder.pth":
        file = _get_checkpoint_directory(checkpoint) / "depth.pth"
    weights = _read_weights(file)
    if isinstance(weights.get("model"), dict):
        _load_weights(network.encoder, file, MPVIT_RENAMES, MPVIT_IGNORED_KEYS, weights["model"])
    elif any(key.startswith("module.") for key in weights):
        encoder_weights = _select_part(weights, "module.encoder.", "module.decoder.")
        decoder_weights = _select_part(weights, "module.decoder.", "module.encoder.")
        _load_weights(network.encoder, file, MPVIT_RENAMES, MPVIT_IGNORED_KEYS, encoder_weights)
        _load_weights(network.decoder, file, NESTED_RENAMES, NESTED_IGNORED_KEYS, decoder_weights)
    else:
        _load_weights(network.decoder, file, NESTED_RENAMES, NESTED_IGNORED_KEYS, weights)
        _load_weights(network.encoder, file.with_name("encoder.pth"), MPVIT_RENAMES, MPVIT_IGNORED_KEYS)


def _select_part(weights: Weights, prefix: str, other_prefix: str) -> Weights:
    """Remove `prefix` from the keys. Keys with neither prefix remain, so that they are reported as unexpected."""
    return {key.removeprefix(prefix): weights[key] for key in weights if not key.startswith(other_prefix)}


def has_pose_weights(checkpoint: Path) -> bool:
    return any((_get_checkpoint_directory(checkpoint) / name).exists() for name in POSE_FILES)


def load_pose_weights(encoder: nn.Module, head: nn.Module, checkpoint: Path) -> None:
    encoder_file, head_file = (_get_checkpoint_directory(checkpoint) / name for name in POSE_FILES)
    _load_weights(encoder, encoder_file, RESNET_RENAMES, RESNET_IGNORED_KEYS)
    # The last layer predicts two motions, of which the authors use the first.
    weights = {
        key: value[:6] if key.startswith("net.3.") else value
        for key, value in _read_weights(head_file).items()
    }
    _load_weights(head, head_file, POSE_HEAD_RENAMES, weights=weights)


def _get_checkpoint_directory(checkpoint: Path) -> Path:
    if not checkpoint.exists():
        raise ValueError(f"checkpoint {checkpoint}: no such file or directory")
    return checkpoint if checkpoint.is_dir() else checkpoint.parent


def _read_weights(file: Path) -> Weights:
    if not file.is_file():
        raise ValueError(f"checkpoint {file}: no such file")
    try:
        weights = load_torch_file(file)
    except Exception as error:  # a damaged pickle raises almost any type
        raise ValueError(f"checkpoint {file}: damaged, or not a PyTorch file of plain weights") from error
    if not isinstance(weights, dict) or not all(isinstance(key, str) for key in weights):
        raise ValueError(f"checkpoint {file}: expected a state dict, but got a {type(weights).__name__}")
    return weights


def _load_weights(
    module: nn.Module,
    file: Path,
    renames: dict[str, str],
    ignored_keys: str = "$",
    weights: Weights | None = None,
) -> None:
    """Load `weights`, by default all of `file`. Each must belong to `module` or match `ignored_keys`."""
    weights = _read_weights(file) if weights is None else weights
    state = module.state_dict()
    mismatches: dict[str, list[str]] = {"missing": [], "wrong shape": []}
    used_keys = set(TRAINING_OPTIONS)
    for name, tensor in state.items():
        if name.startswith("scale_heads."):
            continue
        key = name
        for pattern, replacement in renames.items():
            key = re.sub(pattern, replacement, key)
        used_keys.add(key)
        stored = weights.get(key)
        if not isinstance(stored, Tensor):
            # Files from before PyTorch 0.4.1 lack this counter.
            if not key.endswith("num_batches_tracked"):
                mismatches["missing"].append(key)
        elif tensor.shape in (stored.shape, (*stored.shape, 1, 1)):
            # The authors' linear gates are 1×1 convolutions here.
            state[name] = stored.reshape(tensor.shape)
        else:
            mismatches["wrong shape"].append(f"{key} is {list(stored.shape)}, not {list(tensor.shape)}")
    mismatches["unexpected"] = [
        key for key in weights if key not in used_keys and not re.match(ignored_keys, key)
    ]
    if any(mismatches.values()):
        details = "; ".join(f"{kind}: {_format_keys(keys)}" for kind, keys in mismatches.items() if keys)
        raise ValueError(f"checkpoint {file} does not fit this network. {details}")
    module.load_state_dict(state)


def _format_keys(keys: list[str], max_count: int = 5) -> str:
    overflow = f" and {len(keys) - max_count} more" if len(keys) > max_count else ""
    return ", ".join(keys[:max_count]) + overflow
