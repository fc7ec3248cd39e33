"""`sigmadepth train-video`."""

from pathlib import Path
from typing import Annotated

import typer

from sigmadepth.cli.options import Device, apply_device
from sigmadepth.cli.train import ConfigFile


def train_video(
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run directory to make, or to resume.")],
    directories: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[DIRECTORY]...",
            help="Directories of frames, each with an intrinsics.txt (fx, fy, cx, cy), or their parents. "
            "Give none to store the config's published checkpoint as it is.",
            show_default=False,
        ),
    ] = None,
    config: ConfigFile = None,
    device: Device = None,
) -> None:
    """Learn relative depth from video, without any true depth. Run it again to resume."""
    from sigmadepth.data.clips import load_clips

    apply_device(device)
    clips = load_clips(directories or [])

    from sigmadepth.train import video, video_config  # slow to import, so validate the input first

    video.train_video(clips, out, video_config.load_video_config(config))
