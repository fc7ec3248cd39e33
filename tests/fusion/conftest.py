"""The back ends that the tests run on. Without a GPU, the two GPU back ends are emulated on the CPU."""

import functools
import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

from sigmadepth import fusion
from sigmadepth.fusion import backends
from sigmadepth.fusion.backends import native

from .cases import BackendRunner

TEST_DIRECTORY = Path(__file__).parent
FUSED_BACKENDS = ["cpu", *(f"cpu-{name}" for name in native.get_instruction_sets()[1:]), "cuda", "triton"]


@pytest.fixture(scope="session")
def cuda_on_host(request):
    """The CUDA driver, compiled for the host against the headers in cuda_on_host/.

    It is kept in pytest's cache, so that workers and later runs share one build of the same sources.
    """
    source = TEST_DIRECTORY.parents[1] / "csrc/cuda/driver.cu"
    includes = [f"-I{TEST_DIRECTORY / 'cuda_on_host'}", f"-I{sysconfig.get_path('include')}"]
    options = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-DMODULE_NAME=_cuda_on_host"]
    options += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # as a GPU would fault
    command = [os.environ.get("CXX", "c++"), *options, *includes, "-x", "c++", source]
    digest = hashlib.sha256(str(command).encode())
    for file in [source, *sorted([*source.parents[1].rglob("*.h"), *TEST_DIRECTORY.rglob("*.h")])]:
        digest.update(file.read_bytes())
    cache = getattr(request.config, "cache", None)
    directory = (
        cache.mkdir("cuda_on_host") if cache else request.getfixturevalue("tmp_path_factory").mktemp("cuda")
    )
    path = directory / f"{digest.hexdigest()[:16]}.so"
    with FileLock(directory / "build.lock"):
        if not path.exists():
            subprocess.run([*command, "-o", directory / "partial.so"], check=True)
            (directory / "partial.so").rename(path)
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("_cuda_on_host", path))


def clear_backend_caches():
    backends._resolve_backend.cache_clear()
    backends._get_unavailable_reason.cache_clear()


@pytest.fixture
def interpreted_triton(monkeypatch):
    """Enable Triton's interpreter for one test. TRITON_INTERPRET=1 alone takes effect only at import time."""
    triton = pytest.importorskip("triton")
    interpreted = functools.cache(pytest.importorskip("triton.runtime.interpreter").InterpretedFunction)
    importlib.import_module("sigmadepth.fusion.backends.triton.launcher")

    def call_interpreted(function, *args, **kwargs):
        helper = interpreted(function.fn)
        # A plain call patches Triton's language again, which is slow, and only Triton's built-in helpers need it.
        return (helper.rewrite() if function.fn.__module__.startswith("sigmadepth") else helper)(
            *args, **kwargs
        )

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(triton.JITFunction, "__call__", call_interpreted)
    monkeypatch.setattr(triton.JITFunction, "run", lambda f, *args, **kw: interpreted(f.fn).run(*args, **kw))
    clear_backend_caches()
    with np.errstate(all="ignore"):  # invalid pixels are computed, then dropped
        yield
    clear_backend_caches()


def make_runner(request, monkeypatch):
    name = request.param
    if name in ("cuda", "triton") and torch.cuda.is_available():
        if reason := fusion.backend_status()[name]:
            pytest.skip(reason)
        return BackendRunner(name, "cuda")
    if name == "triton":
        request.getfixturevalue("interpreted_triton")
    elif name == "cuda":
        monkeypatch.setattr(native.CPU, "module", request.getfixturevalue("cuda_on_host"))
        return BackendRunner("cpu", "cpu")
    elif name.startswith("cpu-"):
        monkeypatch.setattr(native.CPU, "module", native.NativeBackend(f"_{name.replace('-', '_')}").module)
        return BackendRunner("cpu", "cpu")
    return BackendRunner(name, "cpu")


@pytest.fixture(params=["reference", *FUSED_BACKENDS])
def run(request, monkeypatch):
    return make_runner(request, monkeypatch)


@pytest.fixture(params=FUSED_BACKENDS)
def run_fused(request, monkeypatch):
    return make_runner(request, monkeypatch)
