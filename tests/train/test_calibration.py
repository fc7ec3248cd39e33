"""`calibrate`, and prediction with a calibrated run."""

import json
import re
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image

from sigmadepth.cli.predict import predict as predict_command
from sigmadepth.common.errors import InputError
from sigmadepth.common.settings import Runtime
from sigmadepth.data.pairs import load_pairs, read_pair
from sigmadepth.data.synthetic import write_rooms
from sigmadepth.ensemble.members import Photo
from sigmadepth.ensemble.sources import CheckpointMember
from sigmadepth.evaluate.scoring import Scorer
from sigmadepth.evaluate.summary import summarise_model
from sigmadepth.infer import Predictor, PredictorModule
from sigmadepth.infer.files.prediction_directory import PredictionDirectory
from sigmadepth.store.run import Run
from sigmadepth.train.calibration import calibrate
from sigmadepth.train.pipeline import train


@pytest.fixture(scope="session")
def save_checkpoint(tmp_path_factory):
    """Return a function that saves a tiny random transformers model, with output "metres", "inverse" or undeclared."""

    def save(output):
        vit = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 56}
        backbone = hf.Dinov2Config(
            **vit, patch_size=14, out_indices=[1, 2, 3, 4], reshape_hidden_states=False
        )
        shared = {"backbone_config": backbone, "neck_hidden_sizes": [8, 8, 16, 16], "fusion_hidden_size": 8}
        kind = "metric" if output == "metres" else "relative"
        config = hf.DepthAnythingConfig(
            **shared, reassemble_hidden_size=16, depth_estimation_type=kind, max_depth=5
        )
        torch.manual_seed(0)
        model = hf.AutoModelForDepthEstimation.from_config(config if output else hf.DPTConfig(**shared))
        for name, layer in model.named_modules():  # the default initialisation gives a constant output
            if isinstance(layer, torch.nn.Conv2d):
                torch.nn.init.normal_(layer.weight, std=1.2 * layer.weight[0].numel() ** -0.5)
                if "head" in name and layer.out_channels == 1:
                    torch.nn.init.constant_(layer.bias, 0 if output == "metres" else 2)
                    if output != "metres":  # otherwise the last ReLU could make most of the map 0
                        layer.weight.data.abs_()
        directory = tmp_path_factory.mktemp("checkpoint") / (output or "undeclared")
        model.save_pretrained(directory)
        processor = {"image_processor_type": "DPTImageProcessor", "size": 56, "keep_aspect_ratio": True}
        (directory / "preprocessor_config.json").write_text(
            json.dumps(processor | {"ensure_multiple_of": 14})
        )
        return directory

    return save


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """24 scenes to calibrate on, and 24 others to test on."""
    directory = tmp_path_factory.mktemp("frames")
    return [
        load_pairs(write_rooms(directory / str(seed), scenes=24, size=(24, 32), seed=seed)) for seed in (7, 8)
    ]


@pytest.fixture(scope="module")
def model(frames):
    """Return a factory of predictors that return each frame's ground truth with smooth, seeded noise."""
    truths = {image.tobytes(): depth for pairs in frames for image, depth in map(read_pair, pairs)}

    def create_predictor(seed, noise=0.1, change=lambda depth, _random: depth):
        def predict(image):
            random = np.random.default_rng([seed, zlib.crc32(image.tobytes())])
            field = F.interpolate(torch.tensor(random.normal(size=(1, 1, 6, 8))), (24, 32), mode="bilinear")
            return change(truths[image.tobytes()] * np.exp(noise * field[0, 0].numpy()), random)

        return predict

    return create_predictor


def compute_scores(run, pairs, members=None):
    scorer = Scorer(Run.open(run.directory), pairs, members)
    return summarise_model(scorer, scorer.score())


def save_predictions(directory, function, *lists, sigma=None):
    for pair in (pair for pairs in lists for pair in pairs):
        file = directory / Path(pair.name).with_suffix(".npy")
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, depth := function(read_pair(pair)[0]).astype(np.float32))
        if sigma:
            np.save(file.with_name(f"{file.stem}_sigma.npy"), sigma * depth)
    return directory


@pytest.fixture(scope="module")
def mixed(model):
    return {
        "noise": lambda image: 1 + 3 * (image[..., 0] % 2.0),
        "disparity": model(
            1, change=lambda depth, random: random.uniform(1, 50) / depth - random.uniform(0, 3)
        ),
        "millimetres": model(2, change=lambda depth, _: 1000 * depth),
        "unitless": model(3, change=lambda depth, random: depth * np.exp(random.normal())),
    }


@pytest.fixture(scope="module")
def mixed_run(mixed, frames, tmp_path_factory):
    return calibrate(mixed, frames[0], tmp_path_factory.mktemp("mixed") / "run")


def test_calibrate_fuses_mixed_outputs_with_valid_coverage(mixed, mixed_run, frames):
    output_types = {member.name: (member.relative, member.inverse) for member in mixed_run.manifest.members}
    assert next(iter(output_types)) == "millimetres" and output_types["millimetres"] == (False, False)
    assert output_types["disparity"] == (True, True) and output_types["unitless"] == (True, False)
    summary = compute_scores(mixed_run, frames[1], mixed)
    meta = summary["methods"]["meta"]
    assert meta["sirmse"] < 0.75 * min(member["sirmse"] for member in summary["members"].values())
    assert meta["rel"] < 0.04 and 0.87 < meta["coverage90"] < 0.95 and summary["seen"] == 0
    assert compute_scores(mixed_run, frames[0][:4], mixed)["seen"] == 4
    assert summary["members_of_unknown_data"] == list(output_types)


def test_inactive_member_is_not_required_or_run(mixed, mixed_run, frames):
    def raise_if_called(_image):
        raise AssertionError("an inactive member was run")

    photo = frames[1][0].rgb
    active_members = {name: member for name, member in mixed.items() if name != "noise"}
    result = Predictor.from_pretrained(mixed_run.directory, members=mixed | {"noise": raise_if_called})(photo)
    assert not result.weights[result.members.index("noise")].any()
    np.testing.assert_array_equal(
        Predictor.from_pretrained(mixed_run.directory, members=active_members)(photo).depth, result.depth
    )
    assert "noise" not in compute_scores(mixed_run, frames[1][:2], active_members)["members"]


def test_predictor_rejects_missing_unknown_and_changed_members(mixed, mixed_run, frames):
    image = read_pair(frames[1][0])[0]

    def predict(**changes):
        members = {name: member for name, member in (mixed | changes).items() if member}
        return Predictor.from_pretrained(mixed_run.directory, members=members)(image)

    depth = mixed["millimetres"](image)
    for changes, message in [
        ({"unitless": None}, "does not store its member 'unitless'"),
        ({"typo": len}, "no external member 'typo'"),
        ({"millimetres": lambda _: depth / 1000}, "'millimetres' .* another unit"),
        ({"millimetres": lambda _: depth * 3.281}, "'millimetres' .* another unit"),
        ({"millimetres": lambda _: depth * 10}, "'millimetres' .* another unit"),
        ({"disparity": lambda _: depth}, "calibrated as inverse depth, but .* the other way"),
        ({"millimetres": lambda _: (depth, depth / 10)}, "calibrated with no sigma"),
        ({"millimetres": lambda _: depth.T}, "lies across"),
        ({"millimetres": lambda _: depth * np.nan}, "no valid value"),
        ({"millimetres": lambda _: {"depth": depth}}, "must give an array"),
        ({"millimetres": lambda _: image}, r"must give depth \[h, w\]"),
    ]:
        with pytest.raises(InputError, match=message):
            predict(**changes)


@pytest.mark.parametrize(
    ("change", "space"),
    [
        (lambda depth, _: (depth - depth.min()) / np.ptp(depth), "depth"),
        (lambda depth, _: (np.log(depth) - np.log(depth).mean()) / np.log(depth).std(), "log"),
        (lambda depth, _: depth / depth.max(), "inverse"),
    ],
)
def test_normalised_maps_are_aligned_in_inferred_space(change, space, model, frames, tmp_path):
    members = {"normalised": model(1, noise=0.02, change=change), "metric": model(2)}
    run = calibrate(members, frames[0][:8], tmp_path / "run")
    assert (run.manifest.members[1].relative, run.manifest.members[1].space) == (True, space)
    summary = compute_scores(run, frames[1][:8], members)
    assert summary["methods"]["meta"]["sirmse"] < 0.5 * summary["members"]["metric"]["sirmse"]
    with pytest.raises(InputError, match="Add a member that predicts metres"):
        calibrate({"normalised": members["normalised"]}, frames[0][:8], tmp_path / "alone")


def test_function_member_may_reuse_buffer_of_any_size(model, frames, tmp_path):
    function = model(1, noise=0.02)
    buffer = torch.empty(24, 32)
    members = {"custom": lambda image: buffer.copy_(torch.tensor(function(image)))}
    run = calibrate(members, frames[0][:8], tmp_path / "run")
    assert run.meta.members["custom"] < 0.02
    predictor = Predictor.from_pretrained(run.directory, members={"custom": lambda _: buffer})
    assert predictor(np.zeros((48, 64, 3), np.uint8)).depth.shape == (48, 64)
    with pytest.raises(InputError, match="lies across"):
        predictor(np.zeros((64, 48, 3), np.uint8))


def test_calibrate_uses_largest_size_and_accepts_sky_depth(model, frames, tmp_path):
    images, depths = map(list, zip(*map(read_pair, frames[0][:8]), strict=True))
    images[3], depths[3] = (maps.repeat(2, 0).repeat(2, 1) for maps in (images[3], depths[3]))
    predictions = [depth.copy() for depth in depths]
    predictions[0][:14] = 1000
    depths[0][:14] = 0
    truths = [torch.tensor(depth, requires_grad=True) for depth in depths]
    run = calibrate({"custom": predictions}, [images, truths], tmp_path / "run", runtime=Runtime(workers=1))
    assert run.config.size == (48, 64)
    predictor = Predictor.from_pretrained(run.directory)
    infinite = np.where(predictions[1] > np.median(predictions[1]), np.inf, predictions[1])
    assert predictor(images[0], predictions={"custom": predictions[0]}).depth[0, 0] == pytest.approx(
        1000, rel=0.01
    )
    assert predictor(images[1], predictions={"custom": infinite}).depth.max() == pytest.approx(
        np.median(predictions[1]), rel=0.02
    )


def test_near_duplicate_frames_form_one_scene(frames, tmp_path):
    image, depth = read_pair(frames[0][0])
    random = np.random.default_rng(0)
    images = [(image + random.integers(-3, 4, image.shape)).clip(0, 255).astype(np.uint8) for _ in range(12)]
    run = calibrate({"custom": [1.1 * depth] * 12}, (images, [depth] * 12), tmp_path / "run")
    assert run.read_split().held_out_scene_count == 1


def test_prediction_directory_rejects_other_photo_or_relative_depth(invoke, stub_predictor, save_photo):
    invoke(predict_command, save_photo("day1/IMG_0.png"), "--model", "run", "--out", "metres")
    Path("small").mkdir()
    Image.open("day1/IMG_0.png").resize((16, 12), Image.Resampling.BOX).save("small/IMG_0.png")
    assert PredictionDirectory(Path("metres")).find_file(Path("small/IMG_0.png")).name == "IMG_0_depth.npy"
    with pytest.raises(InputError, match="is not in metres"):
        PredictionDirectory(Path("metres")).find_file(save_photo("day2/IMG_0.png", red=20))
    invoke(predict_command, "day1", "--out", "relative")
    with pytest.raises(InputError, match="calibrated with metric depth"):
        PredictionDirectory(Path("relative"), metric=True)(
            Photo(np.zeros((24, 32, 3), np.uint8), Path("day1/IMG_0.png"))
        )


@pytest.mark.parametrize("with_sigma", [False, True])
def test_invalid_pixels_are_filled_with_high_sigma(with_sigma, model, frames, tmp_path):
    function = model(1, noise=0.02)
    image, truth = read_pair(frames[1][0])
    random_sigma = np.random.default_rng(0).uniform(0, 3, truth.shape)

    def format_prediction(depth):
        return (depth, random_sigma) if with_sigma else depth

    run = calibrate({"custom": lambda image: format_prediction(function(image))}, frames[0], tmp_path / "run")
    predictor = Predictor.from_pretrained(run.directory)
    with_holes = function(image)
    with_holes[8:12, 8:12] = np.nan
    with_holes[16:20, 8:12] = 0
    result = predictor(image, predictions={"custom": format_prediction(with_holes)})
    assert np.abs(np.log(result.depth / truth)).max() < 0.7
    relative_sigma = result.sigma / result.depth
    assert min(relative_sigma[9, 9], relative_sigma[17, 9]) > 0.3 > 10 * np.median(relative_sigma)


def test_variance_model_captures_edge_errors(model, frames, tmp_path):
    def blur_depth(depth, _random):
        return F.avg_pool2d(torch.tensor(depth)[None], 3, 1, 1, count_include_pad=False)

    members = {"blurry": model(1, noise=0.005, change=blur_depth)}
    meta = compute_scores(calibrate(members, frames[0], tmp_path / "run"), frames[1], members)["methods"][
        "meta"
    ]
    assert meta["interval_score"] < 0.8 * meta["interval_score_constant"]


def test_calibrate_requires_metric_member(mixed, frames, save_checkpoint, tmp_path):
    for members in ({name: mixed[name] for name in ("disparity", "unitless")}, [save_checkpoint("inverse")]):
        with pytest.raises(InputError, match="Add a member that predicts metres"):
            calibrate(members, frames[0], tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_few_frames_select_simple_rule_and_limit_intervals(model, frames, tmp_path):
    members = {"one": model(1), "two": model(2)}
    run = calibrate(members, frames[0][:6], tmp_path / "run")
    result = Predictor.from_pretrained(run.directory, members=members)(frames[1][0].rgb)
    assert run.meta.rule != "unet" and result.interval(0.75)[0].min() > 0
    with pytest.raises(InputError, match="needs 9 held-out scenes, and this run has 3"):
        result.interval(0.9)


def test_cli_accepts_prediction_directories(cli, model, frames, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit, test = frames
    for part, pairs in (("fit", fit), ("test", test)):
        save_predictions(Path(part, "a"), model(1), pairs, sigma=0.1)
        save_predictions(Path(part, "b"), model(2, change=lambda depth, _: 2 * depth[::2, ::2]), pairs)
    assert cli("calibrate", "a=fit/a", "b=fit/b", "--data", fit.source, "--out", "run").exit_code == 0
    member_options = ["--member", "a=test/a", "--member", "b=test/b"]
    assert (
        cli("evaluate", "run", "--data", test.source, *member_options, "--json", "scores.json").exit_code == 0
    )
    assert cli("report", "run", "--data", test.source, *member_options).exit_code == 0
    shutil.copy(test[0].rgb, "unlisted.png")
    predict = ["predict", test[0].rgb, "unlisted.png", "--model", "run", "--out", "out", "--interval", 0.9]
    result = cli(*predict, *member_options)
    assert result.exit_code == 1 and "unlisted.png is not in" in result.output
    (file,) = Path("out").glob("*_depth.npy")
    expected = json.loads(Path("scores.json").read_text())["per_image"][0]["rel"]
    assert np.mean(np.abs(np.load(file) / read_pair(test[0])[1] - 1)) == pytest.approx(expected, rel=1e-3)
    for arguments, message in [
        (predict, "--member a=DIRECTORY"),
        ([*predict, *member_options, "--out", "test/a/new"], "holds the predictions of 'a'"),
        ([*predict[:-1], 0.99, *member_options], "needs 99 held-out scenes"),
        (["calibrate", "fit/a", "--data", fit.source, "--out", "other"], "write NAME=fit/a"),
        (["calibrate", "a=fit/a", "a=fit/b", "--data", fit.source, "--out", "other"], "a unique name"),
        (
            [
                "calibrate",
                "a=fit/a",
                "b=fit/b",
                "--output",
                "a=inverse",
                "--data",
                fit.source,
                "--out",
                "other",
            ],
            "increase with",
        ),
        (["calibrate", "runs/gone", "--data", fit.source, "--out", "other"], "there is no"),
        (["train", "--data", fit.source, "--out", "run", "--preset", "tiny"], "another command"),
    ]:
        result = cli(*arguments)
        assert result.exit_code == 1 and message in result.output


def test_recalibration_archives_previous_run(model, frames, tmp_path):
    first = {"custom": model(1)}
    photo = frames[1][0].rgb
    before = Predictor.from_pretrained(calibrate(first, frames[0], tmp_path).directory, members=first)(
        photo
    ).depth
    doubled = {"custom": model(1, change=lambda depth, _: 2 * depth)}
    after = Predictor.from_pretrained(calibrate(doubled, frames[0], tmp_path).directory, members=doubled)(
        photo
    ).depth
    np.testing.assert_allclose(after, before, rtol=0.02)
    np.testing.assert_array_equal(
        Predictor.from_pretrained(tmp_path / "previous/1", members=first)(photo).depth, before
    )


def test_recalibrated_run_fits_new_camera_and_is_self_contained(run_copy, tmp_path, snapshot_directory):
    """The new camera's depth is 1.5 times as far."""
    fit, test = (write_rooms(tmp_path / str(seed), scenes=20, size=(48, 64), seed=seed) for seed in (7, 8))
    for file in (fit, test):
        file.write_text(file.read_text().replace(",1000", ",666.67"))
    with pytest.raises(InputError, match="holds a trained run"):
        calibrate([run_copy], fit, run_copy)
    before = snapshot_directory(run_copy)
    test = load_pairs(test)
    old = compute_scores(Run.open(run_copy), test)
    run = calibrate([run_copy], fit, tmp_path / "new")
    assert snapshot_directory(run_copy) == before
    shutil.rmtree(run_copy)
    new = compute_scores(run, test)["methods"]["meta"]
    assert new["sirmse"] == pytest.approx(old["methods"]["meta"]["sirmse"], rel=1e-2)
    assert new["rel"] < 0.75 * old["methods"]["meta"]["rel"] and 0.85 < new["coverage90"] < 0.97
    results = Predictor.from_pretrained(run.directory)(
        [*(pair.rgb for pair in test), np.full((48, 64, 3), (255, 0, 255), np.uint8)]
    )
    assert results[-1].unfamiliar and np.mean([result.unfamiliar for result in results[:-1]]) < 0.2


def test_calibrate_rejects_frames_seen_by_member(trained_run, pairs, tmp_path):
    with pytest.raises(InputError, match="trained or calibrated on all of these frames"):
        calibrate([trained_run], pairs, tmp_path / "run")


def test_calibrated_run_nests_with_external_members(model, frames, tmp_path):
    members = {"one": model(1), "two": model(2)}
    image, truth = read_pair(frames[1][0])
    inner = calibrate({"one": members["one"]}, frames[0][:24], tmp_path / "inner")
    arrays = {"one": [members["one"](read_pair(pair)[0]) for pair in frames[0][24:]]}
    outer = calibrate({"inner": inner.directory} | members | arrays, frames[0][24:], tmp_path / "outer")
    predictor = Predictor.from_pretrained(outer.directory, members=members)
    result = predictor(image)
    predictor.model.fuse_members = torch.compile(predictor.model.fuse_members, backend="eager")
    np.testing.assert_allclose(predictor(image).depth, result.depth, rtol=1e-5)
    assert set(result.members) == {"inner", "two"}
    assert np.log(result.depth / truth).std() < 0.9 * np.log(members["one"](image) / truth).std()


def test_checkpoint_matches_transformers_pipeline(cli, save_checkpoint, frames, tmp_path):
    photo = Image.open(frames[1][0].rgb).resize((150, 100))
    pairs = frames[1]
    for output in ("metres", "inverse"):
        directory = save_checkpoint(output)
        expected = hf.pipeline("depth-estimation", str(directory), device="cpu")(photo)[
            "predicted_depth"
        ].numpy()
        predictor = Predictor.from_pretrained(directory, precision="float32")
        result, _ = predictor([photo, photo.rotate(90, expand=True)])
        actual = result.depth if output == "metres" else 1 / result.depth
        assert np.abs(actual - expected).mean() < 0.01 * expected.mean() < expected.std()
        assert result.relative == (output == "inverse") and result.sigma.mean() > 0
        with pytest.raises(InputError, match="not calibrated"):
            result.interval(0.9)
        assert cli("predict", pairs[0].rgb, "--model", directory, "--out", tmp_path / output).exit_code == 0
        (info,) = (json.loads(file.read_text()) for file in (tmp_path / output).glob("*_info.json"))
        assert not info["calibrated"] and ("rgb_0_depth.npy" in info["files"]) == (output == "metres")
        json_file = tmp_path / f"{output}.json"
        assert cli("evaluate", directory, "--data", pairs.source, "--json", json_file).exit_code == 0
        summary = json.loads(json_file.read_text())
        assert summary["alignment"] == (None if output == "metres" else "inverse") and summary["seen"] is None


def test_checkpoint_without_declared_output_requires_option(cli, save_checkpoint, frames, tmp_path):
    undeclared = save_checkpoint(None)
    metric = save_checkpoint("metres")
    predict = ["predict", frames[1][0].rgb, "--model", undeclared, "--out", tmp_path / "out"]
    fit = ["calibrate", undeclared, metric, "--data", frames[0].source, "--out", tmp_path / "run"]
    for command in (predict, fit):
        assert "--output metres|relative|inverse" in cli(*command).output
        assert cli(*command, "--output", "inverse").exit_code == 0
    assert [member.relative for member in Run.open(tmp_path / "run").manifest.members] == [False, True]


def test_calibrated_checkpoint_is_self_contained_with_detector(cli, save_checkpoint, frames, tmp_path):
    directory = save_checkpoint("metres")
    run = calibrate([directory], frames[0], tmp_path / "run")
    uncalibrated = Predictor.from_pretrained(directory)(frames[1][0].rgb).depth
    shutil.rmtree(directory)
    assert str(directory.parent) not in "".join(
        (run.directory / name).read_text() for name in ("manifest.json", "config.yaml")
    )
    result = Predictor.from_pretrained(run.directory)(frames[1][0].rgb)
    assert np.corrcoef(result.depth.flat, uncalibrated.flat)[0, 1] > 0.98 and result.ood_score > 0
    assert 0.85 < compute_scores(run, frames[1])["methods"]["meta"]["coverage90"] < 0.97
    unfamiliar = frames[1][0].rgb.parent
    assert (
        "mahalanobis"
        in cli("ood", "evaluate", run.directory, "--data", frames[1].source, "--ood", unfamiliar).output
    )
    predictor = Predictor.from_pretrained(run.directory, "cpu", precision="float32")
    pixels = torch.tensor(read_pair(frames[1][0])[0]).permute(2, 0, 1)
    expected = predictor(pixels)
    outputs = PredictorModule(predictor)(pixels[None] / 255)
    for output, values in zip(outputs, (expected.depth, expected.sigma, expected.ood_score), strict=True):
        np.testing.assert_allclose(output[0], values, rtol=1e-3)


def test_train_accepts_checkpoint_members(save_checkpoint, pairs, quick_config, tmp_path):
    members = {name: {"checkpoint": str(save_checkpoint(name))} for name in ("metres", "inverse")}
    config = quick_config(experts=None, members=members | {"mirrored": None}, distillation={"epochs": 1})
    run = train(pairs, tmp_path / "run", config)
    assert [member.relative for member in run.manifest.members] == [False, False, True]
    assert list(compute_scores(run, pairs[:4])["members"]) == ["base", "metres", "inverse"]
    loaded = Predictor.from_pretrained(run.directory).model.members.entries
    assert sum(isinstance(member, CheckpointMember) for member in loaded) == len(run.meta.active) - 1
    with pytest.raises(InputError, match=r"undeclared: .*--output"):
        train(
            pairs,
            tmp_path / "run",
            quick_config(members={"undeclared": {"checkpoint": str(save_checkpoint(None))}}),
        )


def test_guide_examples_run(model, frames, save_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide = (Path(__file__).parents[2] / "docs/calibrate.md").read_text("utf-8")
    guide = guide.replace("Intel/zoedepth-nyu-kitti", str(save_checkpoint("metres")))
    shutil.copytree(frames[0].source.parent, ".", dirs_exist_ok=True)
    shutil.copy(frames[0].source, "frames.csv")
    shutil.copy(frames[1][0].rgb, "photo.jpg")
    images, depths = zip(*map(read_pair, frames[0]), strict=True)
    image, truth = read_pair(frames[1][0])
    names = {
        "my_model": model(1),
        "images": images,
        "depths": depths,
        "scenes": frames[0].scenes,
        "image": image,
    }
    for name, function in (("first", model(2)), ("second", model(3))):
        names |= {name: list(map(function, images)), f"new_{name}": function(image)}
    examples = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    assert len(examples) == 2
    for example in examples:
        exec(example, names)
        assert np.mean((names.pop("low") < truth) & (truth < names.pop("high"))) > 0.7
