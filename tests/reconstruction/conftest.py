from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from sigmadepth.data import synthetic
from sigmadepth.data.cameras.intrinsics import FieldOfView, parse_camera
from sigmadepth.ensemble.calibration import Calibration, ErrorModel
from sigmadepth.ensemble.meta import Fused
from sigmadepth.infer import Predictor, Result
from sigmadepth.infer.frames import open_frames

SIZE = (144, 192)
CAMERA = FieldOfView(synthetic.DEFAULT_FOV).get_intrinsics(*SIZE)


def render_frames(poses, seed=0):
    room = synthetic.generate_room("office", np.random.default_rng(seed))
    views = [synthetic.render_room(room, pose, SIZE, textured=True) for pose in poses]
    images = [image.clip(min=20) for image, _ in views]  # darker pixels could be taken for black bars
    depths = [depth for _, depth in views]
    return SimpleNamespace(images=images, depths=depths, poses=np.stack(poses), camera=CAMERA)


class SimulatedPredictor(Predictor):
    """Returns the true depth of a frame times `bias`, an error of its scale and a smooth error of its shape."""

    def simulate(self, walks, bias=1.08):
        self.images = np.stack([image for walk in walks for image in walk.images])[:, ::4, ::4].astype(int)
        self.depths = [depth for walk in walks for depth in walk.depths]
        self.bias = bias
        scale = ErrorModel(noise=0, disagreement=0, floor=0.01)
        self.calibration = Calibration(
            scenes=50, floor=0.01, shape=ErrorModel(), scale=scale, shape_fitted=True
        )
        return self

    def stream(self, source, every=1, *, fov=None, intrinsics=None):
        rng = np.random.default_rng(0)
        for frame in open_frames(source, every):
            image = self.prepare_image(frame.image)
            pixels = cv2.resize(image.thumbnail, SIZE[::-1], interpolation=cv2.INTER_AREA)[::4, ::4]
            truth = self.depths[abs(self.images - pixels).sum((1, 2, 3)).argmin()]
            errors = cv2.resize(rng.normal(0, 0.07, (3, 4)), SIZE[::-1], interpolation=cv2.INTER_CUBIC)
            depth = torch.from_numpy(truth * self.bias * np.exp(errors + rng.normal(0, 0.04))).float()[None]
            if image.region is not None:
                depth = depth[:, *image.region.scale_box(SIZE)]
            fused = Fused.from_single_member(depth, (0.01 + 0.07**2) * depth.square())
            camera = parse_camera(fov, intrinsics)
            yield Result(
                fused,
                image.size,
                ("base",),
                self.calibration,
                self.is_relative,
                region=image.region,
                camera=camera,
            )


@pytest.fixture(scope="session")
def render():
    return render_frames


@pytest.fixture(scope="session")
def walk():
    return render_frames(synthetic.create_walk_poses(12))


@pytest.fixture(scope="session")
def simulate(trained_run):
    """Return a function that creates a `SimulatedPredictor` for some walks."""
    return lambda *walks, **options: SimulatedPredictor.from_pretrained(trained_run).simulate(
        walks, **options
    )


@pytest.fixture(scope="session")
def frames_directory(walk, tmp_path_factory):
    directory = tmp_path_factory.mktemp("frames")
    for index, image in enumerate(walk.images):
        Image.fromarray(image).save(directory / f"frame_{index:03}.png")
    return directory
