"""The scripts that judge everything else must be able to fail."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
START = "[==========] Running 2 tests from 1 test suite.\n"
END = "[==========] 2 tests from 1 test suite ran. (1 ms total)\n"
OK, FAILED, SKIPPED = (f"[{word}] A.B (0 ms)\n" for word in ("       OK ", "  FAILED  ", "  SKIPPED "))


def tally(folder, output, ending, **variables):
    """The lines printed for one program that passes, and one that prints `output`."""
    script = 'set -euo pipefail; source scripts/common.sh; source scripts/tally.sh; start a true; start b "$@"; finish'
    variables.update(PATH=os.environ["PATH"], HOME=str(folder), BUILD=str(folder))
    variables.update(LLMX_TEST_TIMEOUT="2" if "sleep" in ending else "60")
    command = ["bash", "-c", script, "-", "sh", "-c", f'printf %s "$0"; {ending}', output]
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    lines = result.stdout.splitlines()
    assert (result.returncode == 0) == (" 0 failed" in lines[-1])
    return lines


@pytest.mark.parametrize(
    ("output", "ending", "summary"),
    [
        (START + OK + SKIPPED + END + "[  SKIPPED ] A.B\n", "exit 0", "2 passed, 0 failed, 1 skipped"),
        (START + OK + FAILED + END + "[  FAILED  ] A.B\n", "exit 1", "2 passed, 1 failed, 0 skipped"),
        (START + OK, "kill -SEGV $$", "2 passed, 1 failed, 0 skipped"),
        (START + OK, "exit 0", "2 passed, 1 failed, 0 skipped"),
        (START + OK, "exec sleep 30", "2 passed, 1 failed, 0 skipped"),
        (START + OK + OK + END, "exit 23", "3 passed, 1 failed, 0 skipped"),
        ("10 passed, 3 skipped, 2 warnings in 1.50s\n", "exit 0", "11 passed, 0 failed, 3 skipped"),
        ("1 failed, 4 passed, 2 errors in 61.00s (0:01:01)\n", "exit 1", "5 passed, 3 failed, 0 skipped"),
        ("no tests ran in 0.01s\n", "exit 5", "1 passed, 1 failed, 0 skipped"),
        ("overall okay: 0\n", "exit 1", "1 passed, 1 failed, 0 skipped"),
    ],
    ids="skip failure crash early-exit hang leak pytest pytest-errors pytest-empty plain".split(),  # noqa: SIM905
)
def test_results_are_summed(tmp_path, output, ending, summary):
    assert tally(tmp_path, output, ending)[-1] == summary


def gtest_skip(reason):
    return f"{START}dev/test/a.cpp:7: Skipped\n{reason}\n{SKIPPED}{END}[  SKIPPED ] A.B\n"


@pytest.mark.parametrize(
    ("output", "summary", "named"),
    [
        (gtest_skip("needs a GPU"), "1 passed, 0 failed, 1 skipped", "skip 1: needs a GPU"),
        (gtest_skip("needs a GPU or two"), "1 passed, 1 failed, 0 skipped", "needs a GPU or two"),
        (gtest_skip(""), "1 passed, 1 failed, 0 skipped", "---- b skipped 1 for a reason that is not allowed here:"),
        (
            "SKIPPED [12] a.py:3: needs a GPU\nSKIPPED [1] b.py: it: is late\nSKIPPED [2] c.py:9: no zsh\n"
            "4 passed, 15 skipped in 1.50s\n",
            "5 passed, 2 failed, 13 skipped",
            "no zsh",
        ),
        ("4 passed, 1 xfailed in 1.50s\n", "5 passed, 1 failed, 0 skipped", "---- b skipped 1 for a reason"),
    ],
    ids=["allowed", "other", "no-reason", "pytest", "expected-failure"],
)
def test_a_skip_that_is_not_allowed_fails(tmp_path, output, summary, named):
    lines = tally(tmp_path, output, "exit 0", LLMX_ALLOWED_SKIPS="needs a GPU\nit: is late\n")
    assert lines[-1] == summary and any(line.startswith(named) for line in lines)


@pytest.mark.skipif(not shutil.which("clang-tidy"), reason="clang-tidy is not installed")
def test_tidy_reports_a_finding_but_not_a_clash_between_files(tmp_path):
    shutil.copy(ROOT / ".clang-tidy", tmp_path)
    (tmp_path / "llmc").mkdir()
    sources = {"a": "static int own() { return 1; }", "b": "static int own() { return 2; }", "c": "int* p = nullptr;"}

    def tidy():
        for name, text in sources.items():
            (tmp_path / f"llmc/{name}.cpp").write_text(text + "\n")
        command = [sys.executable, ROOT / "dev/lint/tidy.py", *(f"llmc/{name}.cpp" for name in sources)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert tidy().returncode == 0
    sources.update(b="int other();", c="int* p = 0;")
    result = tidy()
    assert result.returncode == 1 and "c.cpp:1:10" in result.stdout and "modernize-use-nullptr" in result.stdout
