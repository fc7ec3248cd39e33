"""Plain-text help in titled sections, with examples.

Typer's Rich help has sections too, but it is slow to import, and truncates long options in a narrow terminal.
"""

import inspect
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

_DEFAULT_SECTION = "Options"
_MAX_TERM_WIDTH = 24
# The characters that the indentation and the line continuation add to a line of an example.
_EXAMPLE_MARGIN = 4


def _write_sections(formatter: Any, rows: Iterable[tuple[str, tuple[str, str]]]) -> None:
    rows_by_section = defaultdict(list)
    for section, row in rows:
        rows_by_section[section].append(row)
    for section, section_rows in rows_by_section.items():
        with formatter.section(section):
            formatter.write_dl(section_rows, col_max=_MAX_TERM_WIDTH)


def _write_examples(formatter: Any, examples: str | None) -> None:
    """Write each line of `examples` as a shell command, with line continuations where it is too long."""
    if not examples:
        return
    with formatter.section("Examples" if "\n" in examples else "Example"):
        for example in examples.splitlines():
            lines = textwrap.wrap(
                example,
                formatter.width - _EXAMPLE_MARGIN,
                subsequent_indent="  ",
                break_long_words=False,
                break_on_hyphens=False,
            )
            formatter.write("  " + " \\\n  ".join(lines) + "\n")


class SectionedCommand(TyperCommand):
    """Lists each option under its `rich_help_panel`. Each line of `epilog` is an example."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(name for name, _ in self._list_arguments())]

    def _list_arguments(self) -> list[tuple[str, str]]:
        """Return each argument's metavar and help, without the Python type that Typer would append."""
        return [
            (parameter.metavar or str(parameter.name).upper(), parameter.help or "")
            for parameter in self.params
            if isinstance(parameter, TyperArgument) and not parameter.hidden
        ]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        options = [
            (parameter.rich_help_panel or _DEFAULT_SECTION, row)
            for parameter in self.get_params(ctx)
            if isinstance(parameter, TyperOption) and (row := parameter.get_help_record(ctx))
        ]
        options.sort(key=lambda option: option[0] != _DEFAULT_SECTION)
        _write_sections(formatter, [*(("Arguments", row) for row in self._list_arguments()), *options])

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(formatter, self.epilog)


class SectionedGroup(TyperGroup):
    """Lists each command under its `rich_help_panel`, with its whole summary. `epilog` holds examples."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        rows = [
            (
                getattr(command, "rich_help_panel", None) or "Commands",
                (name, inspect.cleandoc(command.help or "").partition("\n\n")[0]),
            )
            for name, command in self.commands.items()
        ]
        _write_sections(formatter, rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(formatter, self.epilog)
