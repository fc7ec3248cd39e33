"""Training, calibration and prediction with cameras."""

import json
import logging
import math
import zlib
from io import BytesIO

import cv2
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from sigmadepth.data import synthetic
from sigmadepth.data.pairs import load_pairs, wrap_arrays
from sigmadepth.infer import Predictor
from sigmadepth.serve.server import create_app
from sigmadepth.store.run import Run
from sigmadepth.train.calibration import calibrate
from sigmadepth.train.engine.task import SampleKey
from sigmadepth.train.job import open_job
from sigmadepth.train.pipeline import train
from sigmadepth.train.stages.members import create_training_dataset

SIZE = (48, 64)
FOV = 65
RESPONSE = 0.4
PLAIN_LIST_COLUMNS = ("rgb", "depth", "category", "scene", "depth_scale")


def compute_fov(zoom):
    return math.degrees(2 * math.atan(math.tan(math.radians(FOV / 2)) / zoom))


def render_frames(seed, count, zooms=(1,), size=SIZE):
    """Return images, depths, scenes and fields of view. Red encodes depth, and green the horizontal ray angle."""
    rng = np.random.default_rng(seed)
    rows = []
    for scene in range(count):
        zoom = zooms[scene % len(zooms)]
        pose = synthetic.create_pose(np.array([0, -1.4, 0]), rng.uniform(-0.5, 0.5), rng.uniform(0.05, 0.3))
        depth = synthetic.render_room(synthetic.generate_room("office", rng), pose, size, compute_fov(zoom))[
            1
        ]
        ray = np.broadcast_to(((np.arange(size[1]) + 0.5) / size[1] - 0.5) / zoom, size)
        image = np.stack([128 + 90 * np.log(depth / 2.5), 128 + 150 * ray, np.full(size, 250)], 2)
        rows.append((image.round().clip(0, 255).astype(np.uint8), depth, scene, compute_fov(zoom)))
    return tuple(map(list, zip(*rows, strict=True)))


def predict_depth(image):
    """A model whose depth falls with the zoom, and whose shape error doubles in the dark."""
    red, green, _ = np.moveaxis(image * (250 / image[..., 2].mean()), 2, 0)
    zoom = 150 / np.polyfit(np.arange(green.shape[1]) / green.shape[1], green.mean(0), 1)[0]
    rng = np.random.default_rng(zlib.crc32(image.tobytes()))
    shape_error = cv2.resize(rng.normal(size=(6, 8)), green.shape[::-1]) * (0.1 if image.max() > 100 else 0.2)
    return 2.5 * np.exp((red - 128) / 90 + shape_error + 0.03 * rng.normal()) * zoom**-RESPONSE


def measure_results(results, depths):
    """Return the median ratio of predicted to true depth, and the coverage of the 90% interval."""
    bounds = np.array([result.interval(0.9) for result in results])
    ratio = np.median([result.depth / depth for result, depth in zip(results, depths, strict=True)])
    return ratio, np.mean((bounds[:, 0] <= depths) & (depths <= bounds[:, 1]))


def calibrate_function(directory, frames, **camera):
    run = calibrate({"model": predict_depth}, frames[:3], directory / "run", output="metres", **camera)
    return Predictor.from_pretrained(run.directory, members={"model": predict_depth})


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    return calibrate_function(tmp_path_factory.mktemp("lens"), render_frames(0, 40), fov=FOV)


@pytest.mark.parametrize("zoom", [0.8, 1, 1.5, 2])
def test_depth_and_interval_hold_for_another_lens(predictor, zoom):
    images, depths, _, fovs = render_frames(1, 16, [zoom])
    ratio, coverage = measure_results(predictor(images, fov=fovs[0]), depths)
    assert ratio == pytest.approx(1, abs=0.04) and 0.85 < coverage < 0.99
    assert measure_results(predictor(images), depths)[0] == pytest.approx(zoom**-RESPONSE, abs=0.04)


def test_interval_allows_for_an_unknown_camera_at_another_size(predictor, caplog):
    images, depths, *_ = render_frames(1, 16, [2], (60, 80))
    results = predictor(images)
    assert measure_results(results, depths)[1] > 0.9 and results[0].unknown_lens
    assert (results[0].fov, results[0].fov_source) == (pytest.approx(FOV), "assumed")
    assert caplog.text.count("no known camera") == 1


def test_interval_holds_in_the_dark(predictor):
    images, depths, *_ = render_frames(1, 16)
    assert 0.85 < measure_results(predictor([image // 8 for image in images]), depths)[1] < 0.98


def test_exif_sets_the_scale_and_an_argument_overrides_it(predictor, tmp_path):
    image = render_frames(1, 1)[0][0]
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.FocalLengthIn35mmFilm: 50}
    Image.fromarray(image).save(tmp_path / "photo.png", exif=exif)
    result = predictor(tmp_path / "photo.png")
    assert (
        result.fov_source == "exif" and result.fov == pytest.approx(38.2, abs=0.1) and result.fov_sets_scale
    )
    np.testing.assert_allclose(result.depth, predictor(image, fov=result.fov).depth, rtol=1e-5)
    overridden = predictor(tmp_path / "photo.png", fov=FOV)
    assert overridden.fov_source == "argument" and not overridden.unknown_lens
    np.testing.assert_allclose(overridden.depth, predictor(image).depth, rtol=1e-5)
    assert np.median(result.depth / overridden.depth) > 1.2


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_lens_is_read_with_one_opening_of_the_file(trained_run, suffix, tmp_path, monkeypatch):
    """The JPEG is decoded at half size, and its focal length is stated in pixels of the whole image."""
    exif = Image.Exif()
    tags = ExifTags.Base
    exif[ExifTags.IFD.Exif] = {
        tags.FocalLength: 8,
        tags.FocalPlaneXResolution: 100,
        tags.FocalPlaneResolutionUnit: 4,
    }
    path = tmp_path / f"photo.{suffix}"
    Image.fromarray(render_frames(1, 1)[0][0]).resize((1600, 1200)).save(path, exif=exif)
    predictor = Predictor.from_pretrained(trained_run)
    opened = []
    monkeypatch.setattr(
        Image, "open", lambda *args, open=Image.open, **kwargs: opened.append(1) or open(*args, **kwargs)
    )
    assert predictor(path).fov == pytest.approx(90) and len(opened) == 1


def test_black_bars_do_not_count_towards_the_lens(predictor):
    image = render_frames(1, 1)[0][0]
    padded = predictor(np.pad(image, ((0, 0), (16, 16), (0, 0))), fov=compute_fov(64 / 96))
    np.testing.assert_allclose(padded.depth[:, 16:-16], predictor(image).depth, rtol=1e-4)


def test_several_cameras_calibrate_together(tmp_path):
    frames = render_frames(0, 24, [0.7, 1, 2.5])
    predictor = calibrate_function(tmp_path, frames, fov=frames[3])
    assert predictor.calibration.scale.floor < 0.06**2
    for zoom in (0.7, 2.5):
        images, depths, _, fovs = render_frames(1, 8, [zoom])
        assert measure_results(predictor(images, fov=fovs[0]), depths)[0] == pytest.approx(1, abs=0.05)
    assert predictor(images[0]).unknown_lens


def test_precomputed_member_gets_a_wider_interval_for_another_lens(tmp_path):
    images, depths, scenes, _ = render_frames(0, 12)
    members = {"model": list(map(predict_depth, images))}
    predictor = Predictor.from_pretrained(
        calibrate(members, (images, depths, scenes), tmp_path / "run", fov=FOV).directory
    )
    images, depths, _, fovs = render_frames(1, 8, [2])
    results = predictor(images, fov=fovs[0], predictions={"model": list(map(predict_depth, images))})
    ratio, coverage = measure_results(results, depths)
    assert ratio < 0.85 and coverage > 0.9


def test_training_targets_refer_to_the_reference_zoom(quick_config, base_only_settings, tmp_path):
    images, depths, scenes, fovs = render_frames(0, 8, [1, 4])
    pairs = wrap_arrays(images, depths, scenes, fov=fovs)
    config = quick_config(**base_only_settings, base={"training": {"max_zoom": 2, "max_steps": 2}})
    job = open_job(train(pairs, tmp_path / "run", config), pairs)
    inputs = create_training_dataset(job, job.samples, config.base.training)
    inputs.colour_jitter = False
    for index, pair_index in enumerate(job.order):
        original, _, zoomed = (inputs[SampleKey(index, seed)] for seed in range(3))
        assert float(original["depth_factor"]) == pytest.approx(2 ** (pair_index % 2 - 0.5), rel=1e-3)
        zoom = float(zoomed["depth_factor"] / original["depth_factor"]) ** 2
        green_ranges = [np.ptp(sample["image"][1].numpy()) for sample in (original, zoomed)]
        assert 1 <= zoom <= 2.05 and green_ranges[1] == pytest.approx(green_ranges[0] / zoom, abs=3)


def test_zoomed_crops_train_alike_with_and_without_cached_features(
    pairs, frozen_config, tmp_path, read_run_weights
):
    weights = []
    for cache_gb in (0, 1):
        config = frozen_config(
            members={"mirrored": None}, runtime={"feature_cache_gb": cache_gb, "keep_caches": True}
        )
        training = config.base.training.model_copy(update={"max_zoom": 2, "epochs": 4, "optimiser": "adamw"})
        config = config.model_copy(update={"base": config.base.model_copy(update={"training": training})})
        run = train(pairs[:12], tmp_path / str(cache_gb), config)
        weights.append(read_run_weights(run.directory)["decoder0/patches.weight"])
    assert len(list(run.scratch.glob("features/*"))) == 3
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)


def test_run_is_upgraded_by_training_again_with_a_camera(
    rooms_copy, rewrite_list, quick_config, base_only_settings, recorded_steps, tmp_path, caplog
):
    pairs = rewrite_list(
        rooms_copy, lambda rows: [{key: row[key] for key in PLAIN_LIST_COLUMNS} for row in rows[:12]]
    )
    config = quick_config(**base_only_settings)
    train(pairs, tmp_path / "run", config)
    before = Predictor.from_pretrained(tmp_path / "run")(pairs[0].rgb, fov=30)
    assert not before.fov_sets_scale and "does not know its own camera" in caplog.text

    recorded_steps.clear()
    train(load_pairs(rooms_copy, fov=FOV), tmp_path / "run", config)
    predictor = Predictor.from_pretrained(tmp_path / "run")
    np.testing.assert_allclose(predictor(pairs[0].rgb).depth, before.depth, rtol=1e-5)
    assert not recorded_steps and not np.allclose(
        predictor(pairs[0].rgb, fov=30).depth, before.depth, rtol=1e-4
    )

    with caplog.at_level(logging.INFO):
        train(pairs, tmp_path / "run", config)
    assert "already trained" in caplog.text and Run.open(tmp_path / "run").meta.calibration.lens.has_focal


def test_commands_report_the_camera_and_the_robustness(trained_run, rooms_copy, rewrite_list, cli, tmp_path):
    pairs = rewrite_list(rooms_copy, lambda rows: rows[:4])
    assert (
        cli("predict", pairs[0].rgb, "--model", trained_run, "--out", tmp_path / "out", "--fov", 40).exit_code
        == 0
    )
    info = json.loads(next((tmp_path / "out").glob("*_info.json")).read_text())
    assert (info["fov"], info["fov_source"], info["fov_sets_scale"]) == (pytest.approx(40), "argument", True)

    output = cli(
        "evaluate", trained_run, "--data", rooms_copy, "--robustness", "--json", tmp_path / "scores.json"
    )
    summary = json.loads((tmp_path / "scores.json").read_text())
    unchanged, zoomed = (summary["robustness"][name] for name in ("Unchanged", "Zoom 2"))
    assert "Zoom 1.5" in output.stdout and unchanged["width90_no_camera"] == pytest.approx(
        unchanged["width90"]
    )
    for key in ("rel", "coverage90"):
        assert unchanged[key] == pytest.approx(summary["methods"]["meta"][key], abs=0.005)
    assert zoomed["width90_no_camera"] > zoomed["width90"]


def test_page_predicts_again_for_an_entered_field_of_view(predictor):
    image = render_frames(1, 1)[0][0]
    client = create_app(predictor).test_client()
    key = client.put("/predict", data=cv2.imencode(".png", image[..., ::-1])[1].tobytes()).json["key"]
    for fov in (30, None):
        depth = np.load(BytesIO(client.put(f"/photos/{key}/files/depth.npy", json={"fov": fov}).data))
        np.testing.assert_allclose(depth, predictor(image, fov=fov).depth, rtol=1e-5)
