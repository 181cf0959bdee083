"""Builds the Python package with make. NVCC, GPU_COMPUTE_CAPABILITY and CXX work as they do there.

LLMX_COMMAND=0 leaves out the llmx command and llmx.load's library, and LLMX_COMMAND=1 insists on them.
"""

# setuptools has no types of its own.
# mypy: disable-error-code="import-untyped,misc"

import functools
import os
import shutil
import subprocess
from pathlib import Path
from typing import ClassVar

from setuptools import Command, Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py


def make(*arguments: str) -> bool:
    if shutil.which("make") is None:
        raise SystemExit("error: building llmx needs GNU make and a C++17 compiler, and make was not found")
    jobs = os.environ.get("JOBS", len(os.sched_getaffinity(0)))
    return subprocess.call(["make", f"-j{jobs}", *arguments]) == 0


@functools.cache
def builds_command() -> bool:
    wanted = os.environ.get("LLMX_COMMAND", "")
    if wanted not in ("", "0", "1"):
        raise SystemExit(f"error: LLMX_COMMAND needs 0 or 1, not {wanted!r}")
    return wanted == "1" if wanted else make("can-build-command")


class BuildLibraries(build_py):
    def run(self) -> None:
        super().run()
        package = Path("bindings/python" if self.editable_mode else self.build_lib, "llmx")
        if not make("python", f"PYTHON_PACKAGE={package}"):
            raise SystemExit("error: llmx's libraries did not build. To leave CUDA out, set NVCC to an empty string")
        if builds_command() and not make("python-model", f"PYTHON_PACKAGE={package}"):
            raise SystemExit("error: the model library did not build. LLMX_COMMAND=0 installs the norm library alone")
        if not self.editable_mode:
            for header in ("llmx_norm.h", "llmx_model.h"):
                shutil.copy(f"bindings/c/{header}", package)


class BuildCommand(Command):
    """The programs themselves are the wheel's scripts, so that they start without Python."""

    user_options: ClassVar[list[tuple[str, str | None, str]]] = []

    def initialize_options(self) -> None:
        self.build_dir: str | None = None

    def finalize_options(self) -> None:
        self.set_undefined_options("build", ("build_scripts", "build_dir"))

    def get_source_files(self) -> list[str]:
        return []

    def run(self) -> None:
        folder = Path(str(self.build_dir))
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        if os.environ.get("LLMX_COMMAND") == "0":
            return
        if not builds_command():
            shutil.copy("packaging/llmx-not-built", folder / "llmx")
        elif not make("install-command", f"BINDIR={folder}"):
            raise SystemExit("error: the llmx command did not build. LLMX_COMMAND=0 installs the norm library alone")


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class WithBinaries(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(
    distclass=WithBinaries,
    cmdclass={"build_py": BuildLibraries, "build_scripts": BuildCommand, "bdist_wheel": WheelForAnyPython},
)
