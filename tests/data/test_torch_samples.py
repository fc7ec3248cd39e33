import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from sigmadepth import calibrate
from sigmadepth.common.errors import InputError
from sigmadepth.data.discovery.scenes import FROM_BLOCKS
from sigmadepth.data.pairs import read_pair
from sigmadepth.data.torch_samples import wrap_dataset

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(30, 256, (5, 12, 16, 3), np.uint8)
DEPTHS = RNG.uniform(1, 4, (5, 12, 16)).astype(np.float32)
IMAGE_TENSORS = torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255
SCENES = ["hall", "hall", "den", "den", "loft"]
MATRIX = np.array([[16, 0, 7.5], [0, 16, 5.5], [0, 0, 1]])
TUPLES = list(zip(IMAGE_TENSORS, torch.tensor(DEPTHS)[:, None], SCENES, strict=True))
DICTS = [
    {"RGB": image, "depth": depth, "scene": scene, "meta": {"size": (12, 16)}, "size": (12, 16)}
    for image, depth, scene in zip(IMAGES, DEPTHS, SCENES, strict=True)
]


class IterableSamples(IterableDataset):
    def __iter__(self):
        return iter(DICTS)


@pytest.mark.parametrize(
    "dataset",
    [
        TUPLES,
        DICTS,
        IterableSamples(),
        [(Image.fromarray(image), *rest) for image, (_, *rest) in zip(IMAGES, TUPLES, strict=True)],
        DataLoader(TUPLES, 2, shuffle=True, drop_last=True),
        DataLoader(DICTS, 3, shuffle=True),
        DataLoader(DICTS, None),
        DataLoader(DICTS, 2, collate_fn=list),
        DataLoader(TUPLES, 2, collate_fn=lambda batch: tuple(zip(*batch, strict=True))),
        DataLoader(TUPLES, batch_sampler=[[4, 0], [2, 1, 3]]),
        DataLoader(IterableSamples(), 2),
    ],
)
def test_samples_are_read_in_the_order_of_the_data_set(dataset, tmp_path):
    pairs = wrap_dataset(dataset, tmp_path)
    images, depths = zip(*map(read_pair, pairs), strict=True)
    np.testing.assert_array_equal(images, IMAGES)
    np.testing.assert_array_equal(depths, DEPTHS)
    assert pairs.scenes == [f"scene {scene}" for scene in SCENES]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("wrap", [list, lambda samples: DataLoader(samples, 2)])
def test_mask_camera_and_unit_are_applied(wrap, tmp_path):
    mask = DEPTHS[0] > 2
    millimetres = (1000 * DEPTHS[0]).astype(np.int32)
    samples = [
        (IMAGES[0], millimetres, mask, MATRIX),
        {"image": IMAGES[0], "depth": millimetres, "valid": mask * 1.0, "K": MATRIX},
        {"image": IMAGES[0], "depth": millimetres * mask, "intrinsics": (16, 16, 7.5, 5.5)},
        {"image": IMAGES[0], "depth": millimetres * mask, "fov": 53.13},
    ]
    for sample in samples:
        (pair,) = wrap_dataset(wrap([sample]), tmp_path, depth_scale=1000)
        np.testing.assert_allclose(read_pair(pair)[1], DEPTHS[0] * mask, atol=1e-3)
        assert pair.fov == pytest.approx(53.13, abs=0.01)
    assert wrap_dataset(wrap(samples[:1]), tmp_path, depth_scale=1000, fov=50)[0].fov == 50


def test_unique_labels_are_scenes_only_if_stated(tmp_path, caplog):
    dataset = TensorDataset(IMAGE_TENSORS, torch.tensor(DEPTHS), torch.arange(5))
    assert wrap_dataset(dataset, tmp_path).scene_source == FROM_BLOCKS
    assert "scenes=2" in caplog.text
    assert wrap_dataset(dataset, tmp_path, scenes=2).scenes == [f"scene {index}" for index in range(5)]
    assert wrap_dataset(Subset(dataset, [3, 1]), tmp_path, scenes=["a", "b"]).scenes == ["scene a", "scene b"]


@pytest.mark.parametrize(
    ("sample", "options", "message"),
    [
        (((IMAGE_TENSORS[0] - 0.45) / 0.22, DEPTHS[0]), {}, "Sample 0.*normalised by a mean"),
        ((IMAGES[0], IMAGES[1], DEPTHS[0]), {}, "item 2 of its tuple is ambiguous"),
        ((IMAGES[0], DEPTHS[0], "hall", "1.png"), {}, "item 3 of its tuple is ambiguous"),
        ((IMAGES[0], DEPTHS[0].astype(np.uint16)), {}, "depth_scale"),
        ({"image": IMAGES[0], "disparity": DEPTHS[0]}, {}, "expected the depth under"),
        ({"image": IMAGES[0], "depth": DEPTHS[0], "gt": DEPTHS[0]}, {}, "depth is ambiguous"),
        ({"image": IMAGES[0], "depth": DEPTHS[0], "mask": IMAGES[0, ..., 0]}, {}, "its mask must"),
        (DICTS[0], {"scenes": "room"}, "no such key"),
        (DICTS[0], {"scenes": ["a", "b"]}, "as many"),
        (IMAGES[0], {}, "expected a tuple"),
    ],
)
def test_ambiguous_sample_is_refused(sample, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        wrap_dataset([sample], tmp_path, **options)


def test_frames_are_not_retained_in_memory(tmp_path):
    samples = ((np.full((240, 320, 3), 99, np.uint8), np.ones((240, 320), np.float32)) for _ in range(40))
    tracemalloc.start()
    try:
        assert len(wrap_dataset(samples, tmp_path)) == 40
        assert tracemalloc.get_traced_memory()[1] < 10 * 240 * 320 * 7
    finally:
        tracemalloc.stop()


def test_calibration_from_shuffled_loader_equals_that_from_arrays(pairs, tmp_path, on_cpu):
    images, depths = zip(*map(read_pair, pairs[:6]), strict=True)
    scenes = pairs.scenes[:6]
    members = {"mine": [1.2 * depth**0.9 for depth in depths]}
    loader = DataLoader(list(zip(images, depths, scenes, strict=True)), 4, shuffle=True)
    actual = calibrate(members, loader, tmp_path / "runs/loader", fov=60, output="metres")
    expected = calibrate(
        members, (images, depths), tmp_path / "arrays", scenes=scenes, fov=60, output="metres"
    )
    assert actual.meta.calibration == expected.meta.calibration
    assert actual.meta.calibration.scenes == 3
