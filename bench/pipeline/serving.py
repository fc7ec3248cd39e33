"""The throughput of the HTTP API under concurrent clients, against that of `predict`."""

import logging
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from sigmadepth.common.startup import keep_freed_memory
from sigmadepth.data.formats.images import find_images, read_image
from sigmadepth.infer import Predictor
from sigmadepth.infer.files.jobs import predict_files
from sigmadepth.infer.files.outputs import OutputOptions
from sigmadepth.serve.server import create_server

from .common import print_table

SIZES = {"0.3": (640, 480), "12": (4032, 3024)}
# The clients run in their own process, so that they use neither the server's CPU time nor its GIL.
CLIENT_SCRIPT = """
import pathlib, sys, time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

def request_depth(path):
    connection = HTTPConnection(sys.argv[1])
    connection.request("POST", "/v1/predict", pathlib.Path(path).read_bytes())
    response = connection.getresponse()
    assert response.status == 200, response.read()
    buffer = bytearray(1 << 20)
    assert sum(iter(lambda: response.readinto(buffer), 0)) == int(response.headers["Content-Length"])
    connection.close()

start = time.perf_counter()
with ThreadPoolExecutor(int(sys.argv[2])) as clients:
    list(clients.map(request_depth, sys.argv[3:]))
print(time.perf_counter() - start)
"""


def serving(run: str, photos: Path, count: int = 32, clients: int = 16, rounds: int = 3) -> None:
    """Time `predict --no-previews` and the API, alternately, on JPEG copies of `count` photos of a directory.

    The last column is the ratio of CPU times, which excludes the clients. Any failed request is an error.
    """
    keep_freed_memory()  # as the commands do
    logging.getLogger("sigmadepth").setLevel(logging.ERROR)
    predictor = Predictor.from_pretrained(run)
    server, url = create_server(predictor, port=0)
    threading.Thread(target=server.run, daemon=True).start()

    def measure_predict(paths: list[Path]) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as output_directory:
            start_time = time.perf_counter()
            start_cpu_time = time.process_time()
            for outcome in predict_files(
                predictor, paths, Path(output_directory), OutputOptions(previews=False)
            ):
                assert outcome.error_message is None, outcome.error_message
            return time.perf_counter() - start_time, time.process_time() - start_cpu_time

    def measure_api(paths: list[Path]) -> tuple[float, float]:
        start_cpu_time = time.process_time()
        arguments = [url.split("/")[2], str(clients), *map(str, paths)]
        seconds = float(subprocess.check_output([sys.executable, "-c", CLIENT_SCRIPT, *arguments]))
        return seconds, time.process_time() - start_cpu_time

    def measure_size(size: tuple[int, int]) -> Iterator[float]:
        with tempfile.TemporaryDirectory() as directory:
            paths = []
            for index, source in enumerate(find_images([photos])[:count]):
                paths.append(Path(directory, f"{index}.jpg"))
                Image.fromarray(read_image(source)).resize(size, Image.Resampling.BILINEAR).save(
                    paths[-1], quality=92
                )
            measure_predict(paths[:2])  # warm up
            measure_api(paths[:2])
            times = [[measure_predict(paths), measure_api(paths)] for _ in range(rounds)]
        wall_times, cpu_times = np.median(times, 0).T * 1e3 / len(paths)
        yield from (*wall_times, *cpu_times, cpu_times[1] / cpu_times[0])

    print_table(
        ["Megapixels", "`predict`, ms a photo", "API, ms", "`predict`, CPU ms", "API, CPU ms", "Ratio"],
        ((title, *measure_size(size)) for title, size in SIZES.items()),
    )
