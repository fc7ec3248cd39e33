import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def metres():
    """Asymmetric 12×16 depth, with one missing pixel; exact in every format, half floats and KITTI's too."""
    depth = (1 + np.arange(192).reshape(12, 16) // 8 / 4).astype(np.float32)
    depth[1, 2] = 0
    return depth


@pytest.fixture
def photo():
    return np.random.default_rng(0).integers(0, 256, (12, 16, 3), dtype=np.uint8)


@pytest.fixture
def save(tmp_path):
    """Write an array or text to a path below `tmp_path`, in the format that its suffix names."""

    def write(name, content, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_bytes(content.encode(**options))
        elif path.suffix == ".npy":
            np.save(path, content)
        else:
            Image.fromarray(content).save(path, **options)
        return path

    return write


@pytest.fixture
def save_pair(save, photo, metres):
    """Write `photo`, and `metres` as floats or, in a PNG, at `scale` units per metre."""

    def write(rgb, depth, scale=1000):
        save(rgb, photo)
        return save(depth, (metres * scale).astype(np.uint16) if depth.lower().endswith(".png") else metres)

    return write


@pytest.fixture
def panorama():
    """Create a smooth random image of 96×256 for each seed. A slice of its columns serves as a view."""

    def create(seed):
        coarse = np.random.default_rng(seed).integers(0, 256, (5, 12, 3), dtype=np.uint8)
        return np.asarray(Image.fromarray(coarse).resize((256, 96), Image.Resampling.BICUBIC))

    return create
