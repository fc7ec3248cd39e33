import pickle
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from sigmadepth.common import graph_replay
from sigmadepth.data.formats.images import read_image
from sigmadepth.data.pairs import load_pairs
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.ensemble.members import Images, Members
from sigmadepth.ensemble.meta import MetaModel, MetaSpec
from sigmadepth.ensemble.model import Ensemble
from sigmadepth.ensemble.sources import NetworkMember
from sigmadepth.infer import Predictor, graphs
from sigmadepth.models.spec import NetworkSpec
from sigmadepth.models.transforms import InputTransform
from sigmadepth.store.networks import create_network

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def photos(rooms_list):
    return [read_image(pair.rgb) for pair in load_pairs(rooms_list)[:12]]


@pytest.fixture
def create_predictor(pretrained):
    """Return a factory for a predictor with the default preset's components and every input transform."""

    def create(device="cpu", precision="float32"):
        torch.manual_seed(0)
        light = create_network(
            NetworkSpec(backbone=pretrained.dinov2, size=(28, 42), decoder="light", width=8)
        )
        torch.nn.init.normal_(light.decoder.output.weight, std=0.1)
        dpt = create_network(NetworkSpec(backbone=pretrained.dpt, size=(32, 64)))
        members = [
            NetworkMember("base", light, 0, InputTransform((28, 42))),
            NetworkMember("mirrored", light, 0, InputTransform((28, 42), mirror=True)),
            NetworkMember("blurred", light, 0, InputTransform((28, 42), "blur")),
            NetworkMember("dpt", dpt, 3, InputTransform((32, 64), "sharpen"), relative=True),
        ]
        meta = MetaModel(MetaSpec(detail=0.02, sharpen=0.05, width=2), 4, unet_start="two_band")
        meta.detail_weights /= 4
        model = Ensemble(Members(members, (24, 32)), meta, Calibration(), (32, 64))
        return Predictor(model, device=device, precision=precision)

    return create


@pytest.fixture(params=["create_predictor", "trained_run"])
def load_predictor(request):
    fixture_value = request.getfixturevalue(request.param)
    if callable(fixture_value):
        return fixture_value
    return lambda device, precision: Predictor.from_pretrained(fixture_value, device, precision=precision)


@pytest.mark.parametrize("with_dpt", [False, True])
def test_dinov2_run_predicts_without_slow_imports(trained_run, with_dpt):
    run = Path(__file__).parents[1] / "fixtures/format1_transformers_5_27_1/run" if with_dpt else trained_run
    program = (
        "import sys, numpy; from sigmadepth.infer import Predictor;"
        "Predictor.from_pretrained(sys.argv[1], 'cpu')(numpy.zeros((9, 9, 3), 'u1')).depth; print(*sys.modules)"
    )
    loaded_modules = set(subprocess.check_output([sys.executable, "-c", program, run], text=True).split())
    slow_modules = {
        "transformers",
        "torch._dynamo",
        "sympy",
        "scipy",
        "sklearn",
        "matplotlib",
        "huggingface_hub",
    }
    assert "torch" in loaded_modules and not loaded_modules & (slow_modules | {"accelerate", "torchvision"})


class HostTransferRecorder(TorchDispatchMode):
    """Records the operations that would cause a device-to-host or host-to-device transfer on a GPU."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if reads or operation is torch.ops.aten.lift_fresh.default:
            self.operations.append(str(operation))
        return operation(*arguments, **options or {})


@pytest.mark.parametrize("idle_base", [False, True])
def test_batch_needs_no_host_sync_until_results_are_read(load_predictor, photos, monkeypatch, idle_base):
    predictor = load_predictor("cpu", "bfloat16")
    if idle_base:
        predictor.model.meta.rule = "mean"
        predictor.model.meta.active = [len(predictor.model.members.names) - 1]
    assert graphs.can_capture_graph(predictor.model, predictor.detector_set)
    pixels = torch.from_numpy(np.stack([predictor.prepare_image(photo).resized for photo in photos[:2]]))
    for name in ("tolist", "cpu"):
        monkeypatch.setattr(torch.Tensor, name, None)
    with torch.no_grad(), HostTransferRecorder() as recorder:
        predictor._predict(pixels, pixels.new_zeros(2, 3, dtype=torch.float32), [(48, 64)] * 2, [], True)
        assert recorder.operations == []
        float(pixels[[0]].sum())
    assert len(recorder.operations) >= 2


def test_results_are_independent_of_batching(create_predictor, photos):
    predictor = create_predictor()
    images = [photos[0], photos[1], photos[2][:40], photos[3][:, :50], photos[4], photos[5]]
    for image, batched in zip(images, predictor(images), strict=True):
        single = predictor(image)
        assert batched.size == batched.fused.depth.shape[1:] == image.shape[:2]
        for name in ("depth", "sigma", "weights"):
            np.testing.assert_allclose(getattr(batched, name), getattr(single, name), rtol=2e-3, atol=1e-5)


def test_ensemble_returns_final_maps_at_photo_size(create_predictor, photos):
    predictor = create_predictor()
    images = [photos[0], photos[1][:40], photos[2][:40]]
    pixels = torch.stack([predictor.model.resize_input(image) for image in images])
    output = predictor.model.predict(Images.from_pixels(pixels, sizes=[image.shape[:2] for image in images]))
    for row, image in enumerate(images):
        final = output.select_final(slice(row, row + 1))
        np.testing.assert_allclose(final.depth[0], predictor(image).depth, rtol=2e-3)
    with pytest.raises(IndexError, match="one size"):
        output.select_final(slice(0, 2))


def test_weights_are_omitted_on_request(create_predictor, photos):
    predictor = create_predictor()
    (result,) = predictor.submit_batch([predictor.prepare_image(photos[0])], weights=False)
    assert result().weights.shape == (0, 48, 64)
    np.testing.assert_array_equal(result().depth, predictor(photos[0]).depth)


@pytest.mark.parametrize(("size", "orientation"), [((1600, 1216), 1), ((2603, 2405), 6)])
def test_large_jpeg_path_matches_decoded_pixels(trained_run, photos, tmp_path, size, orientation):
    predictor = Predictor.from_pretrained(trained_run)
    path = tmp_path / "large.jpg"
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(photos[0]).resize(size).save(path, exif=exif)
    reduced = predictor.prepare_image(path)
    full_size = predictor.prepare_image(pixels := read_image(path))
    assert reduced.size == full_size.size and 600 <= min(reduced.thumbnail.shape[:2]) < 610
    assert np.abs(reduced.resized.astype(int) - full_size.resized).max() <= 2
    np.testing.assert_allclose(predictor(path).depth, predictor(pixels).depth, rtol=0.01)


def test_checkpoint_member_receives_full_resolution_photo(pretrained, photos, tmp_path):
    Image.fromarray(photos[0]).resize((1600, 1216)).save(tmp_path / "large.jpg")
    predictor = Predictor.from_pretrained(pretrained.anything)
    assert predictor.prepare_image(Path(tmp_path, "large.jpg")).photo.pixels.shape == (1216, 1600, 3)


def test_predictor_is_picklable(trained_run, photos):
    predictor = Predictor.from_pretrained(trained_run)
    expected = [predictor(photos[0]).depth for _ in range(4)][-1]
    np.testing.assert_allclose(pickle.loads(pickle.dumps(predictor))(photos[0]).depth, expected, rtol=1e-5)


@pytest.fixture
def replays(monkeypatch):
    """Mock CUDA graphs. A replay reruns its function into fixed outputs, unless `stale` is set."""
    state = SimpleNamespace(count=0, stale=False)

    def record(function):
        outputs = function()

        def replay():
            state.count += 1
            for output, value in zip(outputs, outputs if state.stale else function(), strict=True):
                output.copy_(value)

        return replay, outputs

    recorder = SimpleNamespace(record=record, warm_up=lambda function: (function(), False))
    monkeypatch.setattr(graph_replay, "CudaGraphRecorder", lambda: recorder)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(record_event=lambda: None))
    return state


@pytest.mark.parametrize("stale", [False, True])
def test_graph_is_replayed_only_if_verified_and_until_weights_are_reallocated(
    create_predictor, photos, replays, stale
):
    predictor = create_predictor()
    replays.stale = stale
    expected = [predictor(photo).depth for photo in photos[:6]]
    predictor._graphs = graphs.GraphCache(predictor.model)
    result_getters = [predictor.submit_batch([predictor.prepare_image(photo)])[0] for photo in photos[:6]]
    np.testing.assert_array_equal([result().depth for result in result_getters], expected)
    assert replays.count == (1 if stale else 4)
    predictor.model.double().float()
    predictor(photos[0])
    assert replays.count == (1 if stale else 4)


@requires_gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_cuda_graph_results_match_eager_results(load_predictor, photos, precision):
    predictor = load_predictor("cuda", precision)
    eager_predictor = load_predictor("cuda", precision)
    eager_predictor._graphs = None
    predictor.batch_size = 2
    eager_predictor.batch_size = 2
    for images in (photos, [photo[:40] for photo in photos], photos[::-1]):
        for actual, expected in zip(predictor(images), eager_predictor(images), strict=True):
            np.testing.assert_allclose(actual.depth, expected.depth, rtol=1e-3)
            np.testing.assert_allclose(actual.sigma, expected.sigma, rtol=1e-3)
            assert actual.ood_score == pytest.approx(expected.ood_score, rel=1e-3)
    replayer = predictor._graphs.replayer
    assert any(graph.call_count > 3 for graph in replayer.graphs.values()) and not replayer.eager_functions


@requires_gpu
def test_gpu_matches_cpu_and_submits_without_sync(create_predictor, photos):
    predictor = create_predictor("cuda")
    batch = [predictor.prepare_image(photo) for photo in photos[:4]]
    for _ in range(3):
        predictor.submit_batch(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result_getters = predictor.submit_batch(batch) + predictor.submit_batch(batch[::-1])[::-1]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for result, expected in zip(result_getters, create_predictor()(photos[:4]) * 2, strict=True):
        np.testing.assert_allclose(result().depth, expected.depth, rtol=5e-3)
