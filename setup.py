"""Map the top-level directories into the `sigmadepth` namespace, and compile `csrc/` with ninja.

The compiled modules use Python's stable ABI and do not link against torch, so building needs neither torch
nor a GPU. `CXX`, `NVCC`, `SIGMADEPTH_CUDA_ARCHS` and `MAX_JOBS` configure the build: see docs/kernels.md.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

DIRECTORIES = [
    "cli",
    "common",
    "data",
    "ensemble",
    "evaluate",
    "fusion",
    "infer",
    "models",
    "ood",
    "reconstruction",
    "report",
    "serve",
    "store",
    "train",
]
PACKAGES = find_packages(include=[pattern for name in DIRECTORIES for pattern in (name, f"{name}.*")])

# One module for each instruction set. The keys are torch's CPU capability names.
CPU_FLAGS = {"default": ""}
if platform.machine() == "x86_64":
    CPU_FLAGS["avx2"] = "-mavx2 -mfma"
    CPU_FLAGS["avx512"] = "-mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma"
CUDA_ARCHS = "75 80 90 100 120"  # each also supports the later minor versions of its generation


def find_nvcc() -> str | None:
    if "NVCC" in os.environ:
        return shutil.which(os.environ["NVCC"])
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which("nvcc") or shutil.which(toolkit / "bin" / "nvcc")


def build_cpu_command(flags: str) -> str:
    compiler = os.environ.get("CXX", "c++")

    def supports_flag(flag: str, source: bytes = b"") -> bool:
        probe = [*shlex.split(compiler), flag, "-Werror", "-shared", "-x", "c++", "-", "-o", os.devnull]
        return subprocess.run(probe, input=source, capture_output=True).returncode == 0

    openmp_flag = "-fopenmp" if supports_flag("-fopenmp", b"#include <omp.h>") else ""
    # Without it, GCC undoes the interleaving of a pack's vectors.
    ordering_flag = "-fno-tree-ter" if supports_flag("-fno-tree-ter") else ""
    linker_flags = "-undefined dynamic_lookup" if sys.platform == "darwin" else "-s"
    math_flags = "-ffp-contract=fast -fno-math-errno -fno-trapping-math"
    return f"{compiler} {flags} {openmp_flag} {ordering_flag} {math_flags} {linker_flags} -fPIC -fvisibility=hidden"


def build_cuda_command(nvcc: str) -> str:
    """Return a command that assembles the oldest architecture's PTX for each, and embeds it for newer GPUs."""
    supported_archs = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True).stdout.split()
    requested_archs = os.environ.get("SIGMADEPTH_CUDA_ARCHS", "").split()
    archs = (
        requested_archs or [arch for arch in CUDA_ARCHS.split() if f"sm_{arch}" in supported_archs] or ["75"]
    )
    ptx = f"compute_{min(archs, key=int)}"
    targets = " ".join(f"-gencode arch={ptx},code={code}" for code in [ptx, *(f"sm_{a}" for a in archs)])
    math_flags = "-ftz=true -prec-div=false"
    return f"{shlex.quote(nvcc)} --threads 0 {targets} {math_flags} -cudart static -Xcompiler -fPIC,-fvisibility=hidden"


def create_extension(name: str, source: str, optional: bool = False) -> Extension:
    return Extension(f"sigmadepth.fusion.backends.{name}", [source], py_limited_api=True, optional=optional)


class BuildWithNinja(build_ext):
    def build_extensions(self) -> None:
        directory = Path(self.build_temp)
        directory.mkdir(parents=True, exist_ok=True)
        ninja_file = directory / "build.ninja"
        ninja_file.write_text(
            f"builddir = {directory}\n" + "".join(map(self.format_ninja_rule, self.extensions))
        )
        jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
        subprocess.run(["ninja", "-f", ninja_file, "-k", "0", *jobs])

        for extension in list(self.extensions):
            built_path = self.get_built_path(extension)
            destination = Path(self.get_ext_fullpath(extension.name))
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.unlink(missing_ok=True)
            if built_path.exists():
                shutil.copy(built_path, destination)
            elif extension.optional:
                self.warn(f"{extension.name} did not compile, so it is skipped")
                self.extensions.remove(extension)
            else:
                raise RuntimeError(f"{extension.name} did not compile: it needs a C++17 compiler")

    def get_built_path(self, extension: Extension) -> Path:
        return Path(self.build_temp) / f"{extension.name.rpartition('.')[2]}.so"

    def format_ninja_rule(self, extension: Extension) -> str:
        built_path = self.get_built_path(extension)
        name = built_path.stem
        is_cuda = name == "_cuda"
        compiler = (
            build_cuda_command(NVCC or "")
            if is_cuda
            else build_cpu_command(CPU_FLAGS[name.removeprefix("_cpu_")])
        )
        include = shlex.quote(sysconfig.get_path("include"))
        headers = " ".join(map(str, sorted(Path("csrc").rglob("*.h"))))
        return (
            f"rule {name}\n"
            f"  command = rm -f $out && {compiler} -std=c++17 -O3 -shared -I{include} "
            f"-DMODULE_NAME={name} $in -o $out\n"
            f"build {str(built_path).replace(' ', '$ ')}: {name} {extension.sources[0]} | {headers}\n"
        )


NVCC = find_nvcc()
MODULES = [create_extension("_cuda", "csrc/cuda/driver.cu", optional=True)] if NVCC else []
MODULES += [create_extension(f"_cpu_{name}", "csrc/cpu/driver.cpp") for name in CPU_FLAGS]

setup(
    packages=["sigmadepth", *(f"sigmadepth.{name}" for name in PACKAGES)],
    package_dir={"sigmadepth": "api"} | {f"sigmadepth.{name}": name for name in DIRECTORIES},
    ext_modules=[] if sys.platform == "win32" else MODULES,
    cmdclass={"build_ext": BuildWithNinja},
    options={"bdist_wheel": {"py_limited_api": "cp312"}},
)
