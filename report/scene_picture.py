"""A figure of a reconstruction: one frame, its depth and sigma, and the mesh."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from sigmadepth.common.colours import ColourScale
from sigmadepth.data.synthetic import create_pose
from sigmadepth.reconstruction.mesh import Mesh
from sigmadepth.reconstruction.scene import Scene

# The mesh is seen from above and beside the frame's camera, by these angles in radians, and from farther away.
_ORBIT_YAW = 0.45
_ORBIT_PITCH = 0.35
_DISTANCE_FACTOR = 2.2
_AMBIENT_LIGHT = 0.55


def plot_scene(scene: Scene, index: int) -> Figure:
    """Draw the located frame at `index` of a scene that has a mesh."""
    result = scene.results[index]
    assert scene.mesh is not None and result.photo is not None
    figure = Figure((13, 3.25 * result.size[0] / result.size[1] + 0.8), layout="constrained")
    photo_axes, depth_axes, sigma_axes, mesh_axes = axes = figure.subplots(1, 4)
    photo_axes.imshow(result.photo)
    for map_axes, values, scale in [
        (depth_axes, result.depth, ColourScale.for_depth(result.depth)),
        (sigma_axes, result.sigma, ColourScale.for_sigma(result.sigma)),
    ]:
        image = map_axes.imshow(values, scale.colormap, vmin=scale.low, vmax=scale.high)
        figure.colorbar(image, map_axes.inset_axes((0, -0.08, 1, 0.05)), orientation="horizontal")
    distance = float(np.nanmedian(result.depth))
    orbit = create_pose(np.array([0, 0, distance]), _ORBIT_YAW, _ORBIT_PITCH)
    draw_mesh(
        mesh_axes,
        scene.mesh,
        scene.poses[index] @ orbit @ create_pose(np.array([0, 0, -_DISTANCE_FACTOR * distance])),
    )
    mesh_axes.set_box_aspect(result.size[0] / result.size[1])
    for panel, title in zip(axes, ("Frame", "Depth (m)", "Sigma (m)", "Mesh"), strict=True):
        panel.set_title(title)
        panel.set_axis_off()
    return figure


def draw_mesh(axes: Axes, mesh: Mesh, pose: np.ndarray) -> None:
    """Draw the triangles that face a camera at `pose`, from far to near, lit from the camera."""
    corners = ((mesh.vertices - pose[:3, 3]) @ pose[:3, :3])[mesh.faces]
    centres = corners.mean(1)
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    cosines = -(normals * centres).sum(1) / (
        np.linalg.norm(normals, axis=1) * np.linalg.norm(centres, axis=1) + 1e-30
    )
    order = np.argsort(-centres[:, 2])
    order = order[((cosines > 0) & (corners[:, :, 2] > 0).all(1))[order]]
    light = _AMBIENT_LIGHT + (1 - _AMBIENT_LIGHT) * cosines[order, None] ** 0.5
    colours = mesh.colours[mesh.faces[order]].mean(1) / 255 * light
    polygons = corners[order, :, :2] / corners[order, :, 2:] * (1, -1)
    axes.add_collection(PolyCollection(list(polygons), facecolors=colours, edgecolors="face", linewidths=0.2))
    axes.margins(0)
    axes.set_aspect("equal", "datalim")
    axes.autoscale_view()
