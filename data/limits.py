"""Input size limits. A larger input is rejected before it is decoded."""

from sigmadepth.common.errors import InputError

MAX_PIXELS = 120_000_000
MAX_PAIRS = 2_000_000
MAX_LIST_BYTES = 400 * 2**20
MAX_UPLOAD_BYTES = 64 * 2**20


def validate_size(name: object, height: int, width: int) -> None:
    if height < 1 or width < 1:
        raise InputError(f"{name}: has no pixels ({width}×{height})")
    if height * width > MAX_PIXELS:
        raise InputError(f"{name}: {width}×{height} is over the limit of {MAX_PIXELS // 10**6} megapixels")
