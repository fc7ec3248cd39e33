import json
import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import gennorm

from sigmadepth.common.errors import InputError
from sigmadepth.ensemble.members import Images
from sigmadepth.evaluate.ood import compute_detection_metrics
from sigmadepth.evaluate.ood_protocol import PROTOCOL_DIRECTORY, Framing, load_protocol
from sigmadepth.infer import Predictor
from sigmadepth.models.registry import build_network
from sigmadepth.models.spec import NetworkSpec
from sigmadepth.ood.bayescap import compute_generalised_gaussian_nll, compute_generalised_gaussian_variance
from sigmadepth.ood.detector import DetectorInput, EmbeddingDetector, TrainedDetector
from sigmadepth.ood.detector_set import DETECTORS, DetectorSet
from sigmadepth.store.config import Ood
from sigmadepth.store.networks import load_members
from sigmadepth.store.run import Run


@pytest.fixture(scope="module")
def ood_directory(tmp_path_factory):
    """A directory of images of saturated colour blocks, with several aspect ratios."""
    directory = tmp_path_factory.mktemp("strange")
    rng = np.random.default_rng(0)
    for index in range(8):
        blocks = 255 * rng.integers(2, size=(3, 3 + index, 3), dtype=np.uint8)
        Image.fromarray(blocks.repeat(20, 0).repeat(20, 1)).save(directory / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def fitted_run(cli, trained_run, rooms_list, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fitted")
    run = shutil.copytree(trained_run, directory / "run")
    (directory / "c.yaml").write_text(
        "ood: {bayescap: {width: 4, blocks: 1}, training: {epochs: 3, learning_rate: 0.01}}"
    )
    assert (
        cli(
            "ood", "fit", run, "--data", rooms_list, "--method", "all", "--config", directory / "c.yaml"
        ).exit_code
        == 0
    )
    return run


def test_detection_metrics_treat_in_distribution_as_positive():
    in_distribution_scores = np.arange(20.0)
    metrics = compute_detection_metrics(in_distribution_scores, np.array([17.5, 18.5, 30, 31]))
    assert metrics["auroc"] == pytest.approx(77 / 80) and metrics["fpr95"] == 0.25
    assert metrics["aupr_in"] == pytest.approx((18 + 19 / 20 + 20 / 22) / 20)
    assert metrics["aupr_out"] == pytest.approx((2 + 3 / 4 + 4 / 6) / 4)


def test_bayescap_matches_generalised_gaussian():
    residual = torch.tensor([0.3, 0.1])
    scale = torch.tensor([0.5, 0.2])
    shape = torch.tensor([1.5, 0.7])
    expected = -gennorm.logpdf(residual, shape, scale=scale) - np.log(2)
    assert compute_generalised_gaussian_nll(residual, 1 / scale, shape).tolist() == pytest.approx(
        expected, rel=1e-4
    )
    assert compute_generalised_gaussian_variance(1 / scale, shape).tolist() == pytest.approx(
        gennorm.var(shape, scale=scale), rel=1e-4
    )
    assert compute_generalised_gaussian_variance(torch.tensor(1e-5), torch.tensor(0.01)).isfinite()


@pytest.mark.parametrize(("head", "is_bounded"), [("softplus", True), ("paper", False)])
def test_bayescap_softplus_head_has_gradient_below_zero(head, is_bounded):
    torch.manual_seed(0)
    network = build_network(NetworkSpec(backbone="tiny")).eval()
    image = torch.rand(1, 3, 64, 64)
    detector = DETECTORS["bayescap"](network, Ood(bayescap={"width": 2, "blocks": 1, "head": head}))
    biases = [layers[-2].bias for layers in (detector.inverse_scale, detector.shape)]
    for bias in biases:
        torch.nn.init.constant_(bias, -10)
    inputs = DetectorInput(image, network.encoder(image))
    detector.compute_loss(inputs, 1 + torch.rand(1, 8, 8), torch.tensor(0)).backward()
    assert [bool(bias.grad) for bias in biases] == [is_bounded] * 2
    assert (detector(inputs).score.item() < 120) == is_bounded


def test_evaluate_scores_every_detector(cli, fitted_run, rooms_list, ood_directory, tmp_path):
    assert (
        cli(
            "ood",
            "evaluate",
            fitted_run,
            "--data",
            rooms_list,
            "--ood",
            ood_directory,
            "--json",
            tmp_path / "o.json",
        ).exit_code
        == 0
    )
    scores = json.loads((tmp_path / "o.json").read_text())
    assert set(scores["methods"]) == set(DETECTORS)
    assert scores["methods"][scores["default"]]["auroc"] > 0.85
    assert scores["methods"]["reconstruction_raw"]["auroc"] > 0.95
    for history in Run.open(fitted_run).read_histories().values():
        if history["title"].startswith("detector"):
            assert history["epochs"][-1]["loss"] < history["epochs"][1]["loss"]


def test_evaluate_scores_corruptions(cli, trained_run, rooms_list, ood_directory, tmp_path):
    cli(
        "ood",
        "evaluate",
        trained_run,
        "--data",
        rooms_list,
        "--ood",
        ood_directory,
        "--corruptions",
        "--json",
        tmp_path / "o.json",
    )
    scores = json.loads((tmp_path / "o.json").read_text())
    corruption_scores = scores["corruptions"]
    assert len(set(corruption_scores["sirmse"].values())) == 4
    assert corruption_scores["methods"][scores["default"]]["noisy"] > 0.6


def test_scores_are_batch_independent_and_leave_network_unchanged(fitted_run):
    run = Run.open(fitted_run)
    members = load_members(run)
    images = torch.rand(3, 3, 32, 64)
    detector_set = DetectorSet(run, members, list(DETECTORS))

    def compute_outputs(batch):
        batch = Images(batch)
        depths, _, embedding, _ = members(batch)
        inputs = detector_set.create_inputs(batch, depths, embedding)
        return depths, {name: detector(inputs) for name, detector in detector_set.detectors.items()}

    depths, batched = compute_outputs(images)
    depth, single = compute_outputs(images[2:])
    torch.testing.assert_close(depth, depths[2:])
    for name, (scores, maps) in batched.items():
        torch.testing.assert_close(single[name].score, scores[2:], rtol=2e-3, atol=0)
        assert scores.min() > 0 and (maps is None) == (name in ("mahalanobis", "knn"))
        if name in ("reconstruction", "log", "dropout"):
            assert maps.amin((1, 2)).tolist() == [0] * 3 and maps.amax((1, 2)).tolist() == [1] * 3


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("family", ["monodepth2", "pixelformer", "monovit"])
def test_every_detector_supports_every_family(family, relative):
    torch.manual_seed(0)
    network = (
        build_network(NetworkSpec(family=family, size=(64, 64), relative=relative))
        .eval()
        .requires_grad_(False)
    )
    image = torch.rand(1, 3, 64, 64)
    target = 1 + torch.rand(1, 8, 8)
    inputs = DetectorInput(image, network.encoder(image), 1 + torch.rand(1, 2, 8, 8))
    for name, detector_type in DETECTORS.items():
        detector = detector_type(network, Ood(bayescap={"width": 2, "blocks": 1}), relative=relative)
        if isinstance(detector, EmbeddingDetector):
            embeddings = torch.rand(9, network.embed(inputs.features).shape[1])
            detector.load_state(detector.compute_buffers(torch.nn.functional.normalize(embeddings)))
        if isinstance(detector, TrainedDetector):
            detector.compute_loss(inputs, target, torch.tensor(0)).backward()
            assert any(
                parameter.grad is not None and parameter.grad.any() for parameter in detector.parameters()
            ), name
        assert 0 < detector.eval()(inputs).score.item() < math.inf, name


def test_predictor_flags_out_of_distribution_images(trained_run, pairs, ood_directory):
    predictor = Predictor.from_pretrained(trained_run)
    assert np.mean([result.unfamiliar for result in predictor(sorted(ood_directory.iterdir()))]) > 0.5
    assert np.mean([result.unfamiliar for result in predictor([pair.rgb for pair in pairs])]) < 0.15


def test_fit_is_idempotent(cli, fitted_run, rooms_list, snapshot_directory):
    before = snapshot_directory(fitted_run)
    for extra in ([], ["--method", "all"]):
        assert cli("ood", "fit", fitted_run, "--data", rooms_list, *extra).exit_code == 0
    result = cli("ood", "fit", fitted_run, "--data", rooms_list, "--method", "magic")
    assert result.exit_code == 1 and "no detector 'magic'" in result.output
    assert snapshot_directory(fitted_run) == before


def test_framing_crops_both_sets_to_model_aspect_ratio():
    wide = np.arange(30 * 100, dtype=np.float32).reshape(30, 100)
    assert np.array_equal(Framing()(wide, (3, 4)), wide[:, 30:70])
    nyu = load_protocol("nyu-places")
    assert nyu.familiar(np.zeros((480, 640, 3), np.uint8), (9, 9)).shape == (224, 288, 3)
    assert nyu.unfamiliar(np.zeros((256, 256, 3), np.uint8), (9, 9)).shape == (224, 288, 3)


@pytest.mark.parametrize("name", sorted(path.stem for path in PROTOCOL_DIRECTORY.iterdir()))
def test_paper_protocols_select_300_images(name, tmp_path):
    protocol = load_protocol(name)
    with pytest.raises(InputError, match="nothing matches"):
        protocol.select_files(tmp_path)
    for pattern in protocol.patterns:
        directory, _, file = pattern.replace("**", "a").rpartition("/")
        (tmp_path / directory.replace("*", "1")).mkdir(parents=True)
        for index in range(400 // len(protocol.patterns)):
            (tmp_path / directory.replace("*", "1") / file.replace("*", f"{index:03}")).touch()
    assert len(set(protocol.select_files(tmp_path))) == 300
