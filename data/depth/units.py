"""Convert stored depth values to metres, and reject a file whose unit is ambiguous."""

import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import read_text, wrap_read_errors
from sigmadepth.data.depth.damage import find_damage
from sigmadepth.data.depth.ray_distance import convert_ray_distance, is_hypersim
from sigmadepth.data.depth.sky import find_sky
from sigmadepth.data.discovery.names import get_unitless_kind
from sigmadepth.data.formats.arrays import read_array, to_channels_last
from sigmadepth.data.formats.depth import read_stored_depth

COMMON_SCALES = {1000: "millimetres", 100: "centimetres", 256: "KITTI", 5000: "TUM"}
# The range for the median of a map, in metres. It is narrower where the unit was only assumed.
PLAUSIBLE_IF_STATED = (0.02, 500.0)
PLAUSIBLE_IF_ASSUMED = (0.05, 100.0)
# Without a stated limit, depth ends here, in metres, or at ten times the map's median if that is farther.
_DEFAULT_MAX_DEPTH = 1000.0


@dataclass(frozen=True, slots=True)
class Encoding:
    """The conversion from stored values to metres. Scales are in units per metre."""

    stated_scale: float | None = None  # given by the user; applies to integers and floats
    integer_scale: float | None = None  # the layout's scale for integers of 16 bits or more
    byte_scale: float | None = None  # the layout's scale for 8-bit files, which are refused without one
    rotate_bits: int = 0  # SUN RGB-D stores its 16 bits rotated
    disparity: bool = False  # the values are Middlebury's disparities, with a calib.txt beside them
    # Depth from here on, in metres, is masked; infinity keeps the sky. Stored runs hash the repr.
    max_depth: float | None = field(default=None, repr=False)
    float_scale: float | None = field(default=None, repr=False)  # the layout's scale for floats


def validate_depth_scale(scale: float) -> float:
    if not (math.isfinite(scale) and scale > 0):
        raise InputError(f"depth_scale must be above 0, such as 1000 for millimetres, but got {scale:g}")
    return scale


def read_depth(path: Path, encoding: Encoding) -> np.ndarray:
    """Read float32 depth [H, W] in metres, with 0 where the file has no value.

    This is for predictions, whose far values are kept because they are what the tool predicted.
    Ground truth is read with `read_pair`, which masks the sky.
    """
    return convert_to_metres(path, read_stored_depth(path)[0], replace(encoding, max_depth=math.inf))[0]


def convert_to_metres(path: Path, stored: np.ndarray, encoding: Encoding) -> tuple[np.ndarray, int]:
    """Return float32 depth in metres with 0 where invalid, and how many pixels were masked as too far.

    The count includes sky, far planes, saturated values and depth of at least `encoding.max_depth`.
    """
    if encoding.disparity:
        stored = _convert_disparity(path, stored)
    elif get_unitless_kind(path):
        raise InputError(
            f"{path}: is named as disparity or relative depth, which is not in metres. "
            'With a Middlebury calib.txt, set layout="middlebury" (--layout middlebury); if it is depth, rename it'
        )
    scale = 1.0 if is_hypersim(path) else _resolve_scale(path, stored, encoding)
    if encoding.rotate_bits and stored.dtype.kind in "iu" and stored.dtype.itemsize == 2:
        stored = stored.astype(np.uint16)
        stored = (stored >> encoding.rotate_bits) | (stored << (16 - encoding.rotate_bits))
    is_wide_integer = stored.dtype.kind in "iu" and stored.dtype.itemsize > 1
    if is_wide_integer and encoding.max_depth != math.inf and (damage := find_damage(stored, scale or 1)):
        raise InputError(
            f"{path}: {damage}; re-export it or, if it is valid, set max_depth (--max-depth) to inf"
        )
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.ascontiguousarray(stored, np.float32)
        depth = convert_ray_distance(path, values / np.float32(scale or 1))
    far = _find_sentinels(values, stored.dtype)
    valid = (depth > 0) & np.isfinite(depth)
    if (mask_path := _find_mask(path)) is not None:
        mask = to_channels_last(mask_path, read_array(mask_path, ["mask"]))[..., 0]
        if mask.shape != depth.shape:
            raise InputError(f"{mask_path}: its shape is {mask.shape}, but the depth's is {depth.shape}")
        valid &= mask != 0
    valid &= ~far
    _validate_depth(path, depth, depth[valid], scale)
    depth[~valid] = 0
    sky = find_sky(depth)
    median = _validate_median(path, depth[valid & ~sky], scale, encoding.max_depth or math.inf)
    if encoding.max_depth != math.inf:
        far |= sky | (depth >= (encoding.max_depth or max(_DEFAULT_MAX_DEPTH, 10 * median)))
        depth[far] = 0
    return depth, int(np.count_nonzero(far))


def find_sidecar_files(path: Path, encoding: Encoding) -> list[Path]:
    """Return the mask and calibration files that affect what is read from `path`."""
    calibration = path.with_name("calib.txt") if encoding.disparity else None
    return [file for file in (_find_mask(path), calibration) if file is not None]


def _find_mask(path: Path) -> Path | None:
    """Return the mask that DIODE stores next to a depth file. The depth is noise wherever the mask is 0."""
    mask = path.with_name(f"{path.stem}_mask.npy") if path.name.endswith("_depth.npy") else None
    return mask if mask is not None and mask.exists() else None


def _resolve_scale(path: Path, stored: np.ndarray, encoding: Encoding) -> float | None:
    """Return None for floats without a stated scale, which are assumed to be metres."""
    if stored.dtype.kind == "f":
        return encoding.stated_scale or encoding.float_scale
    if stored.dtype.itemsize == 1:
        if encoding.byte_scale is None:
            raise InputError(
                f"{path}: has only 8 bits, so it is most likely a preview; use the original 16-bit or float depth "
                'or, for the DenseDepth copy of NYU, set layout="nyu-densedepth" (--layout nyu-densedepth)'
            )
        return encoding.byte_scale
    if scale := encoding.stated_scale or encoding.integer_scale:
        # Read as millimetres, SUN RGB-D's files give plausible depth that is 8 times too large.
        is_millimetres = scale == 1000 and not encoding.rotate_bits
        if is_millimetres and (path.parent.parent / "depth_bfx").is_dir() and np.mean(stored & 7 == 0) > 0.9:
            raise InputError(
                f'{path}: appears to have the rotated bits of SUN RGB-D; set layout="sunrgbd" (--layout sunrgbd)'
            )
        return scale
    measured = stored[(stored > 0) & (stored != 65535)]
    median = float(np.median(measured)) if measured.size else 0.0
    raise InputError(
        f"{path}: holds integers, and their unit is not given. {_describe_scales(median)}. "
        "Set depth_scale (--depth-scale), add a depth_scale column, or set layout (--layout), as SUN RGB-D requires"
    )


def _find_sentinels(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the mask of the sentinel values that sensors and renderers write where a ray hits nothing."""
    if dtype.kind == "f":  # the largest half float, the largest 16-bit integer, 1e10 or infinity
        return (values == 65504) | (values == 65535) | (values >= 1e9)
    if dtype.itemsize == 1:
        return np.zeros(values.shape, bool)
    return (values == 65535) | (values == np.float32(np.iinfo(dtype).max))


def _convert_disparity(path: Path, disparity: np.ndarray) -> np.ndarray:
    calibration = path.with_name("calib.txt")
    first_numbers = dict(re.findall(r"(\w+)\s*=\s*\[?\s*([-+.\deE]+)", read_text(calibration)))
    with wrap_read_errors(calibration):
        focal, offset, baseline_mm = (float(first_numbers[key]) for key in ("cam0", "doffs", "baseline"))
        # The calibration is in pixels of the width that it names.
        width_ratio = disparity.shape[1] / float(first_numbers.get("width") or disparity.shape[1])
    with np.errstate(divide="ignore"):
        return np.where(disparity > 0, baseline_mm / 1000 * focal / (disparity / width_ratio + offset), 0)


def _validate_depth(path: Path, depth: np.ndarray, measured: np.ndarray, scale: float | None) -> None:
    """Raise `InputError` for values that are not depth in any unit."""
    if not measured.size:
        negative = depth[(depth < 0) & np.isfinite(depth)]
        if negative.size and negative.min() < negative.max():
            raise InputError(f"{path}: expected positive depth, but its values are negative")
    elif scale is None and measured.max() in (1, 255) and np.nanmin(depth) == 0 < np.ptp(measured):
        raise InputError(
            f"{path}: its values range from exactly 0 to exactly {measured.max():g}, so it appears normalised "
            "for display; if these are metres, set depth_scale (--depth-scale) to 1"
        )


def _validate_median(path: Path, measured: np.ndarray, scale: float | None, max_depth: float) -> float:
    """Return the median of `measured` below `max_depth`, or raise if it indicates a wrong unit."""
    if not measured.size:
        return 0.0
    # If under 1% of the values are below max_depth, the unit is probably wrong, so all are checked.
    if max_depth < math.inf and (measured < max_depth).mean() >= 0.01:
        measured = measured[measured < max_depth]
    median = float(np.median(measured[:: measured.size // 4096 + 1]))
    low, high = PLAUSIBLE_IF_ASSUMED if scale is None else PLAUSIBLE_IF_STATED
    if not low <= median <= high:
        unit = "read as metres" if scale is None else f"at {scale:g} units per metre"
        raise InputError(
            f"{path}: {unit}, its median depth is an implausible {median:.4g} m (not {low:g} to {high:g} m). "
            f"{_describe_scales(median * (scale or 1))}. Set depth_scale (--depth-scale), to 1 for metres"
        )
    return median


def _describe_scales(stored_median: float) -> str:
    options = (f"{stored_median / scale:.3g} m at {scale} ({name})" for scale, name in COMMON_SCALES.items())
    return f"The median would be {', '.join(options)}"
