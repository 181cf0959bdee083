"""From a source distribution to a wheel to an installed package, away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
USE = """
import llmx, torch
print(llmx.__file__, llmx.backends(), llmx.rms_norm(torch.tensor([3.0, -3.0]), 2, eps=0).tolist())
"""


def run(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_sdist_builds_a_wheel_that_installs(tmp_path):
    sdist = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", sdist, tmp_path, cwd=ROOT)
    (archive,) = tmp_path.glob("llmx-*.tar.gz")
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-index", "--no-cache-dir")
    # The least a machine can have, with none of the command's libraries, and a quick build.
    (tmp_path / "zstd.h").write_text("#error absent")
    least = {"NVCC": "", "NO_OMP": "1", "CXXFLAGS": "-O0", "CPPFLAGS": f"-I{tmp_path}"}
    run(*pip, "wheel", *offline, "--no-build-isolation", archive, cwd=tmp_path, **least)
    (wheel,) = tmp_path.glob("llmx-*-py3-none-linux_*.whl")
    site = tmp_path / "site"
    run(*pip, "install", *offline, "--target", site, wheel, cwd=tmp_path)

    printed = run(sys.executable, "-c", USE, cwd=tmp_path, PYTHONPATH=str(site))
    assert printed.strip() == f"{site}/llmx/__init__.py ('cpu',) [1.0, -1.0]"
    symbols = run("nm", "-D", "--defined-only", "-j", site / "llmx/libllmx_cpu.so", cwd=tmp_path).split()
    assert symbols and all(symbol.startswith("llmx_cpu_") for symbol in symbols)
    absent = subprocess.run(site / "bin/llmx", capture_output=True, text=True)
    assert absent.returncode == 1 and "libzstd-dev" in absent.stderr
