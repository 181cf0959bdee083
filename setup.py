"""Builds the Python package's shared objects with make. NVCC, GPU_COMPUTE_CAPABILITY and CXX work as they do there."""

# setuptools has no types of its own.
# mypy: disable-error-code="import-untyped,misc"

import os
import shutil
import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py


class BuildLibraries(build_py):
    def run(self) -> None:
        super().run()
        if shutil.which("make") is None:
            raise SystemExit("error: building llmx needs GNU make and a C++17 compiler, and make was not found")
        package = Path("bindings/python" if self.editable_mode else self.build_lib, "llmx")
        if subprocess.call(["make", f"-j{os.cpu_count() or 1}", "python", f"PYTHON_PACKAGE={package}"]) != 0:
            raise SystemExit("error: llmx's libraries did not build. To leave CUDA out, set NVCC to an empty string")


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class WithBinaries(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(distclass=WithBinaries, cmdclass={"build_py": BuildLibraries, "bdist_wheel": WheelForAnyPython})
