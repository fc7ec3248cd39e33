"""python -m bench.pipeline: each benchmark prints a Markdown table."""

import typer

from .ablation import ablation
from .coverage import coverage
from .default_costs import default_costs
from .evaluating import evaluating
from .fusing import fusing
from .interfaces import interfaces, memory
from .left_out import left_out
from .page import page
from .points import lidar, points_scale, points_speed
from .prediction import large_inputs, prediction
from .reconstruction import fit_walks, reconstruct_clip, reconstruct_memory
from .relative import relative
from .serving import serving
from .throughput import throughput
from .tradeoff import tradeoff
from .video import video
from .whole_run import whole_run

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for benchmark in (
    throughput,
    whole_run,
    default_costs,
    prediction,
    large_inputs,
    page,
    serving,
    evaluating,
    relative,
    interfaces,
    memory,
    ablation,
    tradeoff,
    left_out,
    coverage,
    fusing,
    lidar,
    points_scale,
    points_speed,
    video,
    reconstruct_clip,
    reconstruct_memory,
    fit_walks,
):
    app.command()(benchmark)

if __name__ == "__main__":
    app()
