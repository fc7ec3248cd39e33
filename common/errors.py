"""The exception that the command line prints without a traceback."""


class InputError(ValueError):
    """A user input is invalid. The message names the file or setting, and the cause."""
