"""The predictions of external members for views of the held-out frames."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from accelerate.utils import gather_object
from torch import Tensor

from sigmadepth.common.errors import InputError
from sigmadepth.common.scene_region import SceneRegion
from sigmadepth.ensemble.members import Images, Member, Prediction
from sigmadepth.infer.inputs import crop_prediction
from sigmadepth.train.caches.predictions import IndexedDataset, get_raw_prediction_cache
from sigmadepth.train.job import Job


class ViewFailures(NamedTuple):
    """The views for which a member gave no prediction, and those of them whose substitute has no valid value."""

    substituted: list[int]
    unusable: list[int]


def cache_external_views(
    frame_job: Job, view_job: Job, member: Member, member_digest: str, indices: Sequence[int]
) -> ViewFailures:
    """Cache the raw predictions of `member` for the views at `indices`.

    Files and arrays cannot predict for a view, and a function may fail to. A crop of the prediction for the view's
    frame is then substituted.
    """
    frame_cache = get_raw_prediction_cache(frame_job, member_digest)
    failures = ViewFailures([], [])

    def predict_view(index: int, images: Images) -> Prediction:
        try:
            output = member(images)
            if isinstance(output, Prediction):
                output = [Prediction._make(None if part is None else part[0] for part in output)]
            member.convert_to_depth(output[0])
            return output[0]
        except Exception:  # a user's function may raise anything
            failures.substituted.append(index)
        size = frame_job.get_frame_size(index)
        region = SceneRegion(size, *view_job.views[index].compute_box(size))
        substitute = crop_prediction(Prediction(**frame_cache[index]), region)
        try:
            member.convert_to_depth(substitute)
        except InputError:
            failures.unusable.append(index)
        return substitute

    def predict_batch(batch: dict[str, Any]) -> dict[str, Sequence[Tensor]]:
        rows = [
            predict_view(index, Images.from_pixels(pixels[None], [photo]))
            for index, pixels, photo in zip(batch["index"], batch["image"], batch["photo"], strict=True)
        ]
        columns = zip(Prediction._fields, zip(*rows, strict=True), strict=True)
        return {name: column for name, column in columns if column[0] is not None}

    cache = get_raw_prediction_cache(view_job, member_digest)
    cache.fill(
        predict_batch, IndexedDataset(view_job, include_photos=True), indices, f"Running {member.name}"
    )
    return ViewFailures(*map(gather_object, failures))
