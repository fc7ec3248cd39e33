import re
import shlex
import subprocess
import sys

import pytest
import typer

from sigmadepth.cli.main import app

ROOT_COMMAND = typer.main.get_command(app)
MAX_SECTION_OPTION_COUNT = 9


def list_commands(command=ROOT_COMMAND, path=()):
    yield " ".join(path), command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_commands(subcommand, (*path, name))


COMMANDS = dict(list_commands())


@pytest.fixture
def read_help(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    return lambda name: cli(*name.split(), "--help").output


def remove_whitespace(text):
    return "".join(text.split())


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_complete_within_80_columns(name, read_help):
    text = read_help(name)
    command = COMMANDS[name]
    assert max(map(len, text.splitlines())) <= 80
    expected_texts = [child.help.partition("\n\n")[0] for child in getattr(command, "commands", {}).values()]
    for parameter in command.params:
        if not parameter.hidden:
            expected_texts += [parameter.help, *(flag for flag in parameter.opts if flag.startswith("-"))]
    missing_texts = [
        item for item in expected_texts if remove_whitespace(item) not in remove_whitespace(text)
    ]
    assert missing_texts == []
    for section in text.split("\n\n"):
        assert len(re.findall(r"^  -", section, re.MULTILINE)) <= MAX_SECTION_OPTION_COUNT, section


@pytest.mark.parametrize("name", COMMANDS)
def test_printed_examples_are_valid_commands(name, read_help):
    examples = re.split(r"\nExamples?:\n", read_help(name))[1].replace("\\\n", "").splitlines()
    assert examples
    for example in examples:
        program, *arguments = shlex.split(example)
        assert program == "sigmadepth" and arguments[: len(name.split())] == name.split()
        command = ROOT_COMMAND
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        if arguments != ["--help"]:
            command.make_context(name, arguments)  # raises for unknown and missing options


def test_commands_are_grouped(read_help):
    sections = {section.partition(":")[0]: section for section in read_help("").split("\n\n")}
    assert "Commands" not in sections
    assert "  serve " in sections["Predict"] and "  data " in sections["Calibrate and train"]


def test_help_imports_no_slow_library():
    script = (
        "import sys; from sigmadepth.cli.main import app; app(['--help'], standalone_mode=False); "
        "sys.exit(' '.join({'torch', 'numpy', 'rich', 'pydantic'} & set(sys.modules)) or None)"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


@pytest.mark.parametrize(
    "arguments",
    [
        "demo",
        "predict photo.png --model run --out results",
        "serve --model run",
        "calibrate run --data rooms.csv --out fused",
        "train --data rooms.csv --out run",
        "train-video --out run",
        "tables --data rooms.csv --out seeds",
        "evaluate run",
        "report run",
        "ood fit run --data rooms.csv",
        "ood evaluate run --data rooms.csv --ood photos",
    ],
)
def test_unavailable_device_is_rejected(arguments, cli, save_photo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_photo("photo.png")
    result = cli(*arguments.split(), "--device", "cuda:99")
    assert result.exit_code == 1
    assert "device 'cuda:99' is not available. The available devices are: cpu" in result.output
    assert [path.name for path in tmp_path.iterdir()] == ["photo.png"]
