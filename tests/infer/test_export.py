"""`PredictorModule` and its ONNX export, against `Predictor`."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from sigmadepth import calibrate
from sigmadepth.cli.export import export
from sigmadepth.common.errors import InputError
from sigmadepth.common.output_files import stage_output_file
from sigmadepth.common.resize import resize_bilinear
from sigmadepth.data.pairs import load_pairs, read_pair
from sigmadepth.ensemble.meta import MetaModel, MetaSpec
from sigmadepth.ensemble.model import Ensemble
from sigmadepth.infer import Predictor, PredictorModule
from sigmadepth.store.networks import load_members
from sigmadepth.store.run import Run

FIXTURES = Path(__file__).parents[1] / "fixtures"
FOVS = [0.0, 35.0, 90.0]


class UserNetwork(nn.Module):
    """Predicts depth and sigma at half the photo's size."""

    def forward(self, image):
        # ZoeDepth splits by the batch size too.
        small = nn.functional.avg_pool2d(image.repeat(2, 1, 1, 1).split(image.shape[0], dim=0)[1], 2)
        return 6 - 4 * small[:, :1], 0.1 + small[:, 1:2]


def predict_array(pixels):
    return UserNetwork()(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)


@pytest.fixture(autouse=True)
def disable_trace_log(monkeypatch):
    """Torch serialises every graph if this logger has a handler, and pytest adds one."""
    logger = logging.getLogger("torch.__trace")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "addHandler", lambda _: None)


@pytest.fixture
def onnx_export():
    pytest.importorskip("onnxruntime")
    from sigmadepth.infer import export

    return export


@pytest.fixture(scope="module")
def user_run(rooms_list, tmp_path_factory, on_cpu):
    """A calibration of `UserNetwork`, for a camera of 60 degrees."""
    images = [read_pair(pair)[0] for pair in load_pairs(rooms_list)[:20:2]]
    rng = np.random.default_rng(0)
    depths = [predict_array(image)[0][0, 0].numpy() * rng.lognormal(0.1, 0.05, (24, 32)) for image in images]
    data = (images, depths, range(10))
    return calibrate(
        {"mine": predict_array}, data, tmp_path_factory.mktemp("user"), output="metres", fov=60
    ).directory


def create_images(size):
    """Return a bright, a dark and an ordinary image."""
    coarse = torch.rand(3, 3, 6, 8, generator=torch.Generator().manual_seed(0))
    contrast = torch.tensor([200, 20, 120])[:, None, None, None]
    return (resize_bilinear(coarse, size) * contrast + 25).round() / 255


def open_session(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def assert_outputs_match(names, outputs, predictor, images, fovs=FOVS, interval=None):
    for index, (image, fov) in enumerate(zip(images, fovs, strict=True)):
        result = predictor(image, fov=fov or None)
        bounds = dict(zip(("low", "high"), result.interval(interval), strict=True)) if interval else {}
        for name, output in zip(names, outputs, strict=True):
            expected = bounds[name] if name in bounds else getattr(result, name)
            np.testing.assert_allclose(output[index], expected, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("name", ["format3_lens", "format3_trained", "f111cb5_trained"])
def test_module_matches_predictor_at_several_shapes(name):
    predictor = Predictor.from_pretrained(FIXTURES / name / "run", "cpu", precision="float32")
    module = PredictorModule(predictor, sigma_parts=True, interval=0.5).train()
    assert module.output_names[:6] == ["depth", "sigma", "shape_sigma", "scale_sigma", "low", "high"]
    assert ("ood_score" in module.output_names) == (predictor.detector_set is not None)
    for size in [(48, 64), (90, 161), (70, 50)]:
        images = create_images(size)
        outputs = module(images, torch.tensor(FOVS))
        assert_outputs_match(module.output_names, outputs, predictor, images, interval=0.5)


def test_appended_module_traces_with_the_network(user_run):
    class CalibratedNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = UserNetwork()
            self.calibration = PredictorModule.from_pretrained(user_run)

        def forward(self, image, fov):
            return self.calibration(image, fov, {"mine": self.network(image)})

    images = create_images((36, 64))
    traced = torch.export.export(CalibratedNetwork(), (torch.zeros_like(images), torch.zeros(3))).module()
    predictor = Predictor.from_pretrained(user_run, "cpu", members={"mine": predict_array})
    assert_outputs_match(["depth", "sigma"], traced(images, torch.tensor(FOVS)), predictor, images)
    depth, sigma = traced(images, torch.tensor([1.05, 60, torch.nan]))
    assert depth.isnan().all((1, 2)).tolist() == sigma.isnan().any((1, 2)).tolist() == [True, False, True]


def test_module_fills_holes_and_refuses_invalid_predictions(user_run):
    module = PredictorModule.from_pretrained(user_run)
    images = create_images((48, 64))
    depth, sigma = UserNetwork()(images)
    depth[..., :4, :4] = torch.tensor([0, torch.nan, torch.inf])[:, None, None, None]
    fused, fused_sigma = module(images, predictions={"mine": (depth, sigma)})
    assert fused.isfinite().all()
    assert (fused_sigma / fused)[:, :4, :4].min() > 0.49
    for predictions, message in [
        ({}, "must contain"),
        ({"other": depth}, "no external member"),
        ({"mine": depth}, "with a sigma"),
        ({"mine": (depth[0], sigma[0])}, r"expected \[B, h, w\]"),
    ]:
        with pytest.raises(InputError, match=message):
            module(images, predictions=predictions)


def test_file_for_several_sizes_matches_predictor(onnx_export, user_run, tmp_path):
    predictor = Predictor.from_pretrained(user_run, "cpu", members={"mine": predict_array})
    sizes = [(48, 64), (54, 96), (70, 50)]
    path = tmp_path / "model.onnx"
    summary = onnx_export.export_onnx(
        predictor, path, sizes=sizes, batch_size=3, members={"mine": UserNetwork()}
    )
    assert list(summary.differences) == sizes
    session = open_session(path)
    half_widths = json.loads(session.get_modelmeta().custom_metadata_map["interval_k"])
    assert list(half_widths) == ["0.5", "0.8", "0.9"]
    for size in sizes:
        images = create_images(size)
        depth, sigma = session.run(None, {"image": images.numpy(), "fov": np.float32(FOVS)})
        factor = np.exp(half_widths["0.9"] * sigma / depth)
        outputs = [depth, sigma, depth / factor, depth * factor]
        assert_outputs_match(["depth", "sigma", "low", "high"], outputs, predictor, images, interval=0.9)
    with pytest.raises(Exception, match="exported sizes: 64x48, 96x54, 50x70"):
        session.run(None, {"image": create_images((64, 48)).numpy(), "fov": np.float32(FOVS)})
    assert b"model.py" not in path.read_bytes()


def test_file_is_not_written_if_it_differs_from_predictor(onnx_export, user_run, tmp_path, monkeypatch):
    predictor = Predictor.from_pretrained(user_run, "cpu")
    lens_model = predictor.calibration.lens
    resolve_lenses = type(lens_model).resolve_lenses
    monkeypatch.setattr(
        type(lens_model), "resolve_lenses", lambda self, size, fovs: resolve_lenses(self, size, 0 * fovs)
    )
    with pytest.raises(InputError, match=r"not written: at 64x48, its \w+ differs"):
        onnx_export.export_onnx(predictor, tmp_path / "model.onnx", members={"mine": UserNetwork()})
    assert not list(tmp_path.iterdir())


def test_command_exports_camera_input_and_detector_output(onnx_export, invoke):
    run = FIXTURES / "format3_lens/run"
    options = ["--size", "96x54", "--batch-size", 3, "--sigma-parts", "--interval", 0.5]
    assert "[3, 3, 54, 96]" in invoke(export, run, "--out", "out/model.onnx", *options).output
    session = open_session("out/model.onnx")
    names = [output.name for output in session.get_outputs()]
    assert names == ["depth", "sigma", "shape_sigma", "scale_sigma", "low", "high", "ood_score"]
    images = create_images((54, 96))
    outputs = session.run(None, {"image": images.numpy(), "fov": np.float32(FOVS)})
    predictor = Predictor.from_pretrained(run, "cpu", precision="float32")
    assert_outputs_match(names, outputs, predictor, images, interval=0.5)
    threshold = json.loads(session.get_modelmeta().custom_metadata_map["ood_threshold"])
    assert [threshold] == list(predictor.detector_set.thresholds.values())

    onnx_export.validate_export_path(Path("out/model.onnx"))
    Path("out/model.onnx").write_bytes(b"edited")
    with pytest.raises(InputError, match="changed since"):
        invoke(export, run, "--out", "out/model.onnx")


def test_command_refuses_before_loading_weights(onnx_export, invoke, user_run, pretrained, monkeypatch):
    monkeypatch.delattr(Predictor, "from_pretrained")
    for arguments, message in [
        ([user_run], "Cannot export 'mine'"),
        ([pretrained.anything, "--interval", 0.9], "not calibrated"),
        ([pretrained.anything, "--sigma-parts"], "sigma_parts"),
        ([FIXTURES / "format3_lens/run", "--interval", 0.999], "held-out scenes"),
        ([pretrained.anything, "--size", "720"], "WIDTHxHEIGHT"),
        ([pretrained.anything, "--size", "0x480"], "at least 8"),
        ([pretrained.anything, "--size", "90000x90000"], "limit"),
        ([pretrained.anything, "--batch-size", 0], "at least 1"),
    ]:
        with pytest.raises(InputError, match=message):
            invoke(export, *arguments)


def test_weights_of_renamed_model_are_not_overwritten(onnx_export, tmp_path):
    with stage_output_file(tmp_path / "model.onnx") as temporary_path:
        temporary_path.write_bytes(b"graph")
        temporary_path.with_name("model.onnx.data").write_bytes(b"weights")
    onnx_export.validate_export_path(tmp_path / "model.onnx")
    (tmp_path / "model.onnx").rename(tmp_path / "best.onnx")
    with pytest.raises(InputError, match="renamed model"):
        onnx_export.validate_export_path(tmp_path / "model.onnx")


def test_export_of_unet_ensemble_matches_predictor(onnx_export, tmp_path):
    """Use only two members, since tracing takes seconds for each."""
    run = Run.open(FIXTURES / "format3_trained/run")
    other_transform = {
        "name": "other",
        "size": (32, 32),
        "mirror": True,
        "filter": "sharpen",
        "relative": True,
    }
    run.manifest.members.append(run.manifest.members[0].model_copy(update=other_transform))
    torch.manual_seed(0)
    meta = MetaModel(MetaSpec(width=2), members=2)
    model = Ensemble(load_members(run, [0, 1]), meta, run.meta.calibration, run.config.image_size)
    for parameter in model.meta.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    predictor = Predictor(model, device="cpu", precision="float32")
    onnx_export.export_onnx(predictor, tmp_path / "model.onnx", batch_size=3)
    images = create_images(run.config.image_size)
    outputs = open_session(tmp_path / "model.onnx").run(None, {"image": images.numpy()})
    assert_outputs_match(["depth", "sigma"], outputs, predictor, images)
