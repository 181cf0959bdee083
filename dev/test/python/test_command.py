"""The llmx command's own parts: its version, doctor and Tab completion."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]


def run(*command, **environment):
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", **environment}
    return subprocess.run(command, capture_output=True, text=True, env=variables, timeout=300)


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_the_command_and_the_python_package_have_one_version():
    (version,) = re.findall(r'__version__ = "(.+)"', (ROOT / "bindings/python/llmx/__init__.py").read_text())
    lines = run(ROOT / "llmx", "--version").stdout.splitlines()
    assert lines[0] == f"llmx {version}"
    assert re.fullmatch(r"libraries: zlib \S+, zstd \S+, libcurl \S+, .*libevent.*", lines[-1])


def test_doctor_passes_and_advises(tmp_path):
    for name in ("llmx", "llmx-cpu"):
        shutil.copy(ROOT / name, tmp_path)
    cards = ["4090, 550.1, 8.9, 20000, 24564", "1080, 550.1, 6.1, 0, 8192", "T4, 550.1, 7.5, 0, 15360"]
    script(tmp_path / "nvidia-smi", "; ".join(f"echo 'Mock {card}'" for card in cards))
    (tmp_path / "scratch").mkdir()
    done = run(tmp_path / "llmx", "doctor", PATH=str(tmp_path), TMPDIR=str(tmp_path / "scratch"), LLMX_ISA="avx2")
    assert done.returncode == 0 and "cpu: ok" in done.stdout, done.stdout
    for advice in ("GPU_COMPUTE_CAPABILITY=89", "hold 20000 of the 24564 MiB", "needs sm_75", "LLMX_ISA is set"):
        assert advice in done.stdout
    assert re.findall(r"(Mock \S+) .*PRECISION=FP16", done.stdout) == ["Mock T4"]
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize(
    ("back_end", "words"), [("echo nonsense", "did not learn"), ("kill -ILL $$", "Illegal instruction")]
)
def test_doctor_fails_with_a_broken_back_end(tmp_path, back_end, words):
    shutil.copy(ROOT / "llmx", tmp_path)
    script(tmp_path / "llmx-cpu", back_end)
    done = run(tmp_path / "llmx", "doctor")
    assert done.returncode == 1 and re.search(f"cpu: FAILED: .*{words}", done.stdout)


# Each shell is asked as its Tab key would ask. zsh completes only in a terminal, so its two builtins are stood in for.
ASKING = {
    "bash": 'source <(llmx completion bash); read -ra COMP_WORDS <<< "$LINE."; COMP_WORDS[-1]=${COMP_WORDS[-1]%.};'
    'COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _llmx llmx; printf "%s\\n" "${COMPREPLY[@]}"',
    "zsh": "compdef() {}; _files() {}; compadd() { print -l -- ${(P)2} }; source <(llmx completion zsh);"
    'words=("${(@s: :)LINE}"); CURRENT=$#words; _llmx',
    "fish": 'cd (mktemp -d); llmx completion fish | source; complete -C "$LINE"; rmdir $PWD',
}


@pytest.mark.parametrize("shell", ASKING)
def test_completion(shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    for line, choices in {
        "llmx t": {"train", "tokenize"},
        "llmx help pl": {"plot"},
        "llmx train --time": {"--time-budget"},
        "llmx train --learn": {"--learning-rate"},
        "llmx generate --device ": {"cpu", "cuda"},
        "llmx train --out run -k c": {"cosine", "constant"},
        "llmx train --text ": set(),
        "llmx nonsense --x": set(),
    }.items():
        done = run(shell, "-c", ASKING[shell], LINE=line, PATH=f"{ROOT}:{os.environ['PATH']}")
        assert (set(done.stdout.split()), done.stderr) == (choices, ""), line
