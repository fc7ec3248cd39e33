import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from sigmadepth.cli.predict import predict
from sigmadepth.infer.files import jobs
from sigmadepth.infer.files.outputs import OutputOptions


@pytest.fixture
def run(invoke, stub_predictor):
    return lambda *inputs: invoke(predict, *inputs, "--model", "run", "--out", "out", "--no-previews")


def read_red_value(stem, directory="out"):
    """Return the `red` value of the source photo of the results under `stem`."""
    return round((np.load(Path(directory, f"{stem}_depth.npy")).max() - 1) / 9 * 255)


def test_concurrent_writers_preserve_all_results(tmp_path, stub_predictor, save_photo):
    cameras = {
        red: [save_photo(f"{red}/{number}.png", red) for number in range(20)] for red in (50, 100, 150)
    }

    def write_results(photos):
        return list(
            jobs.predict_files(stub_predictor, photos, tmp_path / "out", OutputOptions(previews=False))
        )

    for _ in range(2):
        with ThreadPoolExecutor(3) as pool:
            for red, outcomes in zip(cameras, pool.map(write_results, cameras.values()), strict=True):
                assert [read_red_value(outcome.stem, tmp_path / "out") for outcome in outcomes] == [red] * 20
        assert len(list((tmp_path / "out").iterdir())) == 3 * 60


@pytest.mark.parametrize("name", ["a_depth.npy", "a_sigma.npy", "a_info.json"])
def test_modified_results_are_not_overwritten(run, save_photo, snapshot_directory, name):
    run(save_photo("a.png"))
    with Path("out", name).open("ab") as file:
        file.write(b" ")
    before = snapshot_directory(Path("out"))
    for _ in range(2):
        assert "its results are a-2_*" in run("a.png").output
    after = snapshot_directory(Path("out"))
    assert before.items() <= after.items() and len(after) == 6


def test_new_content_at_same_path_gets_numbered_stem(run, save_photo):
    for red in (50, 100, 50, 100):
        run(save_photo("card/IMG_0001.png", red))
    assert (read_red_value("IMG_0001"), read_red_value("IMG_0001-2")) == (50, 100)
    assert len(list(Path("out").iterdir())) == 6


def test_results_without_checksums_are_not_overwritten(run, save_photo, snapshot_directory):
    Path("out").mkdir()
    np.save("out/a_depth.npy", np.ones((24, 32)))
    Path("out/a_info.json").write_text(json.dumps({"source": "../a.png", "files": {"a_depth.npy": "depth"}}))
    before = snapshot_directory(Path("out"))
    assert run(save_photo("a.png", 50)).exit_code == 0
    assert before.items() <= snapshot_directory(Path("out")).items() and read_red_value("a-2") == 50


def test_record_ends_with_checksum_of_preceding_text(run, save_photo):
    """Stored results are replaced only as long as this encoding stays the same."""
    run(save_photo("Küche.png"))
    text, checksum = Path("out/Küche_info.json").read_bytes().split(b',\n  "record_sha256": ')
    assert text == json.dumps(json.loads(text + b"}"), indent=2).removesuffix("\n}").encode()
    assert checksum.decode() == f'"{hashlib.sha256(text).hexdigest()}"\n}}\n'


@pytest.mark.parametrize("name", ["a_depth.png", "A_Depth.png"])
def test_user_file_with_conflicting_name_is_not_overwritten(run, save_photo, name):
    run(save_photo("a.png"))
    Path("out", name).touch()
    assert "a-2" not in run("a.png").output
    assert "its results are a-2_*" in run("a.png", "--png").output
    assert Path("out", name).read_bytes() == b""


def test_deleted_result_is_rewritten(run, save_photo):
    run(save_photo("a.png", 50))
    Path("out/a_depth.npy").unlink()
    run("a.png")
    assert read_red_value("a") == 50


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
@pytest.mark.parametrize("step", ["predicting", "saving"])
def test_out_of_memory_fails_only_one_photo(run, stub_predictor, save_photo, monkeypatch, allocate, step):
    owner, name = (type(stub_predictor), "__call__") if step == "predicting" else (jobs, "write_photo_files")
    original = getattr(owner, name)

    def allocate_too_much(*arguments):
        images = [getattr(argument, "pixels", getattr(argument, "photo", None)) for argument in arguments]
        if any(isinstance(image, np.ndarray) and image[0, -1, 0] == 100 for image in images):
            allocate(2**58)
        return original(*arguments)

    monkeypatch.setattr(owner, name, allocate_too_much)
    outcome = run(*(save_photo(f"{red}.png", red) for red in (50, 100, 150)))
    assert outcome.exit_code == 1 and "100.png: ran out of memory" in outcome.stderr
    assert (read_red_value("50"), read_red_value("150"), len(list(Path("out").iterdir()))) == (50, 150, 6)
