"""A split follows from the content of the pairs, and holds out only images that are new to the model."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sigmadepth.common.errors import InputError
from sigmadepth.data.pairs import load_pairs, read_pair
from sigmadepth.data.splits import assign_folds, create_split, split_scenes
from sigmadepth.data.validation.survey import scan_dataset


def build_split(pairs, **options):
    return create_split(pairs, scan_dataset(pairs), **options)[0]


def get_parts_by_name(pairs, split):
    indices = split.find_entries(scan_dataset(pairs))
    return {pairs[index].name: entry.part for index, entry in zip(indices, split.entries, strict=True)}


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from("abcdefgh"), min_size=2).filter(lambda s: len(set(s)) > 1), st.floats(0.01, 0.99)
)
def test_split_scenes_partitions_by_scene(scenes, fraction):
    fitted, held_out = split_scenes(scenes, fraction, seed=0)
    assert fitted and held_out and sorted(fitted + held_out) == list(range(len(scenes)))
    assert not {scenes[index] for index in fitted} & {scenes[index] for index in held_out}
    numbers = assign_folds(scenes, 2, seed=0)
    assert set(numbers) == {0, 1} and len(set(zip(scenes, numbers, strict=True))) == len(set(scenes))


def test_split_scenes_approximates_fraction():
    assert len(split_scenes(["huge"] * 50 + [str(n) for n in range(50)], 0.2, seed=0)[1]) == 20
    with pytest.raises(InputError, match="one scene only"):
        split_scenes(["a"] * 9, 0.2, seed=0)


@pytest.mark.parametrize(("scenes", "held_out"), [(20, 4), (27, 9), (50, 10), (57, 19), (100, 20)])
def test_default_fraction_increases_to_reach_scene_count(scenes, held_out):
    assert len(split_scenes(range(scenes), None, seed=0)[1]) == held_out
    assert len(split_scenes(range(scenes), 0.2, seed=0)[1]) == round(scenes / 5)


@pytest.mark.parametrize("by_scene", [True, False])
def test_split_is_independent_of_order_and_paths(by_scene, pairs, rooms_copy, rewrite_list):
    def rename_scenes(rows):
        return [row | {"scene": f"/elsewhere/{row['scene'][::-1]}"} for row in reversed(rows)]

    other = rewrite_list(rooms_copy, rename_scenes)
    assert build_split(other, by_scene=by_scene).entries == build_split(pairs, by_scene=by_scene).entries
    assert (
        build_split(pairs, by_scene=by_scene, seed=1).entries != build_split(pairs, by_scene=by_scene).entries
    )


def test_split_excludes_pairs_without_depth(rooms_copy):
    pairs = load_pairs(rooms_copy)
    before = get_parts_by_name(pairs, build_split(pairs))
    for pair in pairs:
        if before[pair.name] == "train":
            Image.fromarray(np.zeros((48, 64), np.uint16)).save(pair.depth)
    after = get_parts_by_name(pairs, build_split(pairs))
    assert {after[name] for name in before if before[name] == "train"} == {"unused"}
    assert {after[name] for name in before if before[name] == "held_out"} == {"train", "held_out"}


@pytest.mark.parametrize("by_scene", [True, False])
def test_split_never_holds_out_copy_of_training_image(by_scene, rooms_copy, rewrite_list):
    def add_copies(rows):
        for row in rows:
            copy = row["rgb"].replace(".png", ".jpg")
            Image.open(rooms_copy.parent / row["rgb"]).save(rooms_copy.parent / copy, quality=95)
            yield from (row, row | {"rgb": copy, "scene": f"copy of {row['scene']}"})

    pairs = rewrite_list(rooms_copy, add_copies)
    parts = get_parts_by_name(pairs, build_split(pairs, by_scene=by_scene, fraction=0.5))
    part_pairs = {frozenset([part, parts[name.replace(".png", ".jpg")]]) for name, part in parts.items()}
    assert {"train", "held_out"} not in part_pairs and {"train", "unused"} in part_pairs


def test_split_regroups_shuffled_files_by_similarity(pairs, tmp_path):
    """Twelve scenes with five nearly equal frames each, in a flat directory with shuffled file numbers."""
    scene_by_name = {}
    for frame, number in enumerate(np.random.default_rng(0).permutation(60)):
        image, depth = read_pair(pairs[frame // 5 * 4])
        shifted = np.roll(image, frame % 5 // 2, 1).astype(int) + 3 * (frame % 5)
        Image.fromarray(shifted.clip(0, 255).astype(np.uint8)).save(tmp_path / f"{number:03}_rgb.png")
        np.save(tmp_path / f"{number:03}_depth.npy", depth)
        scene_by_name[f"{number:03}_rgb.png"] = frame // 5
    flat = load_pairs(tmp_path)
    split, method = create_split(flat, scan_dataset(flat))
    parts = get_parts_by_name(flat, split)
    trained, held_out = (
        {scene_by_name[n] for n in parts if parts[n] == part} for part in ("train", "held_out")
    )
    assert "near-duplicate" in method and "unused" not in parts.values()
    assert held_out and not trained & held_out and split.held_out_scene_count <= len(held_out)


@pytest.mark.parametrize("shuffled", [False, True])
def test_split_reports_shuffled_file_numbers(shuffled, tmp_path, caplog):
    """Neighbouring images share only their colour, so none is a near-duplicate of another."""
    random = np.random.default_rng(0)
    for frame, number in enumerate(random.permutation(240) if shuffled else range(240)):
        image = random.integers(60, size=(8, 8, 1)) + np.array([frame * 0.8, 90, 192 - frame * 0.8])
        Image.fromarray(image.astype(np.uint8)).save(tmp_path / f"{number}_rgb.png")
        np.save(tmp_path / f"{number}_depth.npy", np.full((8, 8), 2.0))
    pairs = load_pairs(tmp_path)
    method = create_split(pairs, scan_dataset(pairs))[1]
    assert ("in effect by image" in method) == ("look shuffled" in caplog.text) == shuffled


def test_split_rejects_identical_images(rooms_copy):
    pairs = load_pairs(rooms_copy)
    for pair in pairs[1:]:
        shutil.copy(pairs[0].rgb, pair.rgb)
    with pytest.raises(InputError, match="copy or a near-duplicate"):
        build_split(pairs)
