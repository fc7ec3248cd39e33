"""Builds the API's OpenAPI 3.1 document from its schemas."""

from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from sigmadepth.data.limits import MAX_PIXELS, MAX_UPLOAD_BYTES
from sigmadepth.serve import schemas

_REFERENCE_TEMPLATE = "#/components/schemas/{model}"
_BINARY_SCHEMA = {"type": "string", "format": "binary"}
_ERROR_DESCRIPTIONS = {
    "400": f"A parameter or the image is invalid, or the image has over {MAX_PIXELS:,} pixels.",
    "403": "A web page of another origin sent the request.",
    "406": f"Accept names no supported type, or JSON maps would have over {schemas.MAX_JSON_PIXELS:,} pixels.",
    "413": f"The body has over {MAX_UPLOAD_BYTES:,} bytes.",
    "500": "The model failed for this image.",
    "503": f"{schemas.MAX_CONCURRENT_REQUESTS} requests are already in progress. Retry after Retry-After seconds.",
}


def build_openapi_document() -> dict[str, Any]:
    models = (schemas.PredictionInfo, schemas.JsonPrediction, schemas.Health, schemas.Error)
    _, definitions = models_json_schema(
        [(model, "serialization") for model in models], ref_template=_REFERENCE_TEMPLATE
    )
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "sigmadepth",
            "version": version("sigmadepth"),
            "description": "Monocular depth with calibrated uncertainty. The API is stateless and has no login.",
        },
        "paths": {
            "/v1/predict": {"post": _describe_predict_operation()},
            "/health": {
                "get": {
                    "operationId": "getHealth",
                    "summary": "Describe the loaded model and the limits, without waiting for predictions.",
                    "responses": {
                        "200": {
                            "description": "The server is ready.",
                            "content": _describe_json(schemas.Health),
                        }
                    },
                }
            },
            "/openapi.json": {
                "get": {
                    "operationId": "getOpenApiDocument",
                    "responses": {
                        "200": {"description": "This document.", "content": {schemas.JSON_TYPE: {}}}
                    },
                }
            },
        },
        "components": {"schemas": definitions["$defs"]},
    }


def _describe_json(model: type[BaseModel]) -> dict[str, Any]:
    return {schemas.JSON_TYPE: {"schema": {"$ref": _REFERENCE_TEMPLATE.format(model=model.__name__)}}}


def _describe_parameter(name: str, field: dict[str, Any]) -> dict[str, Any]:
    # A query string has no null, so an optional parameter has only its non-null schema.
    schema = field["anyOf"][0] if "anyOf" in field else field
    return {
        "name": name,
        "in": "query",
        "description": field["description"],
        "example": field["examples"][0],
        "schema": {
            key: value for key, value in schema.items() if key not in ("title", "description", "examples")
        },
    }


def _describe_predict_operation() -> dict[str, Any]:
    fields = schemas.PredictQuery.model_json_schema()["properties"]
    points_description = (
        "Measured distances that correct the depth: a CSV of x,y,metres, or a sparse or coarse depth map. "
        f"Its file name must end in {' or '.join(schemas.POINT_FILE_SUFFIXES)}."
    )
    form_schema = {
        "type": "object",
        "required": ["image"],
        "properties": {
            "image": _BINARY_SCHEMA,
            "points": _BINARY_SCHEMA | {"description": points_description},
        },
    }
    npz_description = (
        "A NumPy archive of float32 maps, named as in JsonPrediction, with NaN where the image shows no scene. "
        "Its array info is PredictionInfo as JSON text."
    )
    png_description = "One map as 16-bit grey, with 0 where the image shows no scene. Divide by png_scale."
    success = {
        "description": "The prediction, in the type that the Accept header prefers. The default is the archive.",
        "headers": {
            schemas.INFO_HEADER: {"required": True, "content": _describe_json(schemas.PredictionInfo)}
        },
        "content": {
            schemas.NPZ_TYPE: {"schema": _BINARY_SCHEMA | {"description": npz_description}},
            schemas.BINARY_TYPE: {"schema": _BINARY_SCHEMA | {"description": "The same archive."}},
            schemas.PNG_TYPE: {"schema": _BINARY_SCHEMA | {"description": png_description}},
            **_describe_json(schemas.JsonPrediction),
        },
    }
    errors = {
        status: {"description": description, "content": _describe_json(schemas.Error)}
        for status, description in _ERROR_DESCRIPTIONS.items()
    }
    return {
        "operationId": "predict",
        "summary": "Predict depth and its uncertainty for one image.",
        "parameters": [_describe_parameter(name, field) for name, field in fields.items()],
        "requestBody": {
            "required": True,
            "description": "An image file under any Content-Type, or a multipart form.",
            "content": {
                "image/*": {"schema": _BINARY_SCHEMA},
                schemas.BINARY_TYPE: {"schema": _BINARY_SCHEMA},
                "multipart/form-data": {"schema": form_schema},
            },
        },
        "responses": {"200": success, **errors},
    }
