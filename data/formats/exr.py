"""Find the depth among the channels of an OpenEXR file, which may hold many render passes in many parts."""

import re
from pathlib import Path

import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import wrap_read_errors
from sigmadepth.data.limits import validate_size

# Patterns for a channel's name, in order of priority. Renderers put the layer first, as in ViewLayer.Depth.Z.
_DEPTH_NAMES = (r"(.*\.)?depth(\.[^a])?", r"(?!.*denois).*depth.*", "z", "v", "y", r".*\.z", "[rgb]")
# Passes that have a Z channel or a single channel, and are not depth.
_OTHER_PASSES = re.compile(r"(?<![a-z])(mist|normal|position|vector|motion|crypto|index|shadow|disparity)")


def read_exr(path: Path) -> np.ndarray:
    """Return the depth channel [H, W]. Depth that is stored as a colour comes as [H, W, 3]."""
    channels = _read_channels(path)
    vectors = {f"{name[:-1]}z" for name in channels if name.endswith(".x")}
    usable = [n for n in channels if "depth" in n or not (n in vectors or _OTHER_PASSES.search(n))]
    matches = ([name for name in usable if re.fullmatch(pattern, name)] for pattern in _DEPTH_NAMES)
    names = next(filter(None, matches), usable if len(channels) == 1 else [])
    if not names:
        raise InputError(f"{path}: none of its channels is called Z or depth: {', '.join(channels)}")
    if len({name.rpartition(".")[0] for name in names}) > 1:
        raise InputError(f"{path}: has several depth channels ({', '.join(names)}); save only one")
    used = [channels[name] for name in names if channels[name].any()] or [channels[names[0]]]
    if len(used) > 1 and len(names) != 3:
        raise InputError(f"{path}: any of {', '.join(names)} could be the depth; save only one")
    return used[0] if len(used) == 1 else np.dstack([channels[name] for name in names])


def _read_channels(path: Path) -> dict[str, np.ndarray]:
    """Return the channels of all parts by their names in lower case."""
    import OpenEXR

    with wrap_read_errors(path):
        path.open("rb").close()  # OpenEXR does not report why a file cannot be opened
        with OpenEXR.File(str(path), header_only=True) as file:
            count = len(file.parts)
            for part in file.parts:
                (left, top), (right, bottom) = part.header["dataWindow"]
                validate_size(path, int(bottom) - int(top) + 1, int(right) - int(left) + 1)
        channels = {}
        with OpenEXR.File(str(path), separate_channels=True) as file:
            if len(file.parts) != count:
                raise InputError(f"{path}: damaged or truncated")
            for part in file.parts:
                for name, channel in part.channels.items():
                    # Several parts may each have a plain Z, and then only the part's name distinguishes them.
                    layer = f"{part.name()}." if count > 1 and "." not in name else ""
                    channels[(layer + name).lower()] = channel.pixels
        return channels
