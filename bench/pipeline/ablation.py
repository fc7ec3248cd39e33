"""Ablation of each part of the recipe, on a run's held-out scenes and cached predictions."""

import shutil
import statistics
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from sigmadepth.data.pairs import load_pairs
from sigmadepth.data.samples import Sample
from sigmadepth.ensemble.meta import Rule
from sigmadepth.store.config import Meta
from sigmadepth.store.config_files import load_config, merge_settings
from sigmadepth.store.run import Run
from sigmadepth.train.caches.predictions import PredictionDataset
from sigmadepth.train.job import Job, open_job
from sigmadepth.train.stages.meta import MetaTrainer

from .common import override_config, print_table

RULES: tuple[Rule, ...] = ("mean", "inverse_variance", "weighted_mean")
PAPER_META_SETTINGS = load_config("paper").meta
VARIANTS: dict[str, dict[str, Any]] = {
    "as shipped": {},
    "RGB and the base's variance only": {"network": {"inputs": "paper"}},
    "the paper's weighting": {"network": {"weighting": "scaled"}},
    "Eq. 3 only, no siRMSE term": {"training": {"alpha": 1, "beta": 0.01, "gamma": 1e-4, "sirmse_weight": 0}},
    "twice the epochs at twice the rate": {"training": {"epochs": 24, "learning_rate": 2e-3}},
    "the paper's width and batch norm": {
        "network": {"width": PAPER_META_SETTINGS.network.width, "batch_norm": True}
    },
}


class MemberSubset:
    """The cached predictions of the members at `member_indices`."""

    def __init__(self, predictions: PredictionDataset, member_indices: list[int]) -> None:
        self.predictions = predictions
        self.member_indices = member_indices

    def __getitem__(self, index: int) -> Sample:
        sample = self.predictions[index]
        return sample | {name: sample[name][self.member_indices] for name in ("codes", "ranges")}


def ablation(
    run: Path, data: Path, seeds: int = 3, variant: list[str] | None = None, without: list[str] | None = None
) -> None:
    """Add the members kind by kind under fixed rules, then vary the meta-model. The run is not modified.

    Train with `runtime: {keep_caches: true}`, or the predictions are computed again.
    """
    source_run = Run.open(run)
    with tempfile.TemporaryDirectory() as directory:
        for subdirectory in ("weights", "scratch/predictions"):
            if (run / subdirectory).exists():
                shutil.copytree(run / subdirectory, Path(directory) / subdirectory)
        run_copy = Run(Path(directory), source_run.config, source_run.manifest)
        if split := source_run.read_split():
            run_copy.save_split(split)
        job = open_job(run_copy, load_pairs(data))
        predictions = PredictionDataset(job, job.held_out)
        print_table(["Members", *RULES], _generate_member_rows(job, predictions))
        rows = (
            _measure_variant(job, predictions, title, seeds if title == "as shipped" else 1)
            for title in variant or VARIANTS
        )
        subsets = (_measure_variant(job, predictions, "as shipped", 1, name) for name in without or [])
        print_table(["Meta-model", "siRMSE", "Entropy of the last fold"], chain(subsets, rows))


def _generate_member_rows(job: Job, predictions: PredictionDataset) -> Iterator[tuple[Any, ...]]:
    members = job.run.manifest.members
    last_expert_index = max((index for index, member in enumerate(members) if member.group), default=0)
    for last_index in sorted({0, *range(last_expert_index, len(members))}):
        member_indices = list(range(last_index + 1))
        fitter = MetaTrainer(
            job, MemberSubset(predictions, member_indices), members[: last_index + 1], job.config.meta, ""
        ).fitter
        title = (
            "base"
            if last_index == 0
            else "+ room experts"
            if last_index == last_expert_index
            else f"+ {members[last_index].name}"
        )
        yield title, *(fitter.score_candidate(rule, member_indices).sirmse for rule in RULES)


def _measure_variant(
    job: Job, predictions: PredictionDataset, title: str, seed_count: int, excluded_member: str = ""
) -> tuple[Any, ...]:
    settings = Meta.model_validate(merge_settings(job.config.meta.model_dump(), VARIANTS[title]))
    member_by_index = {
        index: member
        for index, member in enumerate(job.run.manifest.members)
        if member.name != excluded_member
    }
    stage = MetaTrainer(
        job, MemberSubset(predictions, list(member_by_index)), list(member_by_index.values()), settings, title
    )
    scores = []
    config = job.config
    for seed in range(seed_count):
        # The job keeps its split; only the U-Nets' initial weights and the order of images change.
        job.run.config = override_config(config, seed=config.seed + seed)
        scores.append(
            stage.fitter.score_candidate("unet", list(range(len(member_by_index))), stage.train_unet).sirmse
        )
        shutil.rmtree(job.run.scratch / "checkpoints", ignore_errors=True)
    job.run.config = config
    deviation_text = f" ± {statistics.stdev(scores):.4f}" if seed_count > 1 else ""
    return (
        f"without {excluded_member}" if excluded_member else title,
        f"{statistics.mean(scores):.4f}{deviation_text}",
        round(stage.weight_metrics["entropy"], 2),
    )
