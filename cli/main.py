"""The `sigmadepth` command. Commands import their dependencies lazily, so that `--help` is fast."""

import logging
import os
import signal
import sys
from collections.abc import Callable, Iterable
from importlib import metadata
from typing import Annotated, Any

import typer

from sigmadepth.cli import (
    calibrate,
    data,
    doctor,
    evaluate,
    export,
    ood,
    predict,
    reconstruct,
    serve,
    train,
    video,
)
from sigmadepth.cli.help import SectionedCommand, SectionedGroup
from sigmadepth.cli.terminal import print_escaped
from sigmadepth.common.errors import InputError
from sigmadepth.common.progress import is_main_process
from sigmadepth.common.startup import keep_freed_memory

EXTRA_BY_MODULE = {"timm": "timm", "av": "video", "flask": "serve", "waitress": "serve", "OpenEXR": "formats"}
EXTRA_BY_MODULE |= dict.fromkeys(["onnx", "onnx_ir", "onnxscript", "onnxruntime"], "export")
EXTRA_BY_MODULE["pycolmap"] = "colmap"
_NOT_BUILT_FOR_3_15 = ("h5py", "onnxruntime", "pycolmap")
_RESUMABLE_COMMANDS = ("train", "train-video", "calibrate", "tables", "demo")


class ErrorHandlingGroup(SectionedGroup):
    """Prints user errors as a message, without a traceback."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:
            resume_hint = " Run the same command to resume." * (ctx.invoked_subcommand in _RESUMABLE_COMMANDS)
            message = str(interrupt) or "Stopped." + resume_hint
            exit_status = getattr(interrupt, "exit_status", 130)
        except (InputError, OSError) as error:
            message = f"Error: {error}"
            exit_status = 1
        except ModuleNotFoundError as error:
            if error.name not in (*EXTRA_BY_MODULE, *_NOT_BUILT_FOR_3_15):
                raise
            message = f"Error: {_describe_missing_library(error.name)}"
            exit_status = 1
        for line in message.splitlines():
            print_escaped(line, err=True)
        raise typer.Exit(exit_status)


def _describe_missing_library(name: str) -> str:
    if name in _NOT_BUILT_FOR_3_15 and sys.version_info >= (3, 15):
        return (
            f"this needs {name}, which is not installed with sigmadepth on Python 3.15 because it had no build "
            f"for it. Use Python 3.14, or try: pip install --only-binary :all: {name}"
        )
    requirement = f'"sigmadepth[{EXTRA_BY_MODULE[name]}]"' if name in EXTRA_BY_MODULE else name
    return f"this needs {name}: pip install {requirement}"


def _format_examples(examples: Iterable[str]) -> str:
    return "\n".join(f"sigmadepth {example}" for example in examples)


def _add_command(group: typer.Typer, command: Callable[..., None], section: str, *examples: str) -> None:
    """Register `command` under `section` of the group's help. `examples` omit the program's name."""
    group.command(cls=SectionedCommand, rich_help_panel=section, epilog=_format_examples(examples))(command)


def _create_group(summary: str, *examples: str) -> typer.Typer:
    return typer.Typer(
        cls=ErrorHandlingGroup,
        help=summary,
        epilog=_format_examples(examples),
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print_escaped(f"sigmadepth {metadata.version('sigmadepth')}")
        raise typer.Exit


app = _create_group(
    "Monocular depth that says how sure it is.",
    "demo",
    "predict photo.jpg --model runs/demo --out results",
    "predict --help",
)


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None: ...


_add_command(app, train.demo, "Get started", "demo --out runs/demo")
_add_command(app, doctor.doctor, "Get started", "doctor")
_add_command(
    app,
    predict.predict,
    "Predict",
    "predict photo.jpg more_photos/ --model my_run --out results --interval 0.9",
    "predict photo.jpg --model my_run --out results --fov 65 --points tape.csv",
)
_add_command(
    app,
    reconstruct.reconstruct,
    "Predict",
    "reconstruct walk.mp4 --model my_run --out room --fov 65",
    "reconstruct scan/rgb.mp4 --model my_run --out room --poses scan/odometry.csv",
)
_add_command(app, serve.serve, "Predict", "serve --model my_run --port 8765")
_add_command(
    app,
    calibrate.calibrate,
    "Calibrate and train",
    "calibrate Intel/zoedepth-nyu-kitti --data rooms.csv --out my_run",
)
_add_command(app, train.train, "Calibrate and train", "train --data rooms.csv --out my_run --preset fast")
_add_command(app, video.train_video, "Calibrate and train", "train-video clips/ --out video_run")
_add_command(app, evaluate.evaluate, "Evaluate", "evaluate my_run --data test.csv --json scores.json")
_add_command(app, evaluate.report, "Evaluate", "report my_run --data test.csv --out report.html")
_add_command(app, train.tables, "Evaluate", "tables --data rooms.csv --test test.csv --out seeds --seeds 3")
_add_command(app, export.export, "Deploy", "export my_run --out model.onnx")
_add_command(app, export.push, "Deploy", "push my_run USER/NAME --metrics scores.json")

data_example = "data check my_rooms/ --depth-scale 1000 --sheet sheet.png"
data_app = _create_group("Check a data set for problems.", data_example)
_add_command(data_app, data.check, "Commands", data_example)
app.add_typer(data_app, name="data", rich_help_panel="Calibrate and train")

fit_example = "ood fit my_run --data rooms.csv --method knn"
ood_app = _create_group("Detect images unlike the training data.", fit_example)
_add_command(ood_app, ood.fit, "Commands", fit_example)
_add_command(ood_app, ood.evaluate, "Commands", "ood evaluate my_run --data test.csv --ood outdoor_photos/")
app.add_typer(ood_app, name="ood", rich_help_panel="Evaluate")


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_escaped(record.getMessage(), err=True)


class _SignalInterrupt(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.exit_status = 128 + signal_number


def _handle_signal(signal_number: int, _frame: object) -> None:
    """Raise a `KeyboardInterrupt` as Ctrl-C does, so that temporary files are removed."""
    raise _SignalInterrupt(signal_number)


def main() -> None:
    for signal_number in signal.Signals:
        # `nohup` ignores SIGHUP, and Windows lacks it.
        if signal_number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, _handle_signal)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    keep_freed_memory()
    if is_main_process():
        logger = logging.getLogger("sigmadepth")
        logger.addHandler(_StderrHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False
    app(prog_name="sigmadepth")
