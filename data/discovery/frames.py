"""Match the frames of two series of files by the frame numbers or the timestamps in their names."""

import re
from calendar import timegm

import numpy as np

MAX_SECONDS_APART = 0.02  # as in the TUM RGB-D benchmark: a little over half a frame at 30 Hz
_DATE = r"20\d\d[-_]?(?:0[1-9]|1[0-2])[-_]?\d\d[-_Tt ]\d\d[-_:.]?\d\d[-_:.]?\d\d[-_.]?\d{1,9}"
# A date and time, ROS's seconds and nanoseconds, or a plain number.
NUMBER = re.compile(rf"{_DATE}|1\d{{9}}[-_]\d{{1,9}}(?!\d|\.\d)|\d+(?:\.\d+)?")

type Frames = list[tuple[str, ...]]  # the numbers in each file's name


def strip_padding(name: str) -> str:
    """Remove the leading zeros of each integer, so that frame 007 equals frame 7."""
    return re.sub(r"(?<!\d)(?<!\d\.)0+(?=\d)", "", name)


def match_frames(
    first: Frames, second: Frames, max_seconds_apart: float | None = None, clock_rate: float | None = None
) -> list[tuple[int, int]]:
    """Return the indices of the frames that match, or an empty list if the two series are unsynchronised.

    `max_seconds_apart` declares a published data set, in which any frame may lack its depth: each frame of
    `first` takes the nearest within that tolerance. `clock_rate` declares integers to be ticks of a clock.
    """
    indices = {strip_padding(" ".join(frame)): index for index, frame in enumerate(second)}
    keys = enumerate(strip_padding(" ".join(frame)) for frame in first)
    matches = [(index, indices.pop(key)) for index, key in keys if key in indices]
    if len(matches) == len(first) == len(second):
        return matches
    first_times, second_times = (parse_timestamps(frames, clock_rate) for frames in (first, second))
    if first_times is None or second_times is None:
        subset, full = sorted((first, second), key=len)
        is_subset = len(matches) == len(subset) and _is_subsampled(subset, full)
        return matches if is_subset or max_seconds_apart is not None else []
    nearest = _find_nearest(second_times, first_times)
    offsets = abs(second_times[nearest] - first_times)
    if max_seconds_apart is not None:
        return [(index, nearest[index]) for index in np.flatnonzero(offsets <= max_seconds_apart).tolist()]
    periods = [np.median(np.diff(np.sort(times))) for times in (first_times, second_times) if len(times) > 1]
    is_match = offsets <= min([MAX_SECONDS_APART, *(0.51 * period for period in periods)])
    is_match &= _find_nearest(first_times, second_times)[nearest] == np.arange(len(first))
    for column in range(len(first[0]) if len(first[0]) == len(second[0]) else 0):
        # A number that repeats identifies a camera or a take, as in cam0_<timestamp>.
        if len({frame[column] for frame in first}) < len(first):
            is_match &= [first[index][column] == second[other][column] for index, other in enumerate(nearest)]
    is_match &= 2 * is_match.sum() >= min(len(first), len(second))  # fewer match by chance
    return [(index, nearest[index]) for index in np.flatnonzero(is_match).tolist()]


def _is_subsampled(subset: Frames, full: Frames) -> bool:
    """Test for gaps in `subset` only. A series that merely ends early may have an independent counter."""
    part, whole = (np.array([[float(re.sub(r"\D", "", n)) for n in f] for f in s]) for s in (subset, full))
    spans = np.ptp(whole, axis=0)
    is_counter = spans.sum() == len(full) - 1 and whole[:, spans.argmax()].min() <= 1
    return bool(is_counter and np.ptp(part, axis=0).sum() >= len(subset))


def _find_nearest(times: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the index of the nearest of `times` for each query. The earlier time wins a tie."""
    order = np.argsort(times, kind="stable")
    elapsed = times[order] - times.min()
    return order[np.searchsorted((elapsed[:-1] + elapsed[1:]) / 2, queries - times.min())]


def parse_timestamps(frames: Frames, clock_rate: float | None) -> np.ndarray | None:
    """Return seconds from the last number that is a date and time, a Unix time or a decimal number."""
    for column in reversed(list(zip(*frames, strict=True))):
        parts = list(map(_split_seconds, column))
        # Scripts omit the leading zeros of a count: 12_65 and 12_131 are both milliseconds. After a decimal
        # point, only ROS's nine digits are such a count.
        width = max(len(fraction) for _, fraction in parts)
        if re.search(r"\.\d+$", column[0]) and not (width == 9 and re.match(r"\d{10}\.", column[0])):
            width = 0
        values = np.array([float(f"{whole}.{fraction.zfill(width)}") for whole, fraction in parts])
        for ticks_per_second in (1, 1e3, 1e6, 1e9):
            if 5e8 < np.median(values) / ticks_per_second < 5e9:  # the years 1985 to 2128
                return values / ticks_per_second
        if clock_rate or all(fraction for _, fraction in parts):
            return values / (clock_rate or 1)
    return None


def _split_seconds(number: str) -> list[str]:
    if not re.fullmatch(_DATE, number):
        return re.split("[-_.]|$", number)[:2]
    digits = re.sub(r"\D", "", number)
    return [str(timegm((int(digits[:4]), *map(int, re.findall("..", digits[4:14]))))), digits[14:]]
