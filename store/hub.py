"""Upload of a run to the Hugging Face Hub, from which `Predictor.from_pretrained` loads it."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from sigmadepth.common.errors import InputError
from sigmadepth.common.redaction import PathRedactor
from sigmadepth.store.config_files import read_yaml
from sigmadepth.store.locate import HUB_PREFIX, RUN_FILE_PATTERNS, parse_hub_id
from sigmadepth.store.model_card import describe_training_data, render_model_card
from sigmadepth.store.run import CONFIG, MANIFEST, Run

log = logging.getLogger(__name__)

# The only detector that stores an embedding of every training image.
_KNN = "knn"
# A later `--public` upload reads the commit titles to detect private data in the repository's history.
_TITLE = "Upload a run"
_TITLE_WITH_EMBEDDINGS = "Upload a run with its training embeddings"
_TITLE_OF_FIRST_RELEASE = "Upload a sigmadepth run"


def push_run(
    directory: Path,
    repo_id: str,
    *,
    public: bool = False,
    metrics: Path | None = None,
    embeddings: bool = False,
) -> str:
    """Upload the manifest, the config, the weights and a model card, and return the repository's URL.

    Local paths are redacted.

    Args:
        directory: The run directory.
        repo_id: The Hub repository, as NAME or USER/NAME.
        public: Whether the repository is public.
        metrics: A file from `sigmadepth evaluate --json`, for the model card.
        embeddings: Whether to include the `knn` detector, which stores an embedding of every training image.
    """
    run = Run.open(directory)
    run.verify_weights()
    is_bare_name = re.fullmatch(r"\w[\w.-]*", repo_id) and not Path(repo_id).exists()
    name = repo_id if is_bare_name else parse_hub_id(repo_id)
    if name is None:
        raise InputError(f"{repo_id} looks like a local path. If it is a Hub id, write {HUB_PREFIX}USER/NAME")
    files = _collect_upload_files(run, embeddings)
    render_model_card(run, name, files, metrics)  # validates `metrics` before a repository is created
    title = _TITLE_WITH_EMBEDDINGS if f"weights/ood_{_KNN}.safetensors" in files else _TITLE
    api = HfApi()
    try:
        repo_url = api.create_repo(name, private=not public, exist_ok=True)
        name = repo_url.repo_id
        remote_files = api.list_repo_files(name)
        is_private = api.model_info(name).private
        if not public and not is_private:
            raise InputError(f"{name} exists and is public; pass --public to upload there")
        if MANIFEST not in remote_files and set(remote_files) - {".gitattributes", "README.md"}:
            raise InputError(f"{name} holds something other than a sigmadepth run; choose another name")
        if public and is_private and MANIFEST in remote_files:
            _validate_commit_history(api, name, embeddings)
        log.info("Uploading %s. %s", ", ".join(files), describe_training_data(run, files))
        stale_files = [
            file
            for file in remote_files
            if file not in files and any(map(Path(file).match, RUN_FILE_PATTERNS))
        ]
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            CommitOperationAdd("README.md", render_model_card(run, name, files, metrics).encode()),
            *(CommitOperationAdd(file, content) for file, content in files.items()),
            *map(CommitOperationDelete, stale_files),
        ]
        api.create_commit(name, operations, commit_message=title)
        if public and is_private:
            api.update_repo_settings(name, private=False)
    except InputError:
        raise
    except Exception as error:  # errors of the client or of its HTTP library
        raise InputError(f"could not upload to {name} (log in with `hf auth login`): {error}") from error
    return str(repo_url)


def _collect_upload_files(run: Run, embeddings: bool) -> dict[str, bytes | Path]:
    """Return each file's content by repository path. Only weights that the manifest references are included."""
    manifest: dict[str, Any] = json.loads((run.directory / MANIFEST).read_bytes())
    detectors = manifest.get("detectors", {})
    if _KNN in detectors and not embeddings:
        del detectors[_KNN]
        manifest.get("digests", {}).pop(f"ood_{_KNN}", None)
        if manifest["default_detector"] == _KNN:
            manifest["default_detector"] = next(iter(detectors), None)
        log.warning(
            "The knn detector is left out, since it holds an embedding of every training image; --embeddings "
            "includes it. The uploaded run's detector is: %s.",
            manifest["default_detector"] or "none",
        )
    # Not every detector or room grouping method has weights, and `reconstruction_raw` shares another's.
    optional_stems = ["rooms", *(f"ood_{name.removesuffix('_raw')}" for name in detectors)]
    weights = [
        *map(run.get_weights_path, run.manifest.list_network_stems()),
        *filter(Path.exists, map(run.get_weights_path, optional_stems)),
    ]
    redact = PathRedactor()
    return {
        MANIFEST: json.dumps(redact(manifest), indent=1).encode(),
        CONFIG: yaml.safe_dump(redact(read_yaml(run.directory / CONFIG)), sort_keys=False).encode(),
        **{path.relative_to(run.directory).as_posix(): path for path in weights},
    }


def _validate_commit_history(api: HfApi, repo_id: str, embeddings: bool) -> None:
    """Raise an `InputError` if making the repository public would expose private data in earlier commits."""
    sensitive_titles = {_TITLE_OF_FIRST_RELEASE} | (set() if embeddings else {_TITLE_WITH_EMBEDDINGS})
    if any(commit.title in sensitive_titles for commit in api.list_repo_commits(repo_id)):
        raise InputError(
            f"{repo_id} is private, and its earlier commits may hold local paths or training embeddings, which "
            "would become public too. Push to a new name, or make it public in its settings on the Hub."
        )
