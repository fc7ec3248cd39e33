import pytest
import torch
from torch import distributed

from sigmadepth import fusion

from .cases import assert_close, make_inputs, select_arguments


def evaluate_images(function, images=slice(None)):
    inputs = make_inputs(image_count=5)
    inputs["mask"][3] = False
    return function(**{name: t[images] for name, t in select_arguments(function, inputs).items()})


def create_accumulators(images):
    metrics = fusion.MetricAccumulator(len(fusion.RULE_NAMES))
    pavpu = fusion.PavpuAccumulator()
    metrics.update(evaluate_images(fusion.compare_rules, images))
    pavpu.update(evaluate_images(fusion.pavpu_counts, images))
    return metrics, pavpu


def assert_totals_cover_all_images(metrics, pavpu):
    assert (metrics.images, metrics.skipped) == (4, 1)
    assert_close(metrics.compute().float(), evaluate_images(fusion.compare_rules).nanmean(0))
    assert pavpu.compute() == evaluate_images(fusion.pavpu)


def test_merge_equals_single_batch():
    first = create_accumulators(slice(2))
    second = create_accumulators(slice(2, None))
    assert_totals_cover_all_images(*(a.merge(b).all_reduce() for a, b in zip(first, second, strict=True)))


def create_metrics():
    inputs = make_inputs(image_count=5)
    coarse = (inputs["depth"][..., ::2], inputs["variance"][..., ::2])
    return [(fusion.DepthMetrics(), coarse[0]), (fusion.UncertaintyMetrics(levels=(0.5, 0.9)), coarse)]


def select_batch(prediction, images):
    """Return the arguments of `update`. One image has no valid pixel."""
    inputs = make_inputs(image_count=5)
    inputs["mask"][3] = False
    selected = prediction[images] if torch.is_tensor(prediction) else [maps[images] for maps in prediction]
    return selected, inputs["target"][images], inputs["mask"][images]


def test_metrics_average_the_scores_of_images():
    (depth_metrics, depth), (uncertainty_metrics, prediction) = create_metrics()
    _, target, mask = select_batch(depth, slice(None))
    per_image = fusion.depth_metrics(depth, target, mask=mask)
    assert depth_metrics(depth, target, mask)["rel"] == pytest.approx(per_image[:, 3].nanmean())
    scores = fusion.uncertainty_metrics(*prediction, target, mask=mask)
    pixel_fractions = scores.pixel_count / scores.pixel_count.sum()
    results = uncertainty_metrics(prediction, target, mask)
    assert results["ause_rmse"] == pytest.approx(scores.ause[:, 1].nanmean())
    assert results["coverage90"] == pytest.approx((pixel_fractions * scores.coverage[:, 0]).nansum())
    assert results["interval_score90"] == pytest.approx(
        (pixel_fractions * scores.interval_score[:, 0]).nansum()
    )
    assert results["pavpu"] == pytest.approx(fusion.pavpu(*prediction, target, mask=mask).pavpu)


@pytest.mark.parametrize("index", range(2))
def test_metrics_resume_from_state_dict_and_reset(index):
    metrics, prediction = create_metrics()[index]
    restored, _ = create_metrics()[index]
    expected = restored(*select_batch(prediction, slice(None)))
    metrics.update(*select_batch(prediction, slice(2)))
    restored.load_state_dict(metrics.half().state_dict())
    restored.update(*select_batch(prediction, slice(2, None)))
    torch.testing.assert_close(restored.compute(), expected)
    restored.reset()
    assert all(value.isnan() for value in restored.compute().values())


def test_uncertainty_metrics_reject_a_single_map_and_another_state():
    with pytest.raises(TypeError, match="prediction must be a pair"):
        fusion.UncertaintyMetrics().update(torch.ones(2, 3, 3), torch.ones(3, 3))
    with pytest.raises(ValueError, match="state must have shape"):
        fusion.UncertaintyMetrics().load_state_dict(fusion.DepthMetrics().state_dict())


def run_worker(rank, rendezvous):
    distributed.init_process_group("gloo", f"file://{rendezvous}", world_size=2, rank=rank)
    assert_totals_cover_all_images(*(part.all_reduce() for part in create_accumulators(slice(rank, None, 2))))
    for metrics, prediction in create_metrics():
        expected = metrics(*select_batch(prediction, slice(None)))
        metrics.reset()
        metrics.update(*select_batch(prediction, slice(rank, None, 2)))
        for _ in range(2):  # `compute` leaves the state as it is
            torch.testing.assert_close(metrics.compute(), expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_all_reduce_sums_over_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    try:
        torch.multiprocessing.start_processes(run_worker, (tmp_path / "rendezvous",), 2, start_method="fork")
    finally:
        torch.set_num_threads(thread_count)


def test_metric_accumulator_propagates_nan_prediction():
    metrics = fusion.MetricAccumulator()
    metrics.update(fusion.depth_metrics(torch.tensor([[[1.0]], [[torch.nan]]]), torch.ones(2, 1, 1)))
    assert metrics.skipped == 0
    assert metrics.compute()[0].isnan()


def test_metric_accumulator_rejects_wrong_shape():
    with pytest.raises(ValueError, match="metrics must have shape"):
        fusion.MetricAccumulator().update(evaluate_images(fusion.compare_rules))
