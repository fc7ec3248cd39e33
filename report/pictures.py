"""Figures of individual images and their predictions."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from sigmadepth.common.colours import MISSING_COLOUR, ColourScale, find_dominant_members, get_member_colours
from sigmadepth.common.precision import autocast
from sigmadepth.common.processes import get_accelerator
from sigmadepth.common.resize import limit_pixel_count, resize_bilinear
from sigmadepth.data.samples import create_image_tensor, create_target_tensor
from sigmadepth.ensemble.members import Images
from sigmadepth.evaluate.ood import OodScorer
from sigmadepth.evaluate.scoring import FILTERS, FullResolutionDataset, Scorer
from sigmadepth.ood.reconstruction import RawReconstruction
from sigmadepth.report.plots import create_axes_grid, get_colour

COLUMN_COUNT = 6
PANEL_SIZE = (2.0, 1.85)
# The colours of out-of-range values. Neither occurs in any colour map used here.
OVER_COLOUR = "#00e5ff"
UNDER_COLOUR = "#ff4fd8"
_MAX_DISPLAY_PIXELS = 120_000
_MAX_RANGE_EXTENSION = 1.5
_MAX_NAME_LENGTH = 24


def _draw_image(axis: Any, pixels: Tensor | np.ndarray, title: str, **style: Any) -> None:
    if isinstance(pixels, Tensor):
        pixels = (pixels.permute(1, 2, 0) if pixels.ndim == 3 else pixels).cpu().numpy()
    axis.set(xticks=[], yticks=[])
    axis.set_title(title, fontsize=9)
    axis.imshow(pixels, **style)


class _ColourBar:
    """A shared colour bar. Out-of-range values get distinct colours, and the label states their extremes."""

    def __init__(self, scale: ColourScale, maps: Sequence[Tensor]) -> None:
        values = torch.cat([tensor[tensor.isfinite()] for tensor in maps])
        min_value = float(values.min())
        max_value = float(values.max())
        # Extend the range to include values within a factor of `_MAX_RANGE_EXTENSION` of its limits.
        low = min(scale.low, min_value) if _MAX_RANGE_EXTENSION * min_value > scale.low else scale.low
        scale = replace(
            scale,
            low=low,
            high=max(scale.high, max_value) if max_value < _MAX_RANGE_EXTENSION * scale.high else scale.high,
        )
        # An error or sigma below the lower limit of a logarithmic scale is treated as 0.
        under = min_value < scale.low and scale.colormap != "magma"
        over = max_value > scale.high
        self.extend = ("neither", "min", "max", "both")[under + 2 * over]
        range_labels = [f"pink: down to {min_value:.3g}"] * under + [f"cyan: up to {max_value:.3g}"] * over
        self.label = "; ".join([scale.label, *range_labels])
        colormap = colormaps[scale.colormap]
        colormap = colormap.with_extremes(
            bad=f"#{bytes(MISSING_COLOUR).hex()}",
            over=OVER_COLOUR,
            under=UNDER_COLOUR if under else colormap(0),
        )
        self.style: dict[str, Any] = {
            "cmap": colormap,
            "norm": (LogNorm if scale.logarithmic else Normalize)(scale.low, scale.high),
        }

    def draw_maps(
        self, figure: Any, axes: Any, maps: Iterable[tuple[str, Tensor]], location: str = "bottom"
    ) -> None:
        """Draw the titled `maps` on the first of `axes` in row-major order, and the bar beside all `axes`."""
        for axis, (title, values) in zip(np.ravel(axes), maps, strict=False):
            # `LogNorm` would mask 0 as missing.
            _draw_image(axis, values.clamp(min=1e-12), title, **self.style)
        layout = {"aspect": 13 * np.shape(axes)[-1]} if location == "bottom" else {"pad": 0.01}
        label = self.label.replace("; ", "\n", 1)
        mappable = ScalarMappable(**self.style)
        figure.colorbar(mappable, ax=axes, label=label, extend=self.extend, location=location, **layout)


def _create_depth_colour_bar(ground_truth: Tensor, depths: Sequence[Tensor]) -> _ColourBar:
    """Return a colour bar that spans the full range of `ground_truth` and the robust range of `depths`."""
    scale = ColourScale.for_depth(torch.stack([ground_truth, *depths]).numpy())
    valid_depths = ground_truth[ground_truth.isfinite()]
    scale = replace(
        scale, low=min(scale.low, float(valid_depths.min())), high=max(scale.high, float(valid_depths.max()))
    )
    return _ColourBar(scale, [ground_truth, *depths])


def _create_error_colour_bar(label: str, maps: Sequence[Tensor]) -> _ColourBar:
    scale = ColourScale.for_sigma(torch.cat([tensor.flatten() for tensor in maps]).numpy())
    return _ColourBar(replace(scale, label=label), maps)


class _ExampleMaps:
    """One image's maps on the host, at display resolution. `ground_truth` is NaN at invalid pixels."""

    @torch.no_grad()
    def __init__(self, scorer: Scorer, index: int) -> None:
        ensemble = scorer.ensemble
        device = get_accelerator().device
        self.scorer = scorer
        sample = FullResolutionDataset(scorer.pairs, ensemble, with_photos=True)[index]
        (target,) = sample["target"]
        images = Images.from_pixels(
            sample["image"][None].to(device),
            [sample["photo"]],
            [target.shape],
            sample["lens"][None].to(device),
        )
        self.pixels = images.resized
        size = limit_pixel_count(target.shape, _MAX_DISPLAY_PIXELS)
        self.photo = create_image_tensor(sample["photo"].pixels, size)
        self.target = create_target_tensor(target.numpy(), size)
        self.ground_truth = self.target.masked_fill(self.target <= 0, torch.nan)
        with autocast(device, scorer.runtime.precision):
            self.output = ensemble.predict(images)
        (fused,) = self.output.final
        (self.depth,), (self.sigma,) = self.align_maps(fused.depth[None], fused.sigma[None].square())

    def align_maps(self, depths: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
        """Convert maps [1, M, h, w] to depths and sigmas [M, H, W] that are aligned to the target."""
        depths, sigmas = self.scorer.align_maps(depths.cpu(), variances.cpu().sqrt(), self.target[None])
        return depths[0], sigmas[0]


def plot_prediction_maps(scorer: Scorer, index: int, *, show_members: bool = True) -> Figure:
    """Draw the predictions, then each active member's weight and sigma, as in the ensemble paper's Appendix D.1."""
    example = _ExampleMaps(scorer, index)
    names = scorer.ensemble.members.names
    depths, sigmas = example.align_maps(example.output.depths, example.output.variances)
    weights = resize_bilinear(
        scorer.ensemble.expand_weights(example.output.fused.weights, names)[0].cpu(), sigmas.shape[1:]
    )
    active_indices = [names.index(name) for name in scorer.ensemble.active_names]
    is_ensemble = len(active_indices) > 1
    row_count = _count_grid_rows(len(active_indices))
    heights = (
        [1.3, row_count + 0.15, row_count + 0.15]
        if show_members and is_ensemble
        else [1.3 if is_ensemble else 1.6]
    )
    figure = Figure(
        (PANEL_SIZE[0] * (COLUMN_COUNT + 0.4), PANEL_SIZE[1] * sum(heights)), layout="constrained"
    )
    subfigures = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    dominant_members = find_dominant_members(weights.numpy())
    has_dominant_member = is_ensemble and bool((dominant_members >= 0).any())
    top_axes = subfigures[0].subplots(1, 5 + is_ensemble + has_dominant_member)
    _draw_image(top_axes[0], example.photo, "image")
    predictions = {"base": depths[0], "ensemble": example.depth} if is_ensemble else {"model": example.depth}
    errors = {"absolute error": (example.depth - example.ground_truth).abs(), "sigma": example.sigma}
    depth_bar = _create_depth_colour_bar(example.ground_truth, list(predictions.values()))
    error_bar = _create_error_colour_bar("error and sigma (m)", list(errors.values()))
    depth_maps = predictions | {"truth": example.ground_truth}
    error_start = 1 + len(depth_maps)
    depth_bar.draw_maps(subfigures[0], top_axes[1:error_start], depth_maps.items())
    error_bar.draw_maps(subfigures[0], top_axes[error_start : error_start + len(errors)], errors.items())
    if has_dominant_member:
        _draw_image(
            top_axes[6], get_member_colours(dominant_members), "heaviest member", interpolation="nearest"
        )
        if not show_members:  # otherwise the borders of the member panels serve as the legend
            legend_handles = [
                Patch(
                    color=get_member_colours(member_index) / 255,
                    label=_truncate_name(names[member_index]) if member_index >= 0 else "tie",
                )
                for member_index in np.unique(dominant_members)
            ]
            top_axes[6].legend(
                handles=legend_handles,
                loc="upper center",
                bbox_to_anchor=(0.5, 0),
                ncols=2,
                fontsize=7,
                frameon=False,
            )
    for axis in top_axes:  # a colour bar displaces its parent axes
        axis.set_anchor("N")
    if len(subfigures) > 1:
        short_names = [_truncate_name(names[member_index]) for member_index in active_indices]
        weights = weights[active_indices]
        sigmas = sigmas[active_indices]
        titles = [
            f"{name}\n{weight.mean():.0%} ± {weight.std():.0%}"
            for name, weight in zip(short_names, weights, strict=True)
        ]
        weight_bar = _ColourBar(ColourScale("weight", 0, float(weights.max()), "Blues"), [weights])
        sigma_bar = _create_error_colour_bar("sigma (m)", [sigmas])
        _draw_member_grid(subfigures[1], active_indices, weights, titles, weight_bar)
        _draw_member_grid(subfigures[2], active_indices, sigmas, short_names, sigma_bar)
    return figure


def _truncate_name(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[:11]}…{name[-12:]}"


def _wrap_name(name: str) -> str:
    """Fit an image's directory and file name on a line each."""
    return "\n".join(map(_truncate_name, name.replace("/", "/\n").splitlines()[-2:]))


def _count_grid_rows(member_count: int) -> int:
    return -(-member_count // (COLUMN_COUNT + 1))


def _draw_member_grid(
    subfigure: Any, member_indices: list[int], maps: Tensor, titles: list[str], bar: _ColourBar
) -> None:
    """Draw one map per member, with a border in the member's colour."""
    row_count = _count_grid_rows(len(maps))
    axes = subfigure.subplots(row_count, max(COLUMN_COUNT, -(-len(maps) // row_count))).ravel()
    for axis, member_index in zip(axes, member_indices, strict=False):
        axis.spines[:].set(color=get_colour(member_index), linewidth=3)
    for axis in axes[len(maps) :]:
        axis.set_axis_off()
    bar.draw_maps(subfigure, axes, zip(titles, maps, strict=True), "right")


def plot_error_maps(scorer: Scorer, indices: Sequence[int]) -> Figure:
    """Draw the images at `indices`, each above its absolute error."""
    examples = [_ExampleMaps(scorer, image_index) for image_index in indices]
    figure, axes = create_axes_grid(2 * len(examples), len(examples), (2.4, 1.95))
    errors = [(example.depth - example.ground_truth).abs() for example in examples]
    bar = _create_error_colour_bar("absolute error (m)", errors)
    for axis, example, index in zip(axes, examples, indices, strict=False):
        _draw_image(axis, example.photo, _wrap_name(scorer.pairs[index].name))
    bar.draw_maps(figure, axes[len(examples) :], [("absolute error", error) for error in errors], "right")
    return figure


@torch.no_grad()
def plot_filter_maps(scorer: Scorer, member_index: int, image_index: int) -> Figure:
    """Draw one member's prediction for an image with each filter, as in the ensemble paper's Figures 6 to 9."""
    example = _ExampleMaps(scorer, image_index)
    transform = scorer.ensemble.members.entries[member_index].transform
    with autocast(example.pixels.device, scorer.runtime.precision):
        depths, sigmas = example.align_maps(*scorer.predict_with_filters(member_index, example.pixels))
    errors = (depths - example.ground_truth).abs()
    depth_bar = _create_depth_colour_bar(example.ground_truth, list(depths))
    error_bar = _create_error_colour_bar("error and sigma (m)", [errors, sigmas])
    figure = Figure((2.3 * 5, 2.1 * len(FILTERS)), layout="constrained")
    axes = figure.subplots(len(FILTERS), 5)
    depth_maps = []
    error_maps = []
    for row, name in enumerate(FILTERS):
        filtered_input = transform._replace(filter=name, mirror=False)(example.pixels)
        pixels = resize_bilinear(filtered_input, example.ground_truth.shape)[0].clamp(0, 1)
        _draw_image(axes[row, 0], pixels, f"input, filter: {name}")
        depth_maps += [("depth", depths[row]), ("truth", example.ground_truth)]
        error_maps += [("absolute error", errors[row]), ("sigma", sigmas[row])]
    depth_bar.draw_maps(figure, axes[:, 1:3], depth_maps)
    error_bar.draw_maps(figure, axes[:, 3:], error_maps)
    return figure


@torch.no_grad()
def plot_reconstructions(scorer: OodScorer, detector: RawReconstruction) -> Figure:
    figure, axes = create_axes_grid(12, COLUMN_COUNT, PANEL_SIZE)
    selected = [
        (label, subset.images, is_last * (len(subset.images) - 1))
        for label, subset in scorer.subsets.items()
        for is_last in (0, 1)
    ]
    errors = []
    for example_index, (label, images, index) in enumerate(selected):
        sample = images[index]
        inputs = scorer.build_inputs(
            Images.from_pixels(sample["image"][None].to(get_accelerator().device), [sample["photo"]])
        )
        reconstruction = detector.reconstruct_image(inputs)[0]
        _draw_image(axes[3 * example_index], inputs.image[0].clamp(0, 1), label)
        _draw_image(axes[3 * example_index + 1], reconstruction.clamp(0, 1), "rebuilt")
        errors.append((reconstruction - inputs.image[0]).abs().amax(0).cpu())
    bar = _create_error_colour_bar("largest error of a channel", errors)
    bar.draw_maps(figure, axes[2::3], [("error", error) for error in errors], "right")
    return figure


def plot_ood_failures(scorer: OodScorer, name: str) -> Figure:
    figure, axes = create_axes_grid(2 * COLUMN_COUNT, COLUMN_COUNT, PANEL_SIZE)
    for axis in axes:
        axis.set_axis_off()
    for row, (label, subset) in enumerate(scorer.subsets.items()):
        scores = subset.by_detector[name]
        for column, index in enumerate(np.argsort(scores if row else -scores)[:COLUMN_COUNT].tolist()):
            decision = "flagged" if scores[index] > scorer.detector_set.thresholds[name] else "accepted"
            _draw_image(
                axes[row * COLUMN_COUNT + column],
                subset.images[index]["image"],
                f"{label}, {decision}\nscore {scores[index]:.3g}",
            )
    return figure
