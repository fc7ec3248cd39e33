"""Resolution of a model name to a run or a checkpoint, on disk or on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from sigmadepth.common.errors import InputError
from sigmadepth.models.checkpoint import is_checkpoint
from sigmadepth.store.run import CONFIG, MANIFEST, Run

# The files that prediction reads.
RUN_FILE_PATTERNS = [MANIFEST, CONFIG, "weights/*.safetensors"]
# Marks a name as a Hub id, even if it resembles a path.
HUB_PREFIX = "hf://"

_HUB_ID_PATTERN = re.compile(r"([^\W_][\w-]*)/\w[\w.-]*", re.ASCII)
_DIRECTORY_NAME_PATTERN = re.compile(
    r"(.*[-_])?(run|out|output|result|model|checkpoint|ckpt|weight|experiment|exp|log|save|saved|trained|"
    r"training|artifact|data|dataset|tmp|temp|scratch|work|workdir|dir|folder|project|home|desktop|download|"
    r"document|prediction|pred|depth)s?[-_]?\d*|(runs|outputs|results|models|checkpoints|experiments)[-_].*",
    re.IGNORECASE,
)
_FILE_NAME_PATTERN = re.compile(r".*\.(json|ya?ml|safetensors|onnx|pth?|ckpt|zip)", re.IGNORECASE)


def parse_hub_id(name: str | Path) -> str | None:
    """Return the Hub id that `name` denotes, or None if it looks like a local path, which must stay private.

    `alice/rooms` is a Hub id unless the working directory has a directory `alice`, or one of its parents has a run at
    `alice/rooms`. `runs/demo` is never a Hub id, since `runs` is a common directory name.
    """
    if isinstance(name, Path):
        return None
    if name.startswith(HUB_PREFIX):
        return name.removeprefix(HUB_PREFIX)
    match = _HUB_ID_PATTERN.fullmatch(name)
    if match is None or _DIRECTORY_NAME_PATTERN.fullmatch(match[1]) or _FILE_NAME_PATTERN.fullmatch(name):
        return None
    exists_locally = os.path.lexists(match[1]) or any(
        os.path.lexists(parent / name / MANIFEST) for parent in Path.cwd().parents
    )
    return None if exists_locally else name


def resolve_model_name(name: str | Path) -> str:
    """Return the Hub id or directory to pass to transformers. A missing path raises, and is never sent to the Hub."""
    if repo_id := parse_hub_id(name):
        return repo_id
    directory = Path(name).expanduser()
    if not directory.exists():
        hint = (
            f". For a model on the Hugging Face Hub, write {HUB_PREFIX}{name}"
            if _HUB_ID_PATTERN.fullmatch(str(name))
            else ""
        )
        raise InputError(
            f"{name} is not a run directory or a checkpoint: there is no {directory.absolute()}{hint}"
        )
    return str(directory)


def contains_model(directory: Path) -> bool:
    """Return whether `directory` contains a run or a checkpoint, even a corrupt one."""
    return any((directory / name).exists() for name in (MANIFEST, "weights")) or is_checkpoint(directory)


def locate_model(name: str | Path) -> Run | str:
    """Open or download a run. If `name` is a checkpoint of transformers, return its directory or Hub id."""
    source = resolve_model_name(name)
    if parse_hub_id(name) is None:
        return (
            source
            if is_checkpoint(Path(source)) and not Path(source, MANIFEST).exists()
            else Run.open(source)
        )
    from huggingface_hub import snapshot_download  # slow to import, and a local model does not need it

    try:
        directory = Path(snapshot_download(source, allow_patterns=[*RUN_FILE_PATTERNS, "config.json"]))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{name} is neither a local directory nor a model on the Hugging Face Hub: {error}"
        ) from error
    return source if is_checkpoint(directory) else Run.open(directory)
