"""Terminal output that is safe for text from users' files."""

import sys


def print_escaped(line: str, *, err: bool = False) -> None:
    """Print `line` with its control characters escaped, to stderr if `err` is true."""
    printable = "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in line
    )
    # Unlike typer.echo, print writes above an active progress bar.
    print(printable, file=sys.stderr if err else sys.stdout, flush=True)
