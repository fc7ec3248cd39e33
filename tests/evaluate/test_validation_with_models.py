"""Model-based validation: unit errors, field-of-view mismatches and near-duplicate frames."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from sigmadepth.cli.predict import predict
from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import load_pairs, read_pair
from sigmadepth.data.samples import create_image_tensor
from sigmadepth.data.splits import create_split
from sigmadepth.data.synthetic import write_rooms
from sigmadepth.data.validation.survey import scan_dataset
from sigmadepth.ensemble.external_checks import validate_view
from sigmadepth.ensemble.members import Images, Photo
from sigmadepth.ensemble.scale_errors import ScaleError
from sigmadepth.ensemble.sources import convert_to_prediction
from sigmadepth.evaluate.external import score_predictions
from sigmadepth.evaluate.scoring import Scorer
from sigmadepth.evaluate.seen import find_seen_partitions
from sigmadepth.evaluate.truth_units import validate_truth_units
from sigmadepth.store.networks import load_ensemble
from sigmadepth.store.run import Run
from sigmadepth.train.calibration import calibrate

FEET_PER_METRE = 3.281


@pytest.fixture(scope="module")
def unseen_list(tmp_path_factory):
    return write_rooms(tmp_path_factory.mktemp("new"), scenes=12, size=(48, 64), seed=11)


def test_ground_truth_in_feet_is_rejected_unless_verified(trained_run, unseen_list, tmp_path):
    source = shutil.copytree(unseen_list.parent, tmp_path / "data") / unseen_list.name
    run = Run.open(trained_run)
    assert len(Scorer(run, load_pairs(source)).score()) == 24
    source.write_text(source.read_text().replace(",1000", ",304.8"))
    with pytest.raises(InputError, match=r"is [23]\.\d+ times that of the model.*another unit"):
        Scorer(run, load_pairs(source)).score()
    with pytest.raises(InputError, match=r"times that of 'run'.*another unit"):
        calibrate([trained_run], source, tmp_path / "calibrated")
    (source.parent / "verified_units.txt").write_text("*")
    assert len(Scorer(run, load_pairs(source)).score()) == 24


@pytest.mark.parametrize(("names", "frame_count"), [(["first"], 24), (["first", "second"], 6)])
def test_external_member_unit_change_is_rejected(names, frame_count, unseen_list, tmp_path):
    pairs = load_pairs(unseen_list)[:frame_count]
    images, depths = zip(*map(read_pair, pairs), strict=True)
    generator = np.random.default_rng(0)
    members = {
        name: [depth * np.exp(generator.normal(0, 0.05, depth.shape)) for depth in depths] for name in names
    }
    ensemble = load_ensemble(calibrate(members, pairs, tmp_path / "run"), {})

    def predict_frame(index, factor):
        predictions = {name: convert_to_prediction(depths[index], name) for name in names}
        predictions[names[-1]] = convert_to_prediction(factor * depths[index], names[-1])
        pixels = create_image_tensor(images[index], ensemble.image_size)[None] / 255
        ensemble.predict(Images(pixels, [Photo(images[index], predictions=predictions)]))

    for index in range(0, frame_count, 4):
        predict_frame(index, 1.2)
        for factor in (FEET_PER_METRE, 1 / FEET_PER_METRE)[
            : len(names)
        ]:  # with a single member, 1 / FEET_PER_METRE resembles a close-up
            with pytest.raises(InputError, match="another unit"):
                predict_frame(index, factor)


def test_validate_view_rejects_mismatched_field_of_view(tmp_path):
    image, depth = read_pair(load_pairs(write_rooms(tmp_path, scenes=1, size=(96, 160)))[0])
    for size in [(160, 96), (80, 48), (224, 128), (96, 96)]:
        validate_view(cv2.resize(depth, size), image, "prediction")
    for values, expected in [
        (cv2.resize(depth, (48, 64)), "48×64, which lies across the 160×96 image"),
        (depth[:, 16:144], "another aspect ratio"),
        (depth[:, 32:128], "centre crop"),
        (np.pad(depth, ((32, 32), (0, 0)), "edge"), "padded"),
    ]:
        with pytest.raises(InputError, match=expected):
            validate_view(values, image, "prediction")


def test_point_corrected_predictions_are_rejected(invoke, stub_predictor, save_photo):
    save_photo("data/rgb_1.png")
    np.save("data/depth_1.npy", np.repeat([[1.0] * 16 + [10.0] * 16], 24, 0))
    Path("points.csv").write_text("x,y,metres\n4,4,1.0\n")
    invoke(predict, "data/rgb_1.png", "--model", "run", "--out", "plain")
    assert score_predictions(Path("plain"), load_pairs("data"))["images"] == 1
    invoke(predict, "data/rgb_1.png", "--model", "run", "--out", "corrected", "--points", "points.csv")
    with pytest.raises(InputError, match="corrected with measured points"):
        score_predictions(Path("corrected"), load_pairs("data"))


@pytest.fixture
def walk_pairs(rendered_clip, tmp_path):
    for index, depth in enumerate(rendered_clip.depths):
        Image.open(rendered_clip.directory / f"{index}.png").save(tmp_path / f"{index:02}_rgb.png")
        np.save(tmp_path / f"{index:02}_depth.npy", depth)
    return load_pairs(tmp_path)


@pytest.mark.parametrize("step", [1, 3])
def test_video_sequence_counts_as_one_scene(walk_pairs, step):
    pairs = walk_pairs[::step]
    assert len(set(pairs.scenes)) == 12 // step
    assert create_split(pairs, scan_dataset(pairs), fraction=1)[0].held_out_scene_count == 1


def test_neighbouring_video_frames_count_as_seen(walk_pairs, unseen_list):
    even = walk_pairs[::2]
    split = create_split(even, scan_dataset(even), fraction=1)[0]
    odd, unseen = (
        [content.signature for content in scan_dataset(pairs)]
        for pairs in (walk_pairs[1::2], load_pairs(unseen_list))
    )
    assert find_seen_partitions(split, odd + unseen) == ["held_out"] * 6 + [None] * 24
    with pytest.raises(InputError, match="near-duplicate of a training image"):
        create_split(even, scan_dataset(even), fraction=1, inherited=odd)


@pytest.mark.parametrize(
    ("offsets", "shape_error", "is_rejected"),
    [
        ([0.1, -0.1, 0, 0.05, 1.19], 0.1, True),
        ([1.19], 0.1, True),
        ([1.19] * 5, 0.5, False),  # out-of-distribution images
        ([-0.5, -0.4, -0.6, -0.45, -1.1], 0.1, False),  # a biased model
        ([0.5, -0.4, 0, 0.3, -1.1], 0.1, False),  # errors that exceed the calibrated sigma
    ],
)
def test_validate_truth_units_distinguishes_unit_error_from_model_error(
    unseen_list, offsets, shape_error, is_rejected
):
    errors = {2 * index: ScaleError(offset, shape_error, 0.1, 0.2) for index, offset in enumerate(offsets)}
    with pytest.raises(InputError, match="another unit") if is_rejected else nullcontext():
        validate_truth_units(load_pairs(unseen_list), errors, "the model")
