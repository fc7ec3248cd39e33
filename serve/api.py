"""The stateless HTTP API."""

import io
import json
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import flask
from pydantic import ValidationError
from werkzeug.datastructures import FileStorage

from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras.intrinsics import parse_camera
from sigmadepth.data.depth.units import Encoding
from sigmadepth.data.formats.images import open_image
from sigmadepth.data.points.measurements import MeasuredPoints, load_measurements, validate_sensor_noise
from sigmadepth.infer.files.outputs import OutputOptions, limit_size
from sigmadepth.infer.measured import apply_measurements
from sigmadepth.serve import schemas
from sigmadepth.serve.encoding import EncodedResult, encode_result
from sigmadepth.serve.openapi import build_openapi_document
from sigmadepth.serve.scheduler import Scheduler
from sigmadepth.serve.schemas import PredictQuery
from sigmadepth.serve.transfer import send_temporary_file

_IMAGE_NAME = "the image"


def create_api_blueprint(scheduler: Scheduler, model_name: str) -> flask.Blueprint:
    """Return the routes of the API. `model_name` is reported by /health."""
    blueprint = flask.Blueprint("api", __name__)
    predictor = scheduler.predictor
    document = build_openapi_document()
    health = schemas.Health(
        status="ok",
        version=version("sigmadepth"),
        model=model_name,
        unit="relative" if predictor.is_relative else "metres",
        calibrated=not predictor.is_relative and predictor.calibration.scenes != 0,
        limits=schemas.Limits(),
    )

    @blueprint.get("/health")
    def get_health() -> dict[str, Any]:
        return health.model_dump()

    @blueprint.get("/openapi.json")
    def get_openapi_document() -> dict[str, Any]:
        return document

    @blueprint.post("/v1/predict")
    def predict_depth() -> flask.Response:
        # Everything that needs no decoding is validated before the request waits for the model.
        _validate_origin()
        media_type = _negotiate_media_type()
        data, points_file = _read_body()
        query = _parse_query(media_type, has_points=points_file is not None)
        camera = parse_camera(query.fov, query.intrinsics)
        if query.interval is not None:
            predictor.calibration.get_half_width(query.interval)  # raises for an uncalibrated level
        _validate_image_header(data, query, media_type)
        outputs = OutputOptions(interval=query.interval, sigma_parts=query.sigma_parts, weights=query.weights)
        result = scheduler.predict_image(data, _IMAGE_NAME, camera, weights=query.weights)

        def encode_corrected_result() -> EncodedResult:
            measured = None if points_file is None else _load_points(points_file, result.size, query)
            return encode_result(apply_measurements(result, measured), query, outputs, media_type)

        byte_count = outputs.estimate_memory_bytes(result.size, 6 if media_type == schemas.PNG_TYPE else 1)
        body, file_name, info = scheduler.compute_output(encode_corrected_result, _IMAGE_NAME, byte_count)
        response = send_temporary_file(body, file_name, media_type)
        response.headers.update({schemas.INFO_HEADER: json.dumps(info.model_dump()), "Vary": "Accept"})
        return response

    return blueprint


def _validate_origin() -> None:
    """Refuse a cross-origin request. Browsers let any web page send a POST without a preflight request."""
    origin = flask.request.origin
    if origin is not None and urlsplit(origin).netloc != flask.request.host:
        flask.abort(403, f"requests from web pages of the origin '{origin}' are not allowed")


def _negotiate_media_type() -> str:
    accepted = flask.request.accept_mimetypes
    media_type = accepted.best_match(schemas.RESPONSE_TYPES) if accepted else schemas.NPZ_TYPE
    return media_type or flask.abort(
        406, f"Accept must allow one of {', '.join(schemas.RESPONSE_TYPES)}, but got '{accepted}'"
    )


def _read_body() -> tuple[bytes, FileStorage | None]:
    """Return the content of the image file, and the multipart file `points` if there is one."""
    request = flask.request
    if request.mimetype != "multipart/form-data":  # curl labels `--data-binary` as a form, so ignore the type
        if not (data := request.get_data(cache=False)):
            raise InputError("the body is empty; send an image file, as in: curl --data-binary @photo.jpg")
        return data, None
    if request.form:
        raise InputError(
            f"the multipart field '{next(iter(request.form))}' is not a file; "
            "send files as in `curl -F image=@photo.jpg`, and parameters in the query string"
        )
    images = [file for name, file in request.files.items(multi=True) if name != "points"]
    point_file_count = len(request.files.getlist("points"))
    if len(images) != 1 or point_file_count > 1:
        raise InputError(
            "expected one multipart file 'image' and at most one 'points', "
            f"but got {len(images)} and {point_file_count}"
        )
    points_file = request.files.get("points")
    if points_file is not None and _get_suffix(points_file) not in schemas.POINT_FILE_SUFFIXES:
        raise InputError(
            f"points: expected a file name that ends in {' or '.join(schemas.POINT_FILE_SUFFIXES)}, "
            f"but got '{points_file.filename}'"
        )
    return images[0].read(), points_file


def _get_suffix(file: FileStorage) -> str:
    return Path(file.filename or "").suffix.lower()


def _parse_query(media_type: str, *, has_points: bool) -> PredictQuery:
    arguments = flask.request.args
    for name, values in arguments.lists():
        if name not in PredictQuery.model_fields:
            raise InputError(f"unknown parameter '{name}'; expected {', '.join(PredictQuery.model_fields)}")
        if len(values) > 1:
            raise InputError(f"{name}: expected one value, but got {len(values)}")
    try:
        query = PredictQuery.model_validate(arguments.to_dict())
    except ValidationError as error:
        details = error.errors()[0]
        (name,) = map(str, details["loc"])
        cause = "expected fx,fy,cx,cy[,width,height]" if name == "intrinsics" else details["msg"]
        raise InputError(f"{name}: {cause}, but got '{arguments[name][:100]}'") from error
    is_png = media_type == schemas.PNG_TYPE
    for names, is_allowed, requirement in [
        (["map", "png_scale"], is_png, f"the header Accept: {schemas.PNG_TYPE}"),
        (["sigma_parts", "weights"], not is_png, "an archive or JSON, since a PNG holds one map"),
        (["depth_scale", "sensor_noise"], has_points, "the multipart file 'points'"),
    ]:
        for name in names:
            if not is_allowed and getattr(query, name) != PredictQuery.model_fields[name].default:
                raise InputError(f"{name}: requires {requirement}")
    if query.map in ("low", "high") and query.interval is None:
        raise InputError(f"map: '{query.map}' requires interval, such as interval=0.9")
    validate_sensor_noise(query.sensor_noise)
    return query


def _validate_image_header(data: bytes, query: PredictQuery, media_type: str) -> None:
    with open_image(io.BytesIO(data), _IMAGE_NAME) as image:
        width, height = limit_size(image.size, query.max_side or max(image.size))
    if media_type == schemas.JSON_TYPE and width * height > schemas.MAX_JSON_PIXELS:
        flask.abort(
            406,
            f"{width}×{height} is over the limit of {schemas.MAX_JSON_PIXELS:,} pixels for JSON; "
            f"set max_side, or accept {schemas.NPZ_TYPE}",
        )


def _load_points(file: FileStorage, size: tuple[int, int], query: PredictQuery) -> MeasuredPoints | None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"points{_get_suffix(file)}")
        file.save(path)
        try:
            measured = load_measurements(size, path, None, query.sensor_noise, Encoding(query.depth_scale))
        except InputError as error:
            raise InputError(str(error).replace(str(path), "points")) from error
    return measured and replace(measured, source=Path("points"))
