"""oneDNN is optional. A processor without AVX2, played by LLMX_ISA, gets right results with it and without it."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
PROGRAMS = ROOT / os.environ.get("BUILD", "build") / "tests"
WITHOUT = PROGRAMS / "train_gpt2-alone"
DATA = ROOT / "dev/test/text/released/prepared"


def run(*command, **variables):
    environment = {**os.environ, "LLMX_ISA": "portable", **variables}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)


def links_onednn(program):
    return "libdnnl" in subprocess.check_output(["readelf", "-d", program], text=True)


def train(program, out, **variables):
    """The weights' bytes and the losses. A step has 192 rows, and oneDNN takes GEMMs of 128 or more."""
    shape = ["--layers", "1", "--channels", "128", "--context", "48"]
    flags = ["-b", "4", "-t", "48", "-x", "4", "-n", "4", "-v", "0", "-s", "0", "--threads", "1"]
    done = run(program, "--data", DATA, *shape, *flags, "-o", out, **variables)
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"\| loss (\S+)", done.stdout)]
    return (out / "model_00000004.bin").read_bytes(), losses


needs_onednn = pytest.mark.skipif(not links_onednn(ROOT / "train_gpt2"), reason="built without oneDNN")


@pytest.mark.parametrize("library", ["llmx", pytest.param("onednn", marks=needs_onednn)])
def test_the_portable_gemms_pass_the_op_suite(library):
    done = run(PROGRAMS / "ops-cpu", "--gtest_filter=Matmul*-*Misaligned*", LLMX_MATMUL=library)
    assert done.returncode == 0 and "[       OK ] MatmulForward" in done.stdout, done.stdout


@needs_onednn
def test_a_build_without_it_trains_on_our_own_kernels(tmp_path):
    assert not links_onednn(WITHOUT)
    weights, losses = train(WITHOUT, tmp_path / "without")
    assert (weights, losses) == train(ROOT / "train_gpt2", tmp_path / "ours", LLMX_MATMUL="llmx")
    their_weights, their_losses = train(ROOT / "train_gpt2", tmp_path / "theirs")
    assert their_weights != weights  # so the build that has oneDNN did use it
    assert len(losses) == 4 and losses == pytest.approx(their_losses, abs=1e-5)


def test_asking_a_build_without_it_for_it_is_refused():
    done = run(WITHOUT, "--data", DATA, "-e", "d12", "-t", "8", LLMX_MATMUL="onednn")
    assert done.returncode == 1 and "LLMX_MATMUL=onednn, but this build has no oneDNN" in done.stderr


def test_make_leaves_it_out_if_it_is_missing_or_unwanted(tmp_path):
    (tmp_path / "dnnl.h").write_text("#error absent")
    for variable in (f"CPPFLAGS=-I{tmp_path}", "NO_ONEDNN=1"):
        plan = run("make", "-n", f"BUILD={tmp_path}", variable, "NO_USE_MPI=1", "NVCC=", "llmx", "cpu-benchmarks")
        assert "-o llmx-cpu" in plan.stdout and not re.search("-ldnnl|HAS_ONEDNN", plan.stdout), plan.stderr
