import io
from fractions import Fraction
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from sigmadepth.common.errors import InputError
from sigmadepth.data.formats.video import Video, write_video
from sigmadepth.infer import Predictor

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def predictor():
    return Predictor.from_pretrained(FIXTURES / "format3_lens/run", "cpu", precision="float32")


@pytest.fixture(scope="module")
def frames():
    return np.random.default_rng(0).integers(30, 256, (5, 24, 32, 3), np.uint8)


def assert_same_depths(results, expected):
    for result, expected_result in zip(results, expected, strict=True):
        np.testing.assert_allclose(result.depth, expected_result.depth, rtol=1e-4)


def test_video_keeps_source_indices_and_variable_timestamps(predictor, frames, tmp_path):
    pytest.importorskip("av")
    path = tmp_path / "walk.mp4"
    write_video(path, frames, Fraction(10), [0, 0.1, 0.2, 1.0, 1.5])
    results = list(predictor.stream(path, every=2, fov=50))
    assert [result.frame_index for result in results] == [0, 2, 4]
    assert [result.timestamp for result in results] == pytest.approx([0, 0.2, 1.5])
    assert {(result.source, result.fov_source) for result in results} == {(path, "argument")}
    assert_same_depths(results, predictor([frame.pixels for frame in Video(path, 2)], fov=50))
    with pytest.raises(InputError, match=r"is a video.*predictor\.stream"):
        predictor(str(path))


def test_directory_is_read_in_natural_order(predictor, frames, tmp_path):
    for number, frame in enumerate(frames, 8):
        Image.fromarray(frame).save(tmp_path / f"{number}.png")
    results = list(predictor.stream(tmp_path, every=2))
    labels = [(result.source.name, result.frame_index, result.timestamp) for result in results]
    assert labels == [("8.png", 0, None), ("10.png", 2, None), ("12.png", 4, None)]
    assert_same_depths(results, predictor(frames[::2]))


def test_generator_may_reuse_its_buffer(predictor, frames):
    def fill_buffer():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[:] = frame
            yield buffer

    file = io.BytesIO()
    first, *others = map(Image.fromarray, frames)
    first.save(file, "TIFF", save_all=True, append_images=others)
    expected = predictor(frames)
    assert_same_depths(predictor.stream(fill_buffer()), expected)
    assert_same_depths(predictor.stream(ImageSequence.Iterator(Image.open(file))), expected)


def test_batches_of_a_data_loader_are_split_into_frames(predictor, frames):
    loader = torch.utils.data.DataLoader(torch.tensor(frames).permute(0, 3, 1, 2) / 255, batch_size=2)
    results = list(predictor.stream(loader, every=3))
    assert [result.frame_index for result in results] == [0, 3]
    assert_same_depths(results, predictor(frames[::3]))


def test_endless_source_is_read_a_bounded_distance_ahead(predictor, frames):
    counter = count()
    results = predictor.stream(frames[0] for _ in counter)
    assert [result.frame_index for result in islice(results, 3)] == [0, 1, 2]
    results.close()
    assert next(counter) <= 4 + 2 * predictor.max_pending_count + predictor.batch_size


def test_invalid_arguments_are_refused_before_iteration(predictor, frames, tmp_path):
    for source, every, message in [
        (frames, 0, "every"),
        (frames, 1.5, "every"),
        (frames[0], 1, "single image"),
        (b"\xff\xd8", 1, "single image"),
        (3, 1, "one int"),
        (tmp_path, 1, "holds no images"),
        (tmp_path / "missing.png", 1, "no such file"),
    ]:
        with pytest.raises(InputError, match=message):
            predictor.stream(source, every)
    with pytest.raises(InputError, match=r"Frame 1: .*damaged"):
        list(predictor.stream([frames[0], b"text"]))


def test_bytes_file_objects_and_tensors_match_arrays(predictor, frames):
    file = io.BytesIO()
    Image.fromarray(frames[0]).save(file, "PNG")
    tensor = (torch.tensor(frames[0]).permute(2, 0, 1) / 255).requires_grad_()
    inputs = [file, file.getvalue(), bytearray(file.getvalue()), tensor]
    expected = predictor(frames[0], fov=50)
    assert_same_depths([predictor(image, fov=50) for image in inputs], [expected] * len(inputs))
    assert_same_depths(predictor(tensor[None], fov=50), [expected])
    with pytest.raises(InputError, match="text mode"):
        predictor(io.StringIO("text"))
