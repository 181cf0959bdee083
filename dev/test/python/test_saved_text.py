"""Text as people save it reaches every command as the clean text does, or is refused with advice that works."""

import json
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
LINE = "Le café coûte 3 €, dit “Zoë”."
TINY = "--vocab-size 257 --layers 1 --channels 16 -b 2 -t 16 -x 1 -s 0 -v 0 --threads 1"


def llmx(folder, words, fails=False):
    command = [ROOT / "llmx", "--device", "cpu", *words.split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
    assert done.returncode == int(fails), done.stderr
    return done


def trained_tokens(folder, name, flags=""):
    llmx(folder, f"train --text {name} --out {name}.run {TINY} {flags}")
    return (folder / f"{name}.run/tokens/train_000000.bin").read_bytes()


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("windows.txt", ((LINE + "\r\n") * 100).encode("cp1252"), "--encoding windows-1252 --split line"),
        ("wide.txt", ((LINE + "\n") * 100).encode("utf-16le"), "--encoding utf-16le --split line"),
        ("other.jsonl", (json.dumps({"body": LINE + "\n"}) + "\n\n").encode() * 100, "--field body"),
    ],
    ids=["windows-1252", "utf-16", "field"],
)
def test_train_takes_the_flag_that_its_refusal_names(tmp_path, name, content, flags):
    (tmp_path / "clean.jsonl").write_text((json.dumps({"text": LINE + "\n"}) + "\n") * 100)
    (tmp_path / name).write_bytes(content)
    refusal = llmx(tmp_path, f"train --text {name} --out refused {TINY}", fails=True).stderr
    assert name in refusal and flags.split()[0] in re.findall(r"--[a-z]+", refusal)
    assert trained_tokens(tmp_path, name, flags) == trained_tokens(tmp_path, "clean.jsonl")


def test_reading_flags_are_never_ignored(tmp_path):
    (tmp_path / "a.txt").write_text(LINE * 100)
    assert "--field says how to read --text" in llmx(tmp_path, "train --data . --field body", fails=True).stderr
    both = llmx(tmp_path, f"train --text a.txt --out run {TINY} --raw --encoding latin1", fails=True)
    assert "cannot go with --encoding" in both.stderr
