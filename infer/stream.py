"""The pipeline from inputs to results, which lists, files, videos and the server all use."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import closing
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from sigmadepth.common.errors import InputError
from sigmadepth.common.resources import wrap_memory_errors
from sigmadepth.common.threads import (
    DEFAULT_WORKER_COUNT,
    choose_worker_count,
    consume_in_threads,
    map_in_threads,
)
from sigmadepth.data.points.measurements import MeasuredPoints
from sigmadepth.infer.inputs import PreparedImage
from sigmadepth.infer.measured import apply_measurements
from sigmadepth.infer.result import Result

if TYPE_CHECKING:
    from sigmadepth.infer.predictor import Predictor

# The maximum pixel count of a batch of photos that are retained at full resolution.
_MAX_BATCH_PIXELS = 16_000_000


class _Task[Output](NamedTuple):
    """The remaining work for one item, and the memory that it needs."""

    run: Callable[[], Output]
    byte_count: int = 0


def stream_results[Item, Output](
    predictor: Predictor,
    items: Iterable[Item],
    read: Callable[[Item], PreparedImage],
    finish: Callable[[Item, Result], Output],
    *,
    on_error: Callable[[Item, InputError], Output] | None = None,
    weights: bool = True,
    read_bytes: Callable[[Item], int] = lambda _: 0,
    finish_bytes: Callable[[tuple[int, int]], int] = lambda _: 0,
    items_hold_pixels: bool = False,
    overlap: bool = True,
) -> Generator[Output, None, None]:
    """Yield `finish(item, result)` for each item, in order. Only the model runs in the calling thread.

    Args:
        predictor: The model to run.
        items: The inputs, of any type that `read` accepts.
        read: Decodes an item with `predictor.prepare_image`, and attaches its camera and measurements.
        finish: Converts an item and its result to an output, in a worker thread.
        on_error: Returns the output of an item that raises an `InputError` or runs out of memory. That output
            may precede those of earlier items. Without `on_error`, the first error ends the stream.
        weights: Whether the results need the members' weights.
        read_bytes, finish_bytes: The memory that `read` needs for an item, and `finish` for a photo's size.
        items_hold_pixels: Each item is a decoded image, which limits the batch size.
        overlap: Run the model while earlier items are finished. If False, it waits after each batch.
    """
    workers = choose_worker_count(len(items)) if isinstance(items, Sized) else DEFAULT_WORKER_COUNT

    def isolate_errors[Value](item: Item, step: Callable[[], Value]) -> Value | _Task[Output]:
        """Return the value of `step`, or the task that reports its error."""
        if on_error is None:
            return step()
        try:
            with wrap_memory_errors(item):
                return step()
        except InputError as error:
            output = on_error(item, error)  # drop the error, since its traceback references tensors
            return _Task(lambda: output)

    def read_item(item: Item) -> tuple[Item, PreparedImage] | _Task[Output]:
        return isolate_errors(item, lambda: (item, read(item)))

    def start_batches(
        inputs: Iterable[tuple[Item, PreparedImage] | _Task[Output]],
    ) -> Iterator[list[_Task[Output]]]:
        """Start each batch of consecutive items whose inputs have one size."""
        batch: list[tuple[Item, PreparedImage]] = []
        for entry in inputs:
            if isinstance(entry, _Task):
                yield [entry]
                continue
            if batch and entry[1].resized.shape != batch[0][1].resized.shape:
                yield start_batch(batch)
                batch = []
            batch.append(entry)
            retained_sizes = [image.size for _, image in batch if items_hold_pixels or image.photo]
            if len(batch) >= predictor.batch_size or sum(map(math.prod, retained_sizes)) >= _MAX_BATCH_PIXELS:
                yield start_batch(batch)
                batch = []
        if batch:
            yield start_batch(batch)

    def start_batch(batch: list[tuple[Item, PreparedImage]]) -> list[_Task[Output]]:
        images = [image for _, image in batch]
        result_getters = isolate_errors(batch[0][0], lambda: predictor.submit_batch(images, weights=weights))
        if not isinstance(result_getters, _Task):
            return [
                _Task(partial(finish_item, item, image.measured, get_result), finish_bytes(image.size))
                for (item, image), get_result in zip(batch, result_getters, strict=True)
            ]
        if len(batch) == 1:
            return [result_getters]
        # The batch was too large, or a member has no prediction for one of its photos.
        return [task for entry in batch for task in start_batch([entry])]

    def finish_item(item: Item, measured: MeasuredPoints | None, get_result: Callable[[], Result]) -> Output:
        output = isolate_errors(item, lambda: finish(item, apply_measurements(get_result(), measured)))
        return output.run() if isinstance(output, _Task) else output

    with closing(
        map_in_threads(read_item, items, predictor.max_pending_count, read_bytes, workers)
    ) as inputs:
        batches = start_batches(inputs)
        for tasks in [chain.from_iterable(batches)] if overlap else batches:
            yield from consume_in_threads(
                lambda task: task.run(),
                tasks,
                predictor.max_pending_count,
                lambda task: task.byte_count,
                workers,
            )
