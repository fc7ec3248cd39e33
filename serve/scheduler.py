"""Shares one model among concurrent requests: it batches their images, and bounds their memory."""

import io
import operator
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from sigmadepth.common.resources import wrap_memory_errors
from sigmadepth.common.threads import DEFAULT_WORKER_COUNT, MAX_PENDING_BYTES, map_in_threads
from sigmadepth.data.cameras.intrinsics import Camera
from sigmadepth.data.formats.images import open_image
from sigmadepth.infer.inputs import PreparedImage, read_camera
from sigmadepth.infer.predictor import Predictor
from sigmadepth.infer.result import Result
from sigmadepth.infer.stream import stream_results

_DECODING_BYTES_PER_PIXEL = 10


class MemoryBudget:
    """Admits at most `max_task_count` tasks and `MAX_PENDING_BYTES`. A larger task runs alone."""

    def __init__(self, max_task_count: int) -> None:
        self._min_task_bytes = MAX_PENDING_BYTES // max_task_count
        self._free_bytes = MAX_PENDING_BYTES
        self._condition = threading.Condition()
        # Held while a task waits, so that smaller tasks cannot starve it.
        self._admission_lock = threading.Lock()

    @contextmanager
    def reserve(self, byte_count: int) -> Iterator[None]:
        byte_count = min(max(byte_count, self._min_task_bytes), MAX_PENDING_BYTES)
        with self._admission_lock, self._condition:
            self._condition.wait_for(lambda: self._free_bytes >= byte_count)
            self._free_bytes -= byte_count
        try:
            yield
        finally:
            with self._condition:
                self._free_bytes += byte_count
                self._condition.notify()


@dataclass(eq=False)
class _Job:
    name: str
    image: PreparedImage
    needs_weights: bool
    future: Future[Result] = field(default_factory=Future)

    def __str__(self) -> str:
        return self.name


class Scheduler:
    """Runs `predictor` in one thread, while other threads decode images and encode results.

    A request never waits for a batch to fill. A batch consists of the requests that arrived during the previous one.
    """

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self._model_thread = ThreadPoolExecutor(1, "model")
        self._pending_jobs: list[_Job] = []
        self._lock = threading.Lock()
        self._input_budget = MemoryBudget(predictor.max_pending_count)
        self._output_budget = MemoryBudget(max(2, DEFAULT_WORKER_COUNT))

    def predict_image(self, data: bytes, name: str, camera: Camera | None, *, weights: bool) -> Result:
        """Decode an image, and block until its batch is complete. This is thread-safe.

        Args:
            data: The content of an image file.
            name: The image's name in error messages.
            camera: The image's camera, or None for that of its EXIF tags.
            weights: Whether the result needs the members' weights.
        """

        def prepare_image() -> PreparedImage:
            return self.predictor.prepare_image(data, name=name).with_camera(
                camera and read_camera(data, camera)
            )

        with self._input_budget.reserve(self._estimate_decoding_bytes(data, name)), wrap_memory_errors(name):
            job = _Job(name, _call_in_worker(prepare_image), weights)
            with self._lock:
                self._pending_jobs.append(job)
            self._model_thread.submit(self._run_next_batch)
            return job.future.result()

    def compute_output[Output](self, function: Callable[[], Output], name: str, byte_count: int) -> Output:
        """Return `function()` for the image `name`, as soon as `byte_count` bytes are free. This is thread-safe."""
        with self._output_budget.reserve(byte_count), wrap_memory_errors(name):
            return _call_in_worker(function)

    def _estimate_decoding_bytes(self, data: bytes, name: str) -> int:
        with open_image(io.BytesIO(data), name) as image:
            image.draft(None, (self.predictor.min_decode_side,) * 2)  # a JPEG is decoded at a reduced size
            return _DECODING_BYTES_PER_PIXEL * image.height * image.width

    def _run_next_batch(self) -> None:
        """Run the oldest job, with later jobs of the same input shape. An earlier call may have run them all."""
        with self._lock:
            jobs = self._pending_jobs
            batch = [job for job in jobs if job.image.resized.shape == jobs[0].image.resized.shape]
            del batch[self.predictor.batch_size :]
            self._pending_jobs = [job for job in jobs if job not in batch]
        if batch:
            self._run_batch(batch)

    def _run_batch(self, batch: list[_Job]) -> None:
        outcomes: Iterator[tuple[_Job, Result | Exception]] = stream_results(
            self.predictor,
            batch,
            lambda job: job.image,
            lambda job, result: (job, result),
            on_error=lambda job, error: (job, error),
            weights=any(job.needs_weights for job in batch),
        )
        try:
            for job, outcome in outcomes:
                if isinstance(outcome, Exception):
                    job.future.set_exception(outcome)
                else:
                    job.future.set_result(outcome)
        except Exception as error:  # the stream isolates only an `InputError`
            if len(batch) == 1:
                batch[0].future.set_exception(error)
        for job in batch:
            if not job.future.done():
                self._run_batch([job])


def _call_in_worker[Output](function: Callable[[], Output]) -> Output:
    """Return `function()` from a worker thread, whose torch operations do not compete with the model's threads."""
    outputs: list[Output] = list(map_in_threads(operator.call, [function], workers=1))
    return outputs[0]
