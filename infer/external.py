"""Binds a run's external members to user-supplied functions and prediction directories."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import PairList
from sigmadepth.ensemble.model import Ensemble
from sigmadepth.ensemble.sources import (
    ExternalMember,
    Source,
    create_function_source,
    create_missing_source_error,
)
from sigmadepth.infer.files.prediction_directory import PredictionDirectory
from sigmadepth.store.manifest import Manifest
from sigmadepth.store.run import Run

# By member name: a function of a uint8 image [H, W, 3], or a directory of predictions.
type ExternalModels = Mapping[str, Callable[[np.ndarray], Any] | str | Path]


def create_external_sources(
    run: Run, models: ExternalModels | None, pairs: PairList | None = None
) -> dict[str, Source]:
    """Return a source for each entry of `models`, by member name.

    Args:
        run: The run whose external members the keys of `models` must name.
        models: A function or a prediction directory for each member.
        pairs: If set, each directory must contain a prediction for every pair.
    """
    run.meta  # noqa: B018  (an unfinished run lists no members yet)
    validate_external_names(run.manifest, models or {})
    metric_names = {member.name for member in run.manifest.list_external_members() if not member.relative}
    return {
        name: create_source(name, model, pairs, metric=name in metric_names)
        for name, model in (models or {}).items()
    }


def create_source(name: str, model: Any, pairs: PairList | None = None, *, metric: bool = False) -> Source:
    if callable(model):
        return create_function_source(model, name)
    if not isinstance(model, str | Path):
        raise InputError(
            f"member '{name}': expected a function or a directory, but got {type(model).__name__}"
        )
    directory = PredictionDirectory(Path(model).expanduser(), metric=metric)
    if pairs is not None:
        directory.find_all_files(pairs)
    return directory


def validate_external_names(manifest: Manifest | None, names: Mapping[str, object]) -> None:
    known_names = [member.name for member in manifest.list_external_members()] if manifest else []
    if unknown_names := [name for name in names if name not in known_names]:
        hint = f"Its external members are {', '.join(known_names)}." if known_names else "It needs none."
        raise InputError(f"The model has no external member '{unknown_names[0]}'. {hint}")


def validate_sources(ensemble: Ensemble) -> None:
    for member in ensemble.modules():
        if isinstance(member, ExternalMember) and member.source is None:
            raise create_missing_source_error(member.name)
