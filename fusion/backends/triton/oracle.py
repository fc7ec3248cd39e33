# mypy: allow-untyped-defs
import triton
import triton.language as tl

from ... import constants
from .pixels import INFINITY, load_stack, load_target, locate_block, store

NO_MEMBER = tl.constexpr(constants.NO_MEMBER)


@triton.jit
def find_closest_member(depths, target, payloads):
    """Return the index of the member closest to the target, and its payload."""
    min_distance = tl.full(target.shape, INFINITY, tl.float32)
    index = tl.zeros(target.shape, tl.int32)
    payload = payloads[0]
    for k in tl.static_range(len(depths)):
        distance = tl.abs(depths[k] - target)
        is_closer = distance < min_distance
        min_distance = tl.where(is_closer, distance, min_distance)
        index = tl.where(is_closer, k, index)
        payload = tl.where(is_closer, payloads[k], payload)
    return index, payload


@triton.jit
def oracle_argmin(
    targets, mask, depths, out_index, geometry, MEMBER_COUNT: tl.constexpr, BLOCK: tl.constexpr
):
    location = locate_block(geometry, BLOCK)
    d = load_stack(depths, location, MEMBER_COUNT)
    target, valid = load_target(targets, mask, location)
    index, _ = find_closest_member(d, target, d)
    store(out_index, location, tl.where(valid, index, NO_MEMBER))
