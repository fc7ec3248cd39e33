import os
import pickle

import pytest
import torch

from sigmadepth.models.torch_files import load_torch_file

parametrize_format = pytest.mark.parametrize("is_zip", [False, True], ids=["legacy", "zip"])


@parametrize_format
def test_tensors_preserve_values_dtypes_and_views(is_zip, tmp_path):
    matrix = torch.arange(12.0).view(3, 4)
    weights = {
        **torch.nn.BatchNorm1d(2).state_dict(),
        "transposed": matrix.T,
        "slice": matrix[1:, 1::2],
        "half": matrix.half(),
        "parameter": torch.nn.Parameter(matrix + 1),
        "empty": torch.empty(0),
    }
    torch.save({"epoch": 90, "weights": weights}, tmp_path / "a.pth", _use_new_zipfile_serialization=is_zip)
    content = load_torch_file(tmp_path / "a.pth")
    assert content["epoch"] == 90
    torch.testing.assert_close(content["weights"], weights, rtol=0, atol=0)


@parametrize_format
def test_pickled_code_is_not_executed(is_zip, tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"a": MakesDirectory()}, tmp_path / "a.pth", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        load_torch_file(tmp_path / "a.pth")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("missing_bytes", [1, 40, 44, 48])
def test_truncated_legacy_file_is_rejected(missing_bytes, tmp_path):
    file = tmp_path / "a.pth"
    torch.save({"a": torch.ones(10)}, file, _use_new_zipfile_serialization=False)
    file.write_bytes(file.read_bytes()[:-missing_bytes])
    with pytest.raises((EOFError, RuntimeError)):
        load_torch_file(file)
