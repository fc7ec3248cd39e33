import numpy as np
import pytest

from sigmadepth.common.errors import InputError
from sigmadepth.infer import stream
from sigmadepth.infer.stream import stream_results


@pytest.fixture
def batch_sizes(stub_predictor, monkeypatch):
    """Record the size of each batch. A batch that contains an image of value 5 raises `InputError`."""
    sizes = []
    submit_original = stub_predictor.submit_batch

    def record_batch(batch, weights):
        sizes.append(len(batch))
        if any(image.resized[0, 0, 0] == 5 for image in batch):
            raise InputError("start")
        return submit_original(batch)

    monkeypatch.setattr(stub_predictor, "submit_batch", record_batch)
    return sizes


def run_stream(stub_predictor, values, **options):
    """Stream one 4×4 image for each value. Reading fails for 1, and finishing for 7."""

    def read_image(value):
        if value == 1:
            raise InputError("read")
        return stub_predictor.prepare_image(np.full((4, 4, 3), value, np.uint8))

    def finish_result(value, result):
        if value == 7:
            raise InputError("finish")
        return value, int(result.photo[0, 0, 0])

    return list(stream_results(stub_predictor, values, read_image, finish_result, **options))


@pytest.mark.parametrize("overlap", [False, True])
def test_error_in_any_step_affects_only_its_item(stub_predictor, batch_sizes, overlap):
    outputs = run_stream(
        stub_predictor, range(10), overlap=overlap, on_error=lambda value, error: (value, str(error))
    )
    errors = {1: "read", 5: "start", 7: "finish"}
    assert sorted(outputs) == [(value, errors.get(value, value)) for value in range(10)]
    assert batch_sizes == [4, 4, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("value", "step", "expected"), [(1, "read", []), (5, "start", [3]), (7, "finish", [3])]
)
def test_error_without_handler_is_raised_without_retry(stub_predictor, batch_sizes, value, step, expected):
    with pytest.raises(InputError, match=step):
        run_stream(stub_predictor, [0, value, 2])
    assert batch_sizes == expected


@pytest.mark.parametrize(("items_hold_pixels", "expected"), [(False, [4]), (True, [2, 2])])
def test_decoded_items_limit_the_batch_size(
    stub_predictor, batch_sizes, monkeypatch, items_hold_pixels, expected
):
    monkeypatch.setattr(stream, "_MAX_BATCH_PIXELS", 32)
    outputs = run_stream(stub_predictor, iter([0, 2, 4, 6]), items_hold_pixels=items_hold_pixels)
    assert outputs == [(0, 0), (2, 2), (4, 4), (6, 6)]
    assert batch_sizes == expected
