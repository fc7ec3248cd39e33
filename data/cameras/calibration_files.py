"""Read calibration files. A parser for each syntax yields fields, and a schema for each format names them."""

import json
import re
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

import numpy as np
import yaml

from sigmadepth.common.errors import InputError

# The keys of the matrix or of fx, fy, cx and cy; those of the size; and the first pixel centre's coordinate.
_SCHEMAS = (
    ("camera_matrix", "width height", 0),  # OpenCV, ROS's camera_info.yaml
    ("k", "width height", 0),  # ROS's CameraInfo, Record3D
    ("intrinsic_matrix", "width height", 0),  # Open3D
    ("intrinsics", "resolution width height", 0),  # Kalibr, EuRoC, 3D Scanner App, bare numbers
    ("fx fy ppx ppy", "width height", 0),  # RealSense
    ("fx fy cx cy", "width height", 0),  # Polycam, named numbers
    ("fl_x fl_y cx cy", "width height", 0.5),  # nerfstudio, COLMAP
    ("f f cx cy", "width height", 0.5),  # COLMAP's models with one focal length
    ("p_rect_02", "s_rect_02", 0),  # KITTI raw, left colour camera
    ("p2", "", 0),  # KITTI odometry and object
    ("cam0", "width height", 0),  # Middlebury, left camera
    ("m_calibrationcolorintrinsic", "m_colorwidth m_colorheight", 0),  # ScanNet's _info.txt
)
_KEY_ALIASES = {
    "width": ("image_width", "w", "resolution x"),
    "height": ("image_height", "h", "resolution y"),
    "camera_matrix": ("cameramatrix",),
    "d": ("distortion_coefficients", "distortion_coeffs", "dist_coeffs", "distcoeffs", "coeffs"),
}
_COEFFICIENT_KEYS = "k1 k2 p1 p2 k3 k4 k5 k6"
_MODEL_KEYS = re.compile(r"((camera|lens|distortion)_?)?model(_type)?|distorsion|projection_type")
_PERSPECTIVE_MODELS = re.compile(  # the digits are RealSense's codes
    "|none|[0124]|perspective|(simple)?(pinhole|radial)|(full)?opencv|plumbbob|rationalpolynomial|radtan"
    "|radialtangential|(modified|inverse)?brown(conrady)?"
)


def parse_calibration(text: str, suffix: str) -> list[tuple[Any, ...]]:
    """Return the arguments of `Intrinsics` for each camera in `text`, whose file name ends in `suffix`."""
    try:
        document = _parse_document(text.replace("\r", "\n"), suffix)
        entries = [value for key, value in document.items() if re.fullmatch(r"intrinsic|cam\d+", key)]
        entries = [entry for entry in entries if isinstance(entry, dict)]
        entries += frames if isinstance(frames := document.get("frames"), list) else []
        return [_apply_schema(document | entry) for entry in entries or [{}]]
    except InputError:
        raise
    except (yaml.YAMLError, ElementTree.ParseError) as error:
        raise InputError(f"is not valid YAML, JSON or XML ({' '.join(str(error).split())})") from error
    except (ValueError, TypeError, KeyError, AttributeError, StopIteration, RecursionError) as error:
        raise InputError(
            "expected fx,fy,cx,cy[,width,height] or the matrix [fx 0 cx; 0 fy cy; 0 0 1] in pixels, or a "
            f"calibrated camera under the keys {' | '.join(keys for keys, _, _ in _SCHEMAS)}"
        ) from error


def _parse_document(text: str, suffix: str) -> Any:
    with suppress(json.JSONDecodeError):  # Open3D indents with tabs, which YAML forbids
        if isinstance(document := json.loads(text), dict):
            return document
    if "<opencv_storage>" in text:
        return {node.tag: node.findtext("data", node.text) for node in ElementTree.fromstring(text.strip())}
    if re.search(r"(?m)^(cam0|m_calibrationColorIntrinsic) *=", text):  # Middlebury, ScanNet
        return dict(re.findall(r"(?m)^(\w+) *= *(.*)", re.sub(r"[][;]", " ", text)))
    text = re.sub(r"(?m)(^|\s)#.*|^sep=.*|^%YAML.*", "", text)
    if ":" in text and "Intrinsic:" not in text:
        # The base loader ignores OpenCV's tags. `ros2 topic echo` repeats its message.
        return next(filter(None, yaml.load_all(text, yaml.BaseLoader)), None)
    if rows := re.findall(r"(?m)^ *\d+[ \t]+([A-Z_]+[ \t]+\d.*)", text):  # COLMAP
        focal = "f" if re.match("SIMPLE|RADIAL", rows[0]) else "fl_x fl_y"
        keys = f"model width height {focal} cx cy {_COEFFICIENT_KEYS}".split()
        return {"frames": [dict(zip(keys, row.split(), strict=False)) for row in rows]}
    # A spreadsheet that writes decimal commas separates its cells with semicolons or tabs.
    if len(re.findall(r"[;\t]", text)) >= 3 and not re.search(r"\.|,\D|,\d+,", text):
        text = text.replace(",", ".")
    if "Intrinsic:" in text:  # RealSense Viewer
        return dict(re.findall(r"(?m)^ *(\w+(?: \w+)?) *[,;\t] *([\w. -]*)", text.replace('"', "")))
    cells = re.findall(r'[^\s,;="\[\]]+', re.sub("#.*", "", text))
    numbers = [cell for cell in cells if not cell[0].isalpha()]
    names = [cell for cell in cells if cell[0].isalpha()]
    if not names and len(numbers) == 6:
        names = ("width height fx fy cx cy" if suffix == ".pincam" else "fx fy cx cy width height").split()
    return dict(zip(names, numbers, strict=True)) if names else {"intrinsics": numbers}


def _apply_schema(document: dict[str, Any]) -> tuple[Any, ...]:
    fields = {key.lower(): value for key, value in document.items()}
    fields |= {key: fields[name] for key, names in _KEY_ALIASES.items() for name in names if name in fields}
    for key, value in fields.items():
        text = str(value).lower() if type(value) in (str, int, bool) else ""
        model = re.sub(r"rs2|distortion|[\W_]", "", text)
        is_fisheye = "fisheye" in key and model in ("1", "true")
        if is_fisheye or (_MODEL_KEYS.fullmatch(key) and not _PERSPECTIVE_MODELS.fullmatch(model)):
            raise InputError(f"{key} is {value}: a fisheye, panoramic or unknown lens; rectify the images")
    pinhole_keys, size_keys, origin = next(row for row in _SCHEMAS if fields.keys() >= set(row[0].split()))
    numbers = _read_numbers(fields, pinhole_keys)
    if len(numbers) != 4:  # a 3×3, 3×4 or 4×4 matrix, whose zeros show if it is stored by columns
        matrix = np.reshape(numbers, {9: (3, 3), 12: (3, 4), 16: (4, 4)}[len(numbers)])[:3, :3]
        matrix = matrix.T if matrix[2, :2].any() else matrix
        is_pinhole = matrix[2].tolist() == [0, 0, 1] and abs(matrix[0, 1]) <= 0.01 * matrix[0, 0]
        numbers = matrix[[0, 1, 0, 1], [0, 1, 2, 2]].tolist() if is_pinhole else []
    fx, fy, cx, cy = numbers
    width, height = _read_numbers(fields, size_keys, default="")[:2] or (0, 0)
    size = (round(height), round(width)) if height or width else None
    if min(fx, fy) < 10 or (size and not (0 <= cx < width and 0 <= cy < height)):
        raise ValueError("the camera is uncalibrated, not in pixels, or not for the stated size")
    crop = tuple(map(round, _read_numbers(fields.get("roi") or {}, "y_offset x_offset height width")))
    distortion = tuple(_read_numbers(fields, _COEFFICIENT_KEYS if "k1" in fields else "d"))
    return fx, fy, cx - origin, cy - origin, size, crop if min(crop[2:]) > 0 else None, distortion


def _read_numbers(fields: dict[str, Any], keys: str, default: str = "0") -> list[float]:
    """Concatenate the values of `keys`, each a number, a string, a list, a list of rows or an OpenCV matrix."""
    cells: list[str] = []
    for value in (fields.get(key, default) for key in keys.split()):
        value = value["data"] if isinstance(value, dict) else value
        # No valid list has 17 items, and YAML's aliases can make a short file expand without bound.
        for row in value[:17] if isinstance(value, list) else str(value).split():
            cells += row[:17] if isinstance(row, list) else [row]
    return np.asarray_chkfinite(list(map(float, cells))).tolist()
