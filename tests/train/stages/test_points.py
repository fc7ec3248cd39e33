from types import SimpleNamespace

import torch

from sigmadepth.common.settings import Runtime
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.meta import Fused
from sigmadepth.train.stages import points


def test_point_fitting_samples_every_scene_with_calibrated_sigma(monkeypatch):
    scenes = [0, 0, 0, 0, 0, 1, 1, 2]
    captured = {}
    job = SimpleNamespace(
        held_out=list(range(8)), held_out_scene_ids=scenes, config=SimpleNamespace(runtime=Runtime())
    )
    image = torch.zeros(3, 30, 40, dtype=torch.uint8)
    dataset = [{"image": image, "target": torch.full((12, 16), 1.0 + index)} for index in range(8)]

    def predict(batch):
        depth = 1.1 * batch["target"][:, ::2, ::2]
        return Fused.from_single_member(depth, (0.1 * depth).square())

    def fit_points(frames, scenes, fit=points.fit_points):
        captured.update(frames=frames, scenes=scenes)
        return fit(frames, scenes)

    monkeypatch.setattr(points, "_MAX_FRAME_COUNT", 5)
    monkeypatch.setattr(points, "fit_points", fit_points)
    fitted = points.fit_point_constants(job, Calibration(noise=4), predict, dataset)
    assert [float(frame.target[0, 0]) for frame in captured["frames"]] == [1, 2, 6, 7, 8]
    assert list(captured["scenes"]) == [0, 0, 1, 1, 2]
    assert torch.allclose(captured["frames"][0].sigma, torch.full((12, 16), 0.2))
    assert (
        fitted.noise == 4
        and Calibration.model_validate_json(fitted.model_dump_json()).points == fitted.points
    )
