import importlib
import json

import pytest

from sigmadepth.common.errors import InputError
from sigmadepth.common.files import wrap_read_errors
from sigmadepth.common.paths import locate_path


def test_decoder_error_names_the_file():
    for content in ("{", None):  # a JSONDecodeError and a TypeError
        with pytest.raises(InputError, match=r"a\.json: damaged"), wrap_read_errors("a.json"):
            json.loads(content)


def test_import_and_programming_errors_propagate():
    with pytest.raises(ModuleNotFoundError), wrap_read_errors("a.json"):
        importlib.import_module("no_such_library")
    with pytest.raises(AttributeError), wrap_read_errors("a.json"):
        locate_path(None)
