"""The routes of the web page. They use PUT, which browsers block cross-origin, to prevent CSRF."""

from pathlib import Path
from typing import Any

import flask
from pydantic import ValidationError

from sigmadepth.data.limits import MAX_UPLOAD_BYTES
from sigmadepth.infer.result import Result
from sigmadepth.serve.downloads import (
    ARCHIVE_SUFFIX,
    build_download_files,
    estimate_file_bytes,
    open_download,
)
from sigmadepth.serve.responses import serialise_maps, serialise_photo, serialise_pixel, serialise_points
from sigmadepth.serve.scheduler import Scheduler
from sigmadepth.serve.transfer import send_temporary_file
from sigmadepth.serve.uploads import Edits, InsufficientPointsError, Upload, UploadStore

_STATIC_DIRECTORY = Path(__file__).parent
_STATIC_FILES = {"/": "page.html"} | {
    f"/{name}": name for name in ("page.css", "page.js", "show.js", "drop.js")
}
# The peak memory for each pixel of a photo, while a full-resolution map and while a point cloud is computed.
_MAP_BYTES_PER_PIXEL = 8
_DOWNLOAD_BYTES_PER_PIXEL = 40


def create_page_blueprint(scheduler: Scheduler, model_description: dict[str, Any]) -> flask.Blueprint:
    """Return the routes of the page. `model_description` is the result of `describe_model`."""
    blueprint = flask.Blueprint("page", __name__)
    store = UploadStore(scheduler)

    for route, name in _STATIC_FILES.items():
        blueprint.add_url_rule(
            route, name.replace(".", "_"), lambda name=name: flask.send_file(_STATIC_DIRECTORY / name)
        )

    def get_upload_and_edits(key: str) -> tuple[Upload, Edits]:
        # The client uploads the photo again on status 410.
        upload = store.get_upload(key) or flask.abort(410, "The photo is no longer kept.")
        return upload, Edits.model_validate_json(flask.request.get_data())

    def count_pixels(result: Result) -> int:
        return result.size[0] * result.size[1]

    @blueprint.get("/about")
    def get_about() -> dict[str, Any]:
        return model_description | {"upload_bytes": MAX_UPLOAD_BYTES}

    @blueprint.put("/predict")
    def upload_photo() -> dict[str, Any]:
        upload = Upload(flask.request.args.get("name", "the photo"), flask.request.get_data())
        result = store.add_upload(upload)
        return scheduler.compute_output(lambda: serialise_photo(result), upload.name, 0) | {"key": upload.key}

    @blueprint.put("/photos/<key>/maps")
    def compute_maps(key: str) -> dict[str, Any]:
        upload, edits = get_upload_and_edits(key)
        uncorrected = store.get_result(upload, Edits(fov=edits.fov))
        result = store.get_result(upload, edits)

        def serialise_result() -> dict[str, Any]:
            files = [
                [suffix, file.description, estimate_file_bytes(suffix, result)]
                for suffix, file in build_download_files(upload, result).items()
            ]
            return (
                serialise_maps(result, uncorrected)
                | serialise_points(result)
                | {"stem": upload.stem, "files": files}
            )

        return scheduler.compute_output(
            serialise_result, upload.name, _MAP_BYTES_PER_PIXEL * count_pixels(result)
        )

    @blueprint.put("/photos/<key>/pixels/<int:x>/<int:y>")
    def read_pixel(key: str, x: int, y: int) -> dict[str, Any]:
        upload, edits = get_upload_and_edits(key)
        result = store.get_result(upload, edits)
        if y >= result.size[0] or x >= result.size[1]:
            flask.abort(404, f"The pixel {x}, {y} lies outside the photo.")
        return scheduler.compute_output(
            lambda: serialise_pixel(result, x, y), upload.name, _MAP_BYTES_PER_PIXEL * count_pixels(result)
        )

    @blueprint.put("/photos/<key>/files/<suffix>")
    def download_file(key: str, suffix: str) -> flask.Response:
        upload, edits = get_upload_and_edits(key)
        result = store.get_result(upload, edits)
        files = build_download_files(upload, result)
        if suffix not in (*files, ARCHIVE_SUFFIX):
            flask.abort(404, "This result has no such file.")
        file = scheduler.compute_output(
            lambda: open_download(files, upload.stem, suffix),
            upload.name,
            _DOWNLOAD_BYTES_PER_PIXEL * count_pixels(result),
        )
        return send_temporary_file(file, f"{upload.stem}_{suffix}")

    @blueprint.errorhandler(InsufficientPointsError)
    def handle_insufficient_points(error: InsufficientPointsError) -> tuple[dict[str, str], int]:
        return {"error": str(error)}, 422

    @blueprint.errorhandler(ValidationError)
    def handle_validation_error(error: ValidationError) -> tuple[dict[str, str], int]:
        return {"error": f"The points cannot be read: {error.errors()[0]['msg']}"}, 400

    return blueprint
