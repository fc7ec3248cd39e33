import errno
import hashlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sigmadepth.common.errors import InputError
from sigmadepth.common.output_files import stage_output_file, validate_output_paths, write_results

FILE_NAMES = [
    "scores.json",
    "report.html",
    "sheet.png",
    "sheet.JPG",
    "model.onnx",
    "submission.csv",
    "scores",
]


def write_output(path, text='{"a": 1}'):
    with stage_output_file(path) as temporary_path:
        temporary_path.write_text(text)


@pytest.mark.parametrize("name", FILE_NAMES)
def test_output_is_replaced_only_if_unedited(tmp_path, name):
    path = tmp_path / "new" / name
    write_output(path)
    write_output(path, '{"b": 1}')
    edited = path.read_bytes().replace(b'"b"', b'"c"', 1)
    assert edited.startswith(b'{"c"')
    path.write_bytes(edited)
    with pytest.raises(InputError, match="changed since"):
        write_output(path)
    assert path.read_bytes() == edited


@pytest.mark.parametrize("name", FILE_NAMES)
def test_file_created_during_the_write_is_preserved(tmp_path, name):
    with (
        pytest.raises(InputError, match="not written by sigmadepth"),
        stage_output_file(tmp_path / name) as temporary_path,
    ):
        temporary_path.write_text('{"a": 1}')
        (tmp_path / name).write_text("user content")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user content"]


@pytest.mark.parametrize("name", FILE_NAMES)
def test_output_and_record_match_the_written_bytes(tmp_path, name):
    write_output(tmp_path / name, "content")
    assert (tmp_path / name).read_bytes() == b"content"
    assert (tmp_path / f".{name}.sigmadepth").read_text() == hashlib.sha256(b"content").hexdigest()


def test_file_without_a_record_is_replaced_only_if_empty(tmp_path):
    path = tmp_path / "a.json"
    path.touch()
    write_results(path, {"methods": {"a": {"rel": 0.1}}})
    (tmp_path / ".a.json.sigmadepth").unlink()
    with pytest.raises(InputError, match=r"no checksum in \.a\.json\.sigmadepth"):
        write_results(path, {"methods": {}})
    assert json.loads(path.read_text()) == {"methods": {"a": {"rel": 0.1}}}


@pytest.mark.parametrize(
    ("names", "failing_index"),
    [*((["a.onnx"], index) for index in range(3)), *((["a.onnx", "a.data"], index) for index in range(8))],
)
def test_failed_move_restores_files_and_records(tmp_path, monkeypatch, names, failing_index):
    def write_files(text):
        with stage_output_file(tmp_path / names[0]) as temporary_path:
            for name in names:
                temporary_path.with_name(name).write_text(text)

    write_files("old")
    expected = {path: path.read_text() for path in tmp_path.iterdir()}
    original_replace = Path.replace
    indices = iter(range(100))

    def replace_or_fail(source, target):
        assert len(names) > 1 or (tmp_path / names[0]).exists()
        if next(indices) == failing_index:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original_replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises(InputError, match="No space left"):
        write_files("new")
    assert {path: path.read_text() for path in tmp_path.iterdir()} == expected


def test_concurrent_writers_of_one_file_leave_a_matching_record(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: write_output(tmp_path / "a.json", str(index)), range(40)))
    checksum = hashlib.sha256((tmp_path / "a.json").read_bytes()).hexdigest()
    assert (tmp_path / ".a.json.sigmadepth").read_text() == checksum


def test_directories_and_symlinks_to_other_files_are_rejected(tmp_path):
    (tmp_path / "notes").write_text("user content")
    (tmp_path / "link.json").symlink_to("notes")
    for path in (tmp_path, tmp_path / "link.json", tmp_path / "notes/a.json"):
        with pytest.raises(InputError, match=path.name):
            validate_output_paths(None, path)


def test_only_stale_staging_directories_are_removed(tmp_path):
    script = (
        "import pathlib, sys; from sigmadepth.common.output_files import stage_output_file\n"
        "with stage_output_file(pathlib.Path(sys.argv[1])) as path:\n"
        "    path.write_text('half'); print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, tmp_path / "slow.html"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        write_output(tmp_path / "a.json")
        assert len(list(tmp_path.glob(".*/slow.html"))) == 1
        writer.kill()
    write_output(tmp_path / "a.json")
    assert {path.name for path in tmp_path.iterdir()} == {"a.json", ".a.json.sigmadepth"}
