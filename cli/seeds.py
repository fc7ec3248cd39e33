"""Train and score runs with several seeds, for the paper's tables."""

from pathlib import Path
from typing import Any

from sigmadepth.data.pairs import PairList
from sigmadepth.data.validation.survey import scan_dataset
from sigmadepth.evaluate.scoring import Scorer
from sigmadepth.evaluate.seen import load_held_out_pairs
from sigmadepth.evaluate.summary import summarise_model, summarise_seeds
from sigmadepth.store.config import Config
from sigmadepth.train.pipeline import train


def train_and_score(
    pairs: PairList, test_pairs: PairList | None, directory: Path, config: Config, seed_count: int
) -> dict[str, Any]:
    """Train or resume one run for each seed, and return the summary of their scores.

    Args:
        pairs: The training pairs.
        test_pairs: The pairs to score, or None for each run's held-out pairs.
        directory: The parent of the run directories, which are named seedN.
        config: The settings. `config.seed` is the first seed.
        seed_count: The number of consecutive seeds.
    """
    if test_pairs is not None:
        scan_dataset(test_pairs)  # raises for an unreadable list before any training
    summaries = []
    scores = []
    for seed in range(config.seed, config.seed + seed_count):
        run = train(pairs, directory / f"seed{seed}", config.model_copy(update={"seed": seed}))
        scorer = Scorer(run, load_held_out_pairs(run) if test_pairs is None else test_pairs)
        scores.append(scorer.score())
        summaries.append(summarise_model(scorer, scores[-1]))
    return summarise_seeds(summaries, scores)
