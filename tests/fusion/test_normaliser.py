"""Pixel weights, reductions, and the normaliser that makes parts of a batch add up to the whole."""

from functools import partial

import pytest
import torch

from sigmadepth import fusion

from .cases import assert_close, make_inputs, make_resized_inputs, select_arguments, with_pixel_weight

LOSSES = {
    "depth_loss": fusion.depth_loss,
    "meta_loss": partial(fusion.meta_loss, enlarge=True),
    "gnll": fusion.gnll,
    "laplace_nll": fusion.laplace_nll,
    "sirmse": fusion.sirmse,
    "gradient_loss": partial(fusion.gradient_loss, scale_count=2),
}


@pytest.mark.parametrize(
    ("name", "is_coarse"), [*((name, False) for name in LOSSES), ("gnll", True), ("meta_loss", True)]
)
def test_micro_batches_add_up_to_the_whole_batch(run, name, is_coarse):
    inputs = make_resized_inputs((4, 9), [(2, 3)] * 3, 3, 2) if is_coarse else make_inputs(3, 2, 4, 9)
    inputs["mask"][0, 1:] = False
    inputs["mask"][1] = False
    loss = with_pixel_weight(LOSSES[name])

    def accumulate(backend, **tensors):
        parts = [{key: tensor[rows] for key, tensor in tensors.items()} for rows in (slice(2), slice(2, 3))]
        count = with_pixel_weight(fusion.compute_normaliser, backend=backend)
        normaliser = sum(count(**select_arguments(count, part)) for part in parts)
        return sum(loss(**part, normaliser=normaliser, backend=backend) for part in parts)

    expected = run.run_with_gradients(loss, inputs)
    for key, result in run.run_with_gradients(loss, inputs, call=accumulate).items():
        assert_close(result, expected[key], key)


@pytest.mark.parametrize("name", ["depth_loss", "meta_loss", "gnll", "sirmse"])
def test_integer_weight_equals_repeating_the_pixel(run, name):
    inputs = select_arguments(LOSSES[name], make_inputs(2, 2, 3, 4))
    repeated = {key: torch.cat([tensor, tensor[..., :1]], -1) for key, tensor in inputs.items()}
    # A total weight below 1 must still be divided by.
    weights = 1e-3 * torch.tensor([2.0, 1, 1, 1]).expand(2, 3, 4)
    assert_close(run(LOSSES[name], **inputs, pixel_weight=weights), run(LOSSES[name], **repeated))


@pytest.mark.parametrize("name", [name for name in LOSSES if name != "depth_loss"])
def test_sum_and_scalar_normaliser_match_unreduced_loss(run, name):
    loss = partial(run, LOSSES[name], **select_arguments(LOSSES[name], make_inputs(2, 2, 3, 4)))
    total = loss(reduction="none").sum()
    assert_close(loss(reduction="sum"), total)
    assert_close(loss(normaliser=4), total / 4)


def test_depth_loss_reductions_match_single_images(run):
    inputs = select_arguments(fusion.depth_loss, make_inputs())
    loss = partial(run, fusion.depth_loss, return_terms=True)
    images = [loss(**{key: tensor[index] for key, tensor in inputs.items()}) for index in range(2)]
    nll, sirmse = loss(**inputs, reduction="none")
    assert_close(torch.stack([nll, sirmse], 1), torch.tensor(images))
    pixel_counts = (inputs["mask"] & (inputs["target"] > 0) & inputs["target"].isfinite()).sum((1, 2))
    assert_close(
        torch.stack(loss(**inputs, reduction="sum")), torch.stack([(nll * pixel_counts).sum(), sirmse.sum()])
    )


@pytest.mark.parametrize("name", ["gnll", "depth_loss"])
def test_normaliser_of_batch_without_valid_pixels_gives_zero(run, name):
    inputs = make_inputs() | {"target": torch.zeros(2, 7, 9), "normaliser": torch.zeros(2)}
    results = run.run_with_gradients(LOSSES[name], inputs)
    assert not any(result.any() for result in results.values())


def test_normaliser_requires_mean_reduction():
    ones = torch.ones(1, 2, 2)
    with pytest.raises(ValueError, match="normaliser requires reduction='mean', not 'sum'"):
        fusion.sirmse(ones, ones, reduction="sum", normaliser=2)
