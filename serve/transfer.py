"""Sends temporary files as responses."""

import os
from typing import IO

import flask


def send_temporary_file(file: IO[bytes], name: str, media_type: str | None = None) -> flask.Response:
    """Return all of `file` as the attachment `name`, with its length. The response closes `file`."""
    byte_count = file.seek(0, os.SEEK_END)
    file.seek(0)
    response = flask.send_file(file, media_type, as_attachment=True, download_name=name, conditional=False)
    response.content_length = byte_count
    return response
