"""The latency of the web page's server, for several photo sizes."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from sigmadepth.common.startup import keep_freed_memory
from sigmadepth.data.formats.images import read_image
from sigmadepth.infer import Predictor
from sigmadepth.serve.downloads import ARCHIVE_SUFFIX
from sigmadepth.serve.server import create_app

from .common import measure_median_seconds, print_table

SIZES = {"0.3 megapixels": (640, 480), "3 megapixels": (2016, 1512), "12 megapixels": (4032, 3024)}


def page(run: str, photo: Path) -> None:
    """Measure the milliseconds of each request that the page makes, without the network and the browser."""
    keep_freed_memory()  # as the command does
    client = create_app(Predictor.from_pretrained(run)).test_client()
    image = Image.fromarray(read_image(photo))

    def send_put(route: str, **content: Any) -> Any:
        with client.put(route, buffered=True, **content) as response:
            assert response.status_code == 200, response.text
            return response.get_json(silent=True)

    def measure_milliseconds(route: str, **content: Any) -> float:
        return 1e3 * measure_median_seconds(lambda: send_put(route, **content), 3, 1)

    def measure_requests(size: tuple[int, int]) -> Iterator[float]:
        image.resize(size).save(file := io.BytesIO(), "JPEG", quality=92)
        yield measure_milliseconds("/predict", data=file.getvalue())
        photo_route = f"/photos/{send_put('/predict', data=file.getvalue())['key']}"
        yield measure_milliseconds(f"{photo_route}/maps", json={})
        columns = itertools.count(100)  # a new point each time, since the server caches corrected results

        def add_point() -> None:
            send_put(
                f"{photo_route}/maps", json={"points": [{"x": next(columns), "y": 100, "distance": "2.5"}]}
            )

        yield 1e3 * measure_median_seconds(add_point, 3, 1)
        yield measure_milliseconds(f"{photo_route}/pixels/100/100", json={})
        yield measure_milliseconds(f"{photo_route}/files/depth.npy", json={})
        yield measure_milliseconds(f"{photo_route}/files/{ARCHIVE_SUFFIX}", json={"fov": 60})

    print_table(
        [
            "Photo",
            "Predicting",
            "Drawing the maps",
            "With a point",
            "A pixel's values",
            "The depth's file",
            "All files, with a cloud",
        ],
        ((title, *measure_requests(size)) for title, size in SIZES.items()),
    )
