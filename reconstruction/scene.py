"""The result of a reconstruction."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import numpy as np

from sigmadepth.data.cameras.intrinsics import Intrinsics
from sigmadepth.infer.files.outputs import OutputOptions
from sigmadepth.infer.result import Result
from sigmadepth.reconstruction.clip import Clip
from sigmadepth.reconstruction.mesh import Mesh


@dataclass(frozen=True)
class Scene:
    """The frames of one clip, and their 3D model.

    Attributes:
        poses: Camera-to-world matrices [N, 4, 4] in metres, with x right, y down and z forward. A frame whose
            pose is NaN was not located, and its result is the predictor's own.
        intrinsics: The camera, at the frames' size. It is None if it is unknown and could not be estimated.
        keyframes: The indices in `results` of the frames that the model was built from.
        mesh: The surface, or None if there is no model.
        scale_source: What set the metric scale: "poses", "points" or "network". It is None without a model.
        scale_sigma: The relative standard deviation of that scale, which all located frames share.
        message: Why there is no model, or which frames were not located. It is None if all went well.
    """

    clip: Clip = field(repr=False)
    poses: np.ndarray = field(repr=False)
    intrinsics: Intrinsics | None
    keyframes: Sequence[int] = field(default=(), repr=False)
    mesh: Mesh | None = field(default=None, repr=False)
    scale_source: str | None = None
    scale_sigma: float | None = None
    message: str | None = None

    @property
    def results(self) -> Sequence[Result]:
        """A result for each frame. Each access reads it from disk, and it has no `weights`."""
        return self.clip

    def save(
        self,
        output_directory: str | PathLike[str],
        *,
        interval: float | None = None,
        depth_maps: bool = True,
        colmap: bool = True,
    ) -> None:
        """Write the mesh, the poses and each frame's maps. No file that the user wrote or edited is replaced.

        Args:
            output_directory: The directory that receives the files.
            interval: Also write the ends of the interval with this probability, such as 0.9.
            depth_maps: Write each frame's depth and sigma, as `predict` does.
            colmap: Write the keyframes as a COLMAP model with depth maps, for Gaussian splatting.
        """
        from sigmadepth.reconstruction.outputs import save_scene  # it imports this module

        options = OutputOptions(previews=False, interval=interval)
        save_scene(self, Path(output_directory).expanduser(), options if depth_maps else None, colmap)
