"""Project a raw KITTI LiDAR scan into the left colour camera, as the Eigen split's ground truth is made."""

from pathlib import Path

import numpy as np

from sigmadepth.common.files import read_text, wrap_read_errors
from sigmadepth.data.limits import validate_size


def project_scan(path: Path) -> np.ndarray:
    """Return sparse depth [H, W] in metres for `<date>/<drive>/velodyne_points/data/<frame>.bin`.

    Published scores depend on two conventions of that ground truth, which are kept: a point's depth is its
    distance ahead of the scanner rather than the camera, and it is shifted one pixel up and to the left.
    """
    day = path.absolute().parents[3]
    texts = (read_text(day / f"calib_{name}_to_cam.txt") for name in ("cam", "velo"))
    camera, scanner = (dict(line.partition(":")[::2] for line in text.splitlines()) for text in texts)
    with wrap_read_errors(f"the calibration in {day}"):
        width, height = _parse_matrix(camera, "S_rect_02", 1)[0].astype(int)
        pose = np.hstack([_parse_matrix(scanner, "R", 3), _parse_matrix(scanner, "T", 3)])
        rectified = np.vstack([_parse_matrix(camera, "R_rect_00", 3) @ pose, [0, 0, 0, 1]])
        projection = _parse_matrix(camera, "P_rect_02", 3) @ rectified
    validate_size(path, height, width)
    with wrap_read_errors(path):
        points = np.fromfile(path, "<f4").reshape(-1, 4)[:, :3]
    points = points[points[:, 0] > 0]
    x, y, w = projection[:, :3] @ points.T + projection[:, 3:]
    with np.errstate(divide="ignore", invalid="ignore"):
        rows = np.round(y / w) - 1
        columns = np.round(x / w) - 1
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    depth = np.full((height, width), np.inf, np.float32)
    np.minimum.at(depth, (rows[inside].astype(int), columns[inside].astype(int)), points[inside, 0])
    return np.nan_to_num(depth, posinf=0)


def _parse_matrix(rows: dict[str, str], name: str, height: int) -> np.ndarray:
    return np.array(rows[name].split(), float).reshape(height, -1)
