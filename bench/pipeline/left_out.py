"""Leave-one-category-out evaluation of the feature-space detectors."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from sigmadepth.data.pairs import load_pairs
from sigmadepth.data.splits import DatasetSplit
from sigmadepth.evaluate.ood import compute_detection_metrics
from sigmadepth.ood.detector import EmbeddingDetector
from sigmadepth.ood.detector_set import DETECTORS
from sigmadepth.store.networks import load_network
from sigmadepth.store.run import Run
from sigmadepth.train.caches.embeddings import compute_base_embeddings
from sigmadepth.train.job import Job, open_job

from .common import print_table


def left_out(run: Path, data: Path, test: Path, category: list[str]) -> None:
    """Fit without each category in turn, then separate its test images from the other test images.

    The base's encoder must be frozen, or its features would have been trained on the category.
    """
    loaded_run = Run.open(run)
    base = loaded_run.config.base
    if base is None or (base.training and base.training.encoder_learning_rate):
        raise SystemExit("run must have a base with a frozen encoder (encoder_learning_rate 0).")
    training_job = open_job(loaded_run, load_pairs(data))
    test_pairs = load_pairs(test)
    test_job = Job(loaded_run, test_pairs, DatasetSplit(), range(len(test_pairs)))
    training_embeddings, test_embeddings = (
        F.normalize(torch.stack(compute_base_embeddings(job, indices)))
        for job, indices in (
            (training_job, training_job.train_indices),
            (test_job, range(len(test_job.pairs))),
        )
    )
    training_categories = np.array(training_job.pairs.categories)[training_job.train_indices]
    network = load_network(loaded_run, loaded_run.manifest.get_network_record(0))

    def generate_rows() -> Iterator[tuple[Any, ...]]:
        for room in category:
            is_room = np.array(test_job.pairs.categories) == room
            for name, detector_class in DETECTORS.items():
                if issubclass(detector_class, EmbeddingDetector):
                    detector = detector_class(network, loaded_run.config.ood)
                    detector.load_state(
                        detector.compute_buffers(training_embeddings[training_categories != room])
                    )
                    scores = detector.compute_distance(test_embeddings.double()).numpy()
                    metrics = compute_detection_metrics(scores[~is_room], scores[is_room])
                    yield f"{room} ({is_room.sum()})", name, metrics["auroc"], metrics["fpr95"]

    print_table(["Left out (test images)", "Detector", "AUROC", "FPR95"], generate_rows())
