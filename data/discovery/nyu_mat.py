"""List the frames of NYU's labelled file, `nyu_depth_v2_labeled.mat`."""

import re
from pathlib import Path

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import wrap_read_errors
from sigmadepth.data.discovery.listing import Listing, PairRow
from sigmadepth.data.limits import MAX_PAIRS


def read_nyu_mat(path: Path, split: str | None) -> Listing:
    """List all frames, or only those in the variable `split` of the `splits.mat` beside the file."""
    import h5py

    with wrap_read_errors(path), h5py.File(path, "r", locking=False) as file:
        count = len(file["images"])
        if count > MAX_PAIRS:
            raise InputError(f"{path}: over the limit of {MAX_PAIRS:,} pairs")

        def read_strings(variable: str) -> list[str | None]:
            if variable not in file:
                return [None] * count
            return ["".join(map(chr, file[cell][()].ravel())) for cell in file[variable][()].ravel()]

        # kitchen_0028a and kitchen_0028b are one room.
        scenes = [scene and re.sub(r"(?<=\d)[a-z]$", "", scene) for scene in read_strings("scenes")]
        labels = enumerate(zip(read_strings("sceneTypes"), scenes, strict=True))
        rows = [PairRow(path.name, path.name, None, *label, frame=index) for index, label in labels]
    if split is not None:
        from scipy.io import loadmat

        with wrap_read_errors(split_path := path.with_name("splits.mat")), split_path.open("rb") as file:
            numbers = loadmat(file, variable_names=[split])[split].ravel().astype(int)
        if ((numbers < 1) | (numbers > count)).any():
            raise InputError(f"{split_path}: {split} is not within the {count} frames of the labelled file")
        rows = [rows[number - 1] for number in numbers]
    return Listing(path, [path.absolute().parent], rows)
