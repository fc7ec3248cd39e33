"""Loading of a config from a preset and a YAML file of overrides."""

from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import read_text
from sigmadepth.store.config import Config

PRESET_DIRECTORY = Path(__file__).parent / "presets"
DEFAULT_PRESET = "default"


def load_config(preset: str | None = None, file: Path | None = None) -> Config:
    """Load a preset and apply overrides, as in `load_config("tiny", Path("changes.yaml"))`.

    Args:
        preset: The preset's name. None selects "default".
        file: A YAML file whose settings override the preset's.
    """
    names = sorted(path.stem for path in PRESET_DIRECTORY.glob("*.yaml"))
    name = DEFAULT_PRESET if preset is None else preset
    if name not in names:
        raise InputError(f"There is no preset '{preset}'. Choose from {', '.join(names)}.")
    config = read_config(PRESET_DIRECTORY / f"{name}.yaml", Config())
    return config if file is None else read_config(file, config)


def load_resume_config(stored_path: Path, preset: str | None, file: Path | None) -> Config:
    """Load a config like `load_config`, for a run whose config may already exist at `stored_path`.

    A stored run with the members of `small` or `detail`, which were once the default, keeps that preset.
    """
    if preset is None and stored_path.is_file():
        old = read_config(stored_path)
        for name in ("small", "detail"):
            with suppress(InputError):  # the file may name members that this preset lacks
                config = load_config(name, file)
                if (old.base, old.members) == (config.base, config.members):
                    return config
    return load_config(preset, file)


def read_config(file: Path, defaults: Config | None = None) -> Config:
    """Read a config. Settings that the file does not name come from `defaults`."""
    return validate_model(
        Config, merge_settings(defaults.model_dump() if defaults else {}, read_yaml(file)), file
    )


def read_yaml(file: Path) -> Any:
    # Text that is copied from a web page has no-break spaces, which YAML does not parse as whitespace.
    text = read_text(file).replace("\N{NO-BREAK SPACE}", " ")
    try:
        return yaml.load(text, _UniqueKeyLoader) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(
            f"{file} is not valid YAML: {error}".replace("<unicode string>", file.name)
        ) from error


def merge_settings(settings: Any, overrides: Any) -> Any:
    """Apply `overrides` to `settings`. Mappings are merged key by key, and anything else is replaced."""
    if not (isinstance(settings, dict) and isinstance(overrides, dict)):
        return overrides
    return settings | {key: merge_settings(settings.get(key), value) for key, value in overrides.items()}


def describe_differences(old: Any, new: Any, *, path: str = "") -> list[str]:
    """Describe how two nested dictionaries of settings differ. Each line starts with a setting's dotted name."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            line
            for key in old | new
            for line in describe_differences(old.get(key), new.get(key), path=f"{path}.{key}")
        ]
    if old == new:
        return []
    if isinstance(old, dict) or isinstance(new, dict):
        return [f"{path[1:]} was {'removed' if new is None else 'added'}"]
    return [f"{path[1:]} was {old} and is now {new}"]


def validate_model[Model: BaseModel](model: type[Model], content: Any, file: Path) -> Model:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        messages = [
            f"{'.'.join(map(str, detail['loc'])) or 'top level'}: "
            + ("unknown key" if detail["type"] == "extra_forbidden" else detail["msg"])
            for detail in error.errors()[:10]
        ]
        raise InputError(f"{file}: {'; '.join(messages)}") from error


class _UniqueKeyLoader(yaml.SafeLoader):
    """Reject duplicate keys. PyYAML keeps the last of them, which would silently drop a whole section.

    ruamel.yaml is not an alternative: it misses duplicate keys next to a `<<` merge, and it reads names such as
    `y` (YAML 1.1) or `08` (YAML 1.2) as other values.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen_keys:
                    raise ValueError(f"'{key.value}' appears twice, again on line {key.start_mark.line + 1}")
                seen_keys.add(key.value)
        return super().construct_mapping(node, deep)
