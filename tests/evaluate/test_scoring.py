"""Tests histogram-based metrics against exact formulas, and counts device synchronisations."""

import math
import pickle
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode

from sigmadepth import fusion
from sigmadepth.common.resize import resize_bilinear
from sigmadepth.data.pairs import load_pairs
from sigmadepth.data.protocol import Protocol
from sigmadepth.ensemble.calibration import Calibration
from sigmadepth.evaluate import scoring
from sigmadepth.evaluate.comparable import align_to_target
from sigmadepth.evaluate.metrics import uncertainty
from sigmadepth.evaluate.metrics.edges import count_edge_matches
from sigmadepth.evaluate.metrics.methods import score_rules
from sigmadepth.evaluate.metrics.nested import copy_rows_to_host
from sigmadepth.evaluate.scoring import Scorer
from sigmadepth.store.run import Run
from sigmadepth.train.pipeline import train

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]


def create_smooth_maps(*shape):
    return resize_bilinear(torch.rand(*shape, 12, 16), (240, 320))


def measure_image(*arguments):
    return copy_rows_to_host(uncertainty.measure_uncertainty(*arguments))[0]


def compute_exact_curves(errors, sigma):
    retained_counts = np.maximum(1, np.round(len(errors) * np.linspace(1, 0.02, 50))).astype(int)
    sums = np.stack([errors[sigma.argsort()], np.sort(errors)]).cumsum(1)
    return np.pad(sums[:, retained_counts - 1] / retained_counts, ((0, 0), (0, 1)))


def compute_exact_areas(curves):
    by_sigma, by_error = np.trapezoid(curves, dx=0.02)
    return by_sigma - by_error, curves[0, 0] - by_sigma


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("error", "log_sigma_range", "depth_scale", "valid_fraction"),
    [(0.1, 3, 2, 1), (0.3, 0.03, 2, 0.9), (0.004, 3, 0.2, 1), (0.2, 8, 80, 0.05)],
    ids=["a room", "nearly constant sigma", "a close-up within a millimetre", "sparse and far"],
)
def test_histogram_metrics_match_exact_formulas(device, error, log_sigma_range, depth_scale, valid_fraction):
    torch.manual_seed(0)
    depth = depth_scale * (0.5 + create_smooth_maps(1))
    relative_sigma = error * (log_sigma_range * (create_smooth_maps(1) - 0.6)).exp()
    shape_fraction = create_smooth_maps(1)
    target = depth * (0.3 * error + relative_sigma.clamp(max=1) * torch.randn_like(depth)).exp()
    target *= torch.rand_like(depth) < valid_fraction
    maps = [tensor.to(device) for tensor in (depth, relative_sigma * depth, target)]
    components = uncertainty.SigmaComponents(shape_fraction.to(device), torch.ones(1, device=device))
    actual = uncertainty.summarise_uncertainty([measure_image(*maps, Calibration(), components)])

    depth, relative_sigma, shape_fraction, valid_target = (
        tensor[target > 0].double().numpy() for tensor in (depth, relative_sigma, shape_fraction, target)
    )
    signed_log_error = np.log(depth / valid_target)
    sigma = relative_sigma * depth
    log_error = np.abs(signed_log_error)
    get_z_score = Calibration().get_half_width
    for suffix, curves in {
        "": compute_exact_curves(np.abs(depth / valid_target - 1), relative_sigma),
        "_rmse": np.sqrt(compute_exact_curves((depth - valid_target) ** 2, sigma)),
        "_delta1": compute_exact_curves(1.0 * (log_error >= math.log(1.25)), relative_sigma),
    }.items():
        areas = actual[f"ause{suffix}"], actual[f"aurg{suffix}"]
        assert areas == pytest.approx(compute_exact_areas(curves), abs=1e-3 * curves[0, 0])
    ause, aurg = compute_exact_areas(
        compute_exact_curves(
            np.abs(np.expm1(signed_log_error - signed_log_error.mean())), relative_sigma * shape_fraction
        )
    )
    assert actual["shape_ranking"] == pytest.approx(aurg / (aurg + ause), abs=1e-3)
    for level in uncertainty.COVERAGE_LEVELS:
        coverage = np.mean(log_error <= get_z_score(level) * relative_sigma)
        assert actual[f"coverage{round(100 * level)}"] == pytest.approx(coverage, abs=1e-3)
    nll = np.mean(((depth - valid_target) / sigma) ** 2 / 2 + np.log(sigma)) + math.log(2 * math.pi) / 2
    assert actual["nll"] == pytest.approx(nll, abs=1e-4)
    for name, half_width in (
        ("", get_z_score(0.9) * relative_sigma),
        ("_constant", np.quantile(log_error, 0.9)),
    ):
        score = np.mean(2 * half_width + 20 * (log_error - half_width).clip(min=0))
        assert actual[f"interval_score{name}"] == pytest.approx(score, rel=1e-3)


def test_constant_sigma_has_no_ranking_gain():
    torch.manual_seed(0)
    depth, target = 1 + create_smooth_maps(2, 1)
    image = measure_image(depth, 0.1 * depth, target, Calibration())
    assert uncertainty.summarise_uncertainty([image])["aurg"] == pytest.approx(0.01 * image.curves[0, 0, 0])


@pytest.mark.parametrize("device", DEVICES)
def test_score_rules_matches_formulas(device):
    torch.manual_seed(0)
    depths, variances, target = (
        1 + create_smooth_maps(*shape).to(device) for shape in ((2, 3), (2, 3), (2,))
    )
    depths[..., 100:150, :200] *= 2
    target[:, 100:150] *= 2
    target[:, :9] = 0
    expected = {
        "mean": depths.mean(1),
        "softmax_precision": (depths * (1 / variances).softmax(1)).sum(1),
        "inverse_variance": (depths / variances).sum(1) / (1 / variances).sum(1),
        "category_oracle": depths[[0, 1], [2, 1]],
        "pixel_oracle": depths.gather(1, (depths - target[:, None]).abs().argmin(1, keepdim=True))[:, 0],
    }
    actual = score_rules(depths, variances, target, [2, 1])
    assert tuple(actual) == fusion.RULE_NAMES[2:]
    for name, depth in expected.items():
        torch.testing.assert_close(actual[name].metrics, fusion.depth_metrics(depth, target))
        edges = count_edge_matches(depth[:, None], target)[:, 0]
        assert edges.all()
        torch.testing.assert_close(actual[name].edges, edges, rtol=0, atol=2)


@pytest.mark.parametrize("device", DEVICES)
def test_alignment_uses_only_valid_pixels(device):
    target = torch.tensor([[[2.0, 6, 0, 0]], [[1.0, 2, 4, 0]]], device=device)
    depths = torch.tensor([[[[1.0, 3, 9, 9]]], [[[3.0, 6, 12, 1]]]], device=device)
    scaled, sigmas = align_to_target(
        depths, torch.ones_like(depths), target, Protocol(max_depth=10), "median"
    )
    assert sigmas[..., 0].flatten().tolist() == pytest.approx([2, 1 / 3]) and scaled.max() == 10
    shifted = 1 / (3 / depths + 1)
    torch.testing.assert_close(
        align_to_target(shifted, None, target, Protocol(), "inverse")[0][:, 0][target > 0], target[target > 0]
    )


@pytest.mark.parametrize("chunk_pixel_count", [1000, 10**6], ids=["chunked", "whole batch"])
def test_scores_are_batch_invariant(chunk_pixel_count, trained_run, rooms_copy, monkeypatch):
    pairs = load_pairs(rooms_copy).subset(range(4))
    run = Run.open(trained_run)
    # The run's fitted sigma is nearly constant, so rounding errors would determine its ranking.
    run.meta.calibration = Calibration()
    Image.fromarray(np.zeros((48, 64), np.uint16)).save(pairs[1].depth)
    for file in (pairs[3].rgb, pairs[3].depth):
        Image.open(file).resize((96, 72), Image.Resampling.NEAREST).save(file)
    unbatched = [Scorer(run, pairs.subset([index])).score()[0] for index in (0, 2, 3)]
    monkeypatch.setattr(scoring, "get_chunk_pixel_count", lambda _: chunk_pixel_count)
    batched = Scorer(run, pairs).score()
    assert [image.index for image in batched] == [0, 2, 3]
    for expected, actual in zip(unbatched, batched, strict=True):
        torch.testing.assert_close(
            *(
                [
                    {name: method.metrics for name, method in image.methods.items()},
                    image.members,
                    image.methods["meta"].uncertainty.curves.mean(-1),
                ]
                for image in (expected, actual)
            ),
            rtol=1e-3,
            atol=1e-3,
        )


class SyncCounter(TorchFunctionMode):
    """Counts calls that would synchronise with a GPU: host-device copies and data-dependent output shapes."""

    NAMES = (
        *("cpu", "to", "item", "tolist", "__bool__", "__float__", "__int__", "__index__"),
        *(
            "tensor",
            "as_tensor",
            "new_tensor",
            "nonzero",
            "unique",
            "masked_select",
            "bincount",
            "sort",
            "argsort",
        ),
    )

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, function, _types, arguments=(), options=None):
        name = function.__name__
        if name in ("__getitem__", "__setitem__"):
            keys = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            if any(isinstance(key, list) or getattr(key, "dtype", None) == torch.bool for key in keys):
                self.calls[name] += 1
        elif name in self.NAMES and not (name == "to" and isinstance(arguments[-1], torch.dtype)):
            self.calls[name] += 1
        return function(*arguments, **(options or {}))


def score_with_context(scorer, context):
    """Score once to cache the device constants, then with each batch inside `context`. Return the batch count."""
    scorer.score()
    score_batch = scorer.score_batch
    batches = []

    def score_batch_in_context(*arguments):
        batches.append(arguments[0])
        with context:
            return score_batch(*arguments)

    scorer.score_batch = score_batch_in_context
    scorer.score()
    return len(batches)


@pytest.mark.parametrize("alignment", [None, "median", "inverse"])
def test_score_batch_synchronises_once_and_never_sorts(alignment, trained_run, pairs):
    scorer = Scorer(Run.open(trained_run), pairs.subset(range(8)))
    sync_counter = SyncCounter()
    scorer.alignment = alignment
    scorer.protocol = Protocol(max_depth=10)
    batch_count = score_with_context(scorer, sync_counter)
    assert sync_counter.calls == {"cpu": batch_count}


@NEEDS_GPU
def test_score_batch_synchronises_once_on_gpu(trained_run, pairs):
    class SyncDebugMode:
        def __enter__(self):
            torch.cuda.set_sync_debug_mode("warn")

        def __exit__(self, *_):
            torch.cuda.set_sync_debug_mode("default")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batch_count = score_with_context(Scorer(Run.open(trained_run), pairs), SyncDebugMode())
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == batch_count


def test_single_member_run_is_scored_once(pairs, quick_config, base_only_settings, tmp_path, monkeypatch):
    run = train(
        pairs, tmp_path / "run", quick_config(**base_only_settings, base={"training": {"max_steps": 1}})
    )
    calls = Counter()

    def count_calls(name, function):
        return lambda *arguments: calls.update([name]) or function(*arguments)

    for module, name in ((fusion, "depth_metrics"), (scoring, "measure_uncertainty")):
        monkeypatch.setattr(module, name, count_calls(name, getattr(module, name)))
    (image,) = Scorer(run, pairs.subset([0])).score()
    assert calls == {"depth_metrics": 1, "measure_uncertainty": 1}
    assert set(image.methods) == set(fusion.RULE_NAMES)
    assert image.methods["base"].metrics[0] == pytest.approx(image.members["base"], rel=1e-5)


def test_image_scores_are_picklable(trained_run, pairs):
    (image,) = Scorer(Run.open(trained_run), pairs.subset([0])).score()
    assert pickle.loads(pickle.dumps(image)).members == image.members
