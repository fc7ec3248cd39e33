import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from sigmadepth.common.errors import InputError
from sigmadepth.data.samples import create_image_tensor
from sigmadepth.data.validation.duplicates import compute_signature
from sigmadepth.ensemble.members import Images, Photo
from sigmadepth.evaluate.seen import find_seen_partitions
from sigmadepth.infer import Predictor
from sigmadepth.ood.detector_set import DetectorSet
from sigmadepth.store.networks import load_members
from sigmadepth.store.run import Run

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("version", [1, 2])
def test_released_format_reproduces_predictions(version):
    """Never regenerate these directories: users' runs cannot be regenerated either."""
    directory = FIXTURES / f"format{version}"
    expected = np.load(directory / "expected.npz")
    result = Predictor.from_pretrained(directory / "run", "cpu", precision="float32")(expected["image"])
    student = Predictor.from_pretrained(directory / "run", "cpu", precision="float32", distilled=True)(
        expected["image"]
    )
    actual = {
        "depth": result.depth,
        "sigma": result.sigma,
        "weights": result.weights,
        # Override the scene count, so that the stored quantiles are compared at this level.
        "high": replace(result, calibration=result.calibration.model_copy(update={"scenes": 9})).interval(
            0.9
        )[1],
        "ood_score": result.ood_score,
        "distilled": student.depth,
    }
    for name, value in actual.items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-3, err_msg=name)
    run = Run.open(directory / "run")
    assert len(DetectorSet(run, load_members(run), list(run.manifest.detectors)).detectors) == 9
    assert run.read_histories()["member0"]["title"] == "base"


@pytest.mark.parametrize("distilled", [False, True])
def test_format1_interval_is_limited_by_held_out_count(distilled):
    predictor = Predictor.from_pretrained(FIXTURES / "format1/run", "cpu", distilled=distilled)
    result = predictor(np.load(FIXTURES / "format1/expected.npz")["image"])
    assert (result.interval(0.85)[1] > result.depth).all()
    for probability in (0.9, 0.999):
        with pytest.raises(InputError, match="enough for 85% at most"):
            result.interval(probability)


def test_error_names_missing_extra(cli, tmp_path, monkeypatch):
    run = shutil.copytree(FIXTURES / "format2/run", tmp_path / "run")
    edit_manifest(lambda manifest: manifest["members"][0].update(architecture={}))(run)
    edit_manifest(
        lambda manifest: manifest["members"][0]["network"].update(family="monodepth2", backbone="resnet18")
    )(run)
    monkeypatch.setitem(sys.modules, "timm", None)
    for name in [name for name in sys.modules if name.endswith(("monodepth2", "timm_encoder"))]:
        monkeypatch.delitem(sys.modules, name)
    Image.new("RGB", (32, 24)).save(tmp_path / "a.png")
    result = cli("predict", tmp_path / "a.png", "--model", run, "--out", tmp_path / "out")
    assert result.exit_code == 1 and 'pip install "sigmadepth[timm]"' in result.output


def test_format2_run_loads_all_components():
    """It has a U-Net, inactive members, a public checkpoint and a split."""
    expected = np.load(FIXTURES / "format2/expected.npz")
    run = Run.open(FIXTURES / "format2/run")
    assert [member.kind for member in run.manifest.members] == [*["network"] * 4, "checkpoint"]
    assert (run.meta.rule, run.meta.active, run.meta.calibration.scenes) == ("unet", [0, 3, 4], 9)
    assert not expected["weights"][1:3].any() and expected["weights"][[0, 3, 4]].mean((1, 2)).min() > 0.005
    image = expected["image"]
    with torch.no_grad():
        maps = load_members(run)(
            Images(create_image_tensor(image, run.config.image_size)[None] / 255, [Photo(image)])
        )
    np.testing.assert_allclose(maps.depths[0], expected["member_depths"], rtol=1e-3)
    split = run.read_split()
    assert find_seen_partitions(split, [compute_signature(image), compute_signature(image[::-1].copy())]) == [
        "held_out",
        None,
    ]
    assert (
        len(split.get_indices("train")),
        split.held_out_scene_count,
        len(split.get_indices("unused")),
    ) == (20, 9, 1)
    assert not run.is_config_modified()


def test_predictor_accepts_paths_images_and_arrays(trained_run, pairs):
    predictor = Predictor.from_pretrained(trained_run, precision="float32")
    image = Image.open(pairs[0].rgb)
    results = predictor([pairs[0].rgb, str(pairs[0].rgb), image, np.asarray(image), image.resize((31, 77))])
    for result in results[1:4]:
        np.testing.assert_allclose(result.depth, results[0].depth, rtol=1e-5)
    last = results[-1]
    assert last.depth.shape == last.sigma.shape == (77, 31) and last.depth.dtype == np.float32
    np.testing.assert_allclose(last.weights.sum(0), 1, rtol=1e-5)
    np.testing.assert_allclose(np.hypot(last.noise_sigma, last.disagreement_sigma), last.sigma, rtol=1e-5)
    low, high = last.interval(0.5)
    lower, higher = last.interval(0.9)
    assert (np.diff([0 * low, lower, low, last.depth, high, higher], axis=0) > 0).all()
    assert predictor([]) == []
    with pytest.raises(InputError, match="cuda:99"):
        Predictor(predictor.model, device="cuda:99")


def edit_manifest(change):
    def apply_edit(run):
        manifest = json.loads((run / "manifest.json").read_text())
        change(manifest)
        (run / "manifest.json").write_text(json.dumps(manifest))

    return apply_edit


def truncate_file(name):
    return lambda run: (run / name).write_bytes((run / name).read_bytes()[:200])


@pytest.mark.parametrize(
    ("corrupt_run", "message"),
    [
        (edit_manifest(lambda manifest: manifest.update(format=99)), "manifest.json has run format 99"),
        (
            edit_manifest(lambda manifest: manifest["members"][0].update(encoder="../../x")),
            "manifest.json: members.0.network.encoder",
        ),
        (
            edit_manifest(lambda manifest: manifest["members"][0].update(decoder=5)),
            "weights of a later member",
        ),
        (edit_manifest(lambda manifest: manifest["members"][0].update(architecture={})), "manifest.json"),
        (edit_manifest(lambda manifest: manifest.update(meta=None)), "not finished training"),
        (truncate_file("manifest.json"), "manifest.json"),
        (truncate_file("weights/decoder0.safetensors"), "decoder0.safetensors"),
        (truncate_file("weights/ood_mahalanobis.safetensors"), "ood_mahalanobis.safetensors"),
        (lambda run: (run / "weights/meta.safetensors").unlink(), "meta.safetensors"),
        (lambda run: (run / "config.yaml").write_text(""), "config.yaml"),
        (lambda run: (run / "manifest.json").unlink(), "not a run directory"),
    ],
)
def test_corrupt_run_error_names_cause(corrupt_run, message, run_copy):
    corrupt_run(run_copy)
    with pytest.raises(InputError, match=message):
        Predictor.from_pretrained(run_copy)


@pytest.mark.parametrize(
    "setting", ["_attn_implementation", "attn_implementation", "_attn_implementation_internal", "auto_map"]
)
def test_manifest_cannot_reference_remote_code(setting, run_copy):
    edit_manifest(
        lambda manifest: manifest["members"][0]["architecture"]["config"].update({setting: "someone/kernel"})
    )(run_copy)
    config = Predictor.from_pretrained(run_copy).model.members.entries[0].network.encoder.backbone.config
    assert "someone/kernel" not in vars(config).values()


def test_commands_fail_with_message_and_exit_code(cli, rooms_list, tmp_path):
    (tmp_path / "empty").mkdir()
    for arguments, message in [
        (["train", "--data", tmp_path / "empty", "--out", tmp_path / "run"], "empty"),
        (["train", "--data", rooms_list, "--out", tmp_path / "run", "--preset", "huge"], "no preset 'huge'"),
        (
            ["train", "--data", rooms_list, "--out", tmp_path / "run", "--config", tmp_path / "no.yaml"],
            "no.yaml",
        ),
        (["report", tmp_path / "empty", "--data", rooms_list], "not a run directory"),
        (["ood", "fit", tmp_path / "run", "--data", rooms_list], "not a run directory"),
    ]:
        result = cli(*arguments)
        assert result.exit_code == 1 and message in result.output
    assert not (tmp_path / "run").exists()


def test_doctor_reports_backend_status(cli):
    lines = cli("doctor").output.splitlines()
    assert "cpu: ready" in lines and any(line.startswith("cuda: ") for line in lines)


def test_cli_import_skips_heavy_dependencies():
    code = "import sys, sigmadepth.cli.main; print(sorted({'torch', 'numpy', 'pydantic'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
