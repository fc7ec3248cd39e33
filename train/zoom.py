"""Training on several focal lengths, which come from the frames' cameras and from zoomed crops."""

from dataclasses import replace
from typing import Any

import numpy as np

from sigmadepth.data.samples import Sample
from sigmadepth.data.views import View
from sigmadepth.ensemble.lens import TYPICAL_ZOOM_RESPONSE
from sigmadepth.train.job import Job


class DepthFactorDataset:
    """The `samples` of `job`, with the `depth_factor` [1, 1] that turns a network's output into metres.

    The network thereby learns depth for the run's reference zoom, and needs no camera as an input.
    """

    def __init__(self, job: Job, samples: Any) -> None:
        assert job.lens_model is not None
        self.samples = samples
        self.digest = job.data_digest
        self.factors = (TYPICAL_ZOOM_RESPONSE * (job.lenses[:, 0] - job.lens_model.reference_zoom)).exp()

    def __getitem__(self, index: int) -> Sample:
        return self.samples[index] | {"depth_factor": self.factors[index, None, None]}


def create_zoomed_dataset(job: Job, max_zoom: float) -> DepthFactorDataset:
    """Return one centre crop of each image, with a zoom that is log-uniform from 1 to `max_zoom`."""
    zooms = max_zoom ** np.random.default_rng(job.config.seed).random(len(job.order))
    zoomed_job = replace(job, views={index: View(zoom) for index, zoom in enumerate(zooms.tolist())})
    return DepthFactorDataset(zoomed_job, zoomed_job.samples)
