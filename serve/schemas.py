"""The API's parameters, responses and limits. They validate each request, and generate the OpenAPI document."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from sigmadepth.data.limits import MAX_PIXELS, MAX_UPLOAD_BYTES
from sigmadepth.ensemble.calibration import LEVELS

NPZ_TYPE = "application/x-npz"
BINARY_TYPE = "application/octet-stream"
PNG_TYPE = "image/png"
JSON_TYPE = "application/json"
# The first is the default.
RESPONSE_TYPES = (NPZ_TYPE, BINARY_TYPE, PNG_TYPE, JSON_TYPE)
INFO_HEADER = "Sigmadepth-Info"
POINT_FILE_SUFFIXES = (".csv", ".npy", ".png")

MAX_CONCURRENT_REQUESTS = 64
MAX_JSON_PIXELS = 2_100_000

_NUMBER_PATTERN = r"-?[0-9]{1,9}(\.[0-9]{0,20})?"


class PredictQuery(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    fov: float | None = Field(
        None,
        description="The horizontal field of view in degrees, which sets the metric scale. "
        "The default is the image's EXIF focal length.",
        examples=[65],
    )
    # Only numbers are accepted, since `parse_camera` would read any other text as a path on the server.
    intrinsics: str | None = Field(
        None,
        pattern=rf"^{_NUMBER_PATTERN}(, ?{_NUMBER_PATTERN}){{3}}((, ?[0-9]{{1,9}}){{2}})?$",
        description="Instead of fov: fx,fy,cx,cy in pixels, optionally followed by the calibrated width,height.",
        examples=["525,525,319.5,239.5,640,480"],
    )
    interval: float | None = Field(
        None,
        gt=0,
        le=LEVELS[-1],
        description="Add the maps low and high, the ends of the calibrated interval of this probability.",
        examples=[0.9],
    )
    sigma_parts: bool = Field(
        False, description="Add the maps shape_sigma, noise_sigma and disagreement_sigma.", examples=[True]
    )
    weights: bool = Field(False, description="Add weights [members, height, width].", examples=[True])
    max_side: int | None = Field(
        None,
        ge=1,
        le=MAX_PIXELS,
        description="Resize the maps so that neither side exceeds this. By default, they have the image's size.",
        examples=[640],
    )
    map: Literal["depth", "sigma", "low", "high"] = Field(
        "depth", description="The map that a PNG holds.", examples=["sigma"]
    )
    png_scale: float | None = Field(
        None,
        gt=0,
        description="A PNG's units per metre. The default is 1000; relative depth is scaled to fill 16 bits.",
        examples=[256],
    )
    depth_scale: float | None = Field(
        None, gt=0, description="The units per metre of the part points, such as 1000.", examples=[1000]
    )
    sensor_noise: float | None = Field(
        None,
        description="The standard deviation of the part points, as a fraction of depth. The default is 0.01.",
        examples=[0.05],
    )


class PointCounts(BaseModel):
    given: int
    used: int
    rejected: int = Field(
        description="The measurements that do not fit the image and the other measurements."
    )
    warning: str | None


class PredictionInfo(BaseModel):
    """The metadata of a prediction."""

    unit: Literal["metres", "relative"] = Field(description="Relative depth compares only within one image.")
    calibrated: bool = Field(description="Whether sigma was fitted to measured depth.")
    scale_sigma: float | None = Field(description="The relative standard deviation of the image's scale.")
    shape_calibrated: bool = Field(description="Whether scale_sigma and shape_sigma were fitted too.")
    fov: float | None = Field(description="The horizontal field of view in degrees.")
    fov_source: Literal["argument", "exif", "assumed"]
    fov_sets_scale: bool = Field(description="False if the model cannot use the field of view.")
    unknown_lens: bool = Field(description="The lens cannot be related to the model's, so sigma is larger.")
    height: int = Field(description="The upright image's height in pixels.")
    width: int
    members: list[str] = Field(description="The members' names, in the order of weights.")
    ood_score: float | None = Field(description="Null if the model has no detector.")
    unfamiliar: bool | None = Field(description="The image is unlike the training images: trust it less.")
    valid_fraction: float = Field(description="The fraction of pixels that are neither transparent nor bars.")
    points: PointCounts | None = Field(description="Null if the request has no measured points.")
    png_scale: float | None = Field(None, description="In a PNG response, divide its values by this.")


type Map = list[list[float | None]]


class JsonPrediction(PredictionInfo):
    """The metadata, and the maps as lists of rows. A pixel that shows no scene is null."""

    model_config = ConfigDict(extra="forbid")

    depth: Map = Field([], description="Metres along the optical axis. Absent if the unit is relative.")
    sigma: Map = Field([], description="One standard deviation of depth, in metres.")
    relative: Map = Field([], description="Replaces depth if the unit is relative. Larger is farther.")
    relative_sigma: Map = []
    low: Map = []
    high: Map = []
    shape_sigma: Map = []
    noise_sigma: Map = []
    disagreement_sigma: Map = []
    relative_noise_sigma: Map = []
    relative_disagreement_sigma: Map = []
    weights: list[Map] = []


class Limits(BaseModel):
    max_body_bytes: int = MAX_UPLOAD_BYTES
    max_image_pixels: int = MAX_PIXELS
    max_json_pixels: int = MAX_JSON_PIXELS
    max_concurrent_requests: int = MAX_CONCURRENT_REQUESTS


class Health(BaseModel):
    status: Literal["ok"]
    version: str = Field(description="The version of sigmadepth.")
    model: str
    unit: Literal["metres", "relative"]
    calibrated: bool
    limits: Limits


class Error(BaseModel):
    error: str = Field(description="The cause, in English.")
