import csv
import json
import logging
import shutil

import pytest
import torch
import transformers as hf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import load_pairs
from sigmadepth.data.room_groups import ROOM_GROUPS, create_default_groups, create_group_lookup
from sigmadepth.evaluate.scoring import Scorer
from sigmadepth.evaluate.summary import summarise_model
from sigmadepth.models.depth_net import DepthEstimate
from sigmadepth.store.config import NetworkTraining
from sigmadepth.store.run import Run
from sigmadepth.train.engine.losses import LOSSES, compute_supervised_loss
from sigmadepth.train.job import open_job
from sigmadepth.train.pipeline import train

ONE_STEP = {"max_steps": 1}
SHORT_TRAINING = {"base": {"training": ONE_STEP}, "meta": {"training": ONE_STEP}, "ood": {"default": None}}


def test_train_runs_every_stage_and_reduces_error(trained_run):
    run = Run.open(trained_run)
    assert [member.name for member in run.manifest.members] == ["base", *ROOM_GROUPS, "mirrored"]
    base = run.read_histories()["member0"]["epochs"]
    assert base[-1]["sirmse"] < 0.85 * base[0]["sirmse"] and base[-1]["loss"] < base[1]["loss"]
    # A rule replaces a simpler one only if it is clearly better, so the selected rule may be slightly worse than the
    # best.
    assert run.meta.rules[run.meta.rule] <= 1.05 * min(run.meta.rules.values())
    assert run.manifest.distilled.sirmse < 0.85 * base[0]["sirmse"]
    assert not run.scratch.exists()
    events = EventAccumulator(str(trained_run / "logs" / "tensorboard" / "meta0")).Reload()
    assert {"loss", "validation/entropy", "validation/share/kitchen"} <= set(events.Tags()["scalars"])


def test_room_names_map_to_groups():
    names = ["Living Room", "office_kitchen", "study", "bedroom", "bathroom", "Work", None]
    assert list(map(create_group_lookup(ROOM_GROUPS), names)) == [
        "living",
        "kitchen",
        "work",
        "sleeping",
        "remaining",
        "work",
        None,
    ]
    assert create_default_groups(["street", "Forest", "street", "beach"], 2) == {
        "street": ["street"],
        "forest": ["forest"],
    }


@pytest.mark.parametrize("name", ["log_gnll", *LOSSES])
def test_losses_are_minimal_at_target_and_mask_invalid_pixels(name):
    torch.manual_seed(0)
    target = 0.3 + torch.rand(2, 6, 6)
    depth = (target * (1 + 0.2 * torch.randn_like(target))).requires_grad_()
    truth = target.clone()
    variance = torch.full_like(target, 2.0).requires_grad_()
    target[0] = 0
    target[1, :2] = 0
    training = NetworkTraining(loss=name)
    loss = sum(compute_supervised_loss(DepthEstimate(depth, variance), target, training))
    assert loss > sum(compute_supervised_loss(DepthEstimate(truth, variance), target, training))
    for gradient in torch.autograd.grad(loss, [depth, variance]):
        assert gradient.isfinite().all() and not gradient[target == 0].any() and gradient[target > 0].any()


def test_group_names_are_literal_and_small_groups_get_no_expert(pairs, quick_config, tmp_path, caplog):
    groups = {"../<b>$x$": ["Bedroom", "kitchen"], "base": ["office", "bathroom"], "rare": ["living_room"]}
    config = quick_config(**SHORT_TRAINING, rooms={"groups": groups, "min_images": 13})
    with caplog.at_level(logging.WARNING):
        run = train(pairs, tmp_path / "run", config)
    assert [member.name for member in run.manifest.members] == [
        "base",
        "../<b>$x$",
        "base expert",
        "mirrored",
    ]
    assert "'rare' has" in caplog.text and "no expert" in caplog.text
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_train_supports_every_member_type(pairs, quick_config, trained_run, tmp_path):
    members = {
        "mirrored": None,
        "whole": {"group": "work", "training": ONE_STEP | {"encoder_learning_rate": 1e-3}},
        "sharp": {"filter": "sharpen", "training": ONE_STEP},
        "soft": {"filter": "blur", "new_decoder": True, "training": ONE_STEP},
        "untrained": {"network": {"size": [48, 48], "width": 8}},
        "borrowed": {"network": {"size": [32, 64], "width": 8}, "init_from": str(trained_run)},
    }
    run = train(pairs, tmp_path / "run", quick_config(**SHORT_TRAINING, experts=None, members=members))
    owners = [(member.encoder, member.decoder, member.relative) for member in run.manifest.members]
    assert owners == [(0, 0, False), (1, 1, False), (0, 2, False), (0, 3, False), (4, 4, True), (5, 5, False)]
    scorer = Scorer(run, pairs[:4])
    summary = summarise_model(scorer, scorer.score())
    assert list(summary["filters"]) == ["base", "sharp", "soft"]
    for name, filter_name in [("base", "none"), ("sharp", "sharpen"), ("soft", "blur")]:
        assert summary["filters"][name][filter_name] == pytest.approx(
            summary["members"][name]["sirmse"], rel=0.02
        )
    assert len(set(summary["filters"]["base"].values())) == 3


def copy_places365_files(directory, places365):
    return places365 | {name: str(shutil.copy(places365[name], directory)) for name in ("model", "classes")}


def save_hub_classifier(directory, _places365):
    config = hf.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], id2label={0: "attic", 1: "Dorm room"}
    )
    model = hf.ResNetForImageClassification(config)
    model.classifier[1].bias.data[1] = 1e4
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text("{}")
    return {"method": "classifier", "model": str(directory)}


@pytest.mark.parametrize("create_classifier", [copy_places365_files, save_hub_classifier])
def test_room_classifier_assigns_groups_and_is_stored(
    create_classifier, places365, pairs, quick_config, tmp_path
):
    (tmp_path / "model").mkdir()
    run = train(
        pairs[:10],
        tmp_path / "run",
        quick_config(**SHORT_TRAINING, rooms=create_classifier(tmp_path / "model", places365)),
    )
    assert run.manifest.rooms.counts["sleeping"] == run.manifest.data.fitted
    shutil.rmtree(tmp_path / "model")
    assert {image.group for image in Scorer(Run.open(run.directory), pairs[4:6]).score()} == {"sleeping"}


def test_checkpoint_with_pickled_code_is_rejected(places365, pairs, quick_config, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    rooms = copy_places365_files(tmp_path, places365)
    torch.save({"state_dict": Payload()}, rooms["model"])
    with pytest.raises(InputError, match=r"places\.pth\.tar"):
        train(pairs[:10], tmp_path / "run", quick_config(**SHORT_TRAINING, rooms=rooms))
    assert not (tmp_path / "ran").exists()


def test_list_without_categories_is_clustered(rooms_copy, quick_config, tmp_path):
    rows = list(csv.reader(rooms_copy.read_text().splitlines()))
    rooms_copy.write_text("\n".join(",".join(row[:2] + row[3:]) for row in rows))
    pairs = load_pairs(rooms_copy)
    run = train(pairs, tmp_path / "run", quick_config(**SHORT_TRAINING, rooms={"count": 2}))
    assert run.manifest.rooms.method == "kmeans"
    assert [member.group for member in run.manifest.members] == [None, "cluster0", "cluster1", None]
    actual = [image.group for image in Scorer(run, open_job(run, pairs).pairs).score()]
    assert actual == json.loads((run.directory / "rooms.json").read_text())
