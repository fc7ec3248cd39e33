"""Monocular depth with calibrated uncertainty. Each name is imported on first use, since torch is slow to import."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Predictor", "Result", "__version__", "calibrate", "reconstruct"]

_MODULE_BY_NAME = {
    "Predictor": "sigmadepth.infer",
    "Result": "sigmadepth.infer",
    "calibrate": "sigmadepth.train.calibration",
    "reconstruct": "sigmadepth.reconstruction.pipeline",
}

if TYPE_CHECKING:
    from sigmadepth.infer import Predictor, Result
    from sigmadepth.reconstruction.pipeline import reconstruct
    from sigmadepth.train.calibration import calibrate

    __version__: str
else:  # a type checker that saw `__getattr__` would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("sigmadepth")
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'sigmadepth' has no attribute '{name}'")
        return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
