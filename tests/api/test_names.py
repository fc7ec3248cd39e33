import subprocess
import sys
from importlib.metadata import version

import pytest

import sigmadepth


def test_import_and_version_do_not_import_torch():
    code = "import sigmadepth, sys; print(sigmadepth.__version__, {'torch', 'numpy'} & set(sys.modules))"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output.split() == [version("sigmadepth"), "set()"]


@pytest.mark.parametrize("name", sorted(set(sigmadepth.__all__) - {"__version__"}))
def test_name_resolves_to_its_definition(name):
    value = getattr(sigmadepth, name)
    assert value is getattr(sys.modules[value.__module__], name)
    assert name in dir(sigmadepth)


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'predictor'"):
        sigmadepth.predictor  # noqa: B018
