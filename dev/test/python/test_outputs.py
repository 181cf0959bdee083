"""No command replaces what it reads, what it did not write or what is in use; and what it prints is safe to show."""

import json
import os
import re
import resource
import shlex
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[3]
LLMX = [str(ROOT / "llmx"), "--device", "cpu"]
SMALL = "--layers 1 --channels 16 --heads 1 --context 16 -b 2 -s 0 --threads 1"
# Each command that writes one named file, with an input of its own.
WRITERS = {
    "generate -m hf --prompt-file short.txt -n 1 --logits": "short.txt",
    "eval -m hf --text short.txt --logits": "short.txt",
    "eval -m hf --hellaswag rows.jsonl --choices": "rows.jsonl",
    "plot run/main.log --out": "run/main.log",
}


def llmx(words, *more, fails=False, **options):
    """Returns what it said on stderr."""
    options = {"stdout": subprocess.DEVNULL, "stdin": subprocess.DEVNULL, **options}
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run([*LLMX, *words.split(), *more], stderr=subprocess.PIPE, env=env, timeout=60, **options)
    assert done.returncode == int(fails), done.stderr
    return done.stderr.decode()


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def refusal(words, *more, **options):
    """Asserts that it also changed no file."""
    before = contents()
    message = llmx(words, *more, fails=True, **options)
    assert contents() == before
    return message


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Two texts with different tokenizers, and a run on one of them with its export."""
    folder = tmp_path_factory.mktemp("outputs")
    (folder / "a.txt").write_text("".join(f"line {i} of a plain text.\n\n" for i in range(300)))
    (folder / "b.txt").write_text("".join(f"wholly unrelated, quirky words: {i}\n\n" for i in range(300)))
    (folder / "short.txt").write_text("a plain")
    (folder / "rows.jsonl").write_text(json.dumps({"ctx": "a", "endings": list("abcd"), "label": 1}) + "\n")
    for name in "ab":
        llmx(f"prepare {name}.txt --vocab-size 270 --out {name}", cwd=folder)
    llmx(f"train --data a --out run -x 4 -n 2 -k linear -q 0 {SMALL}", cwd=folder)
    llmx(f"train --data b --out other -x 1 {SMALL}", cwd=folder)
    llmx("convert run hf --to hf", cwd=folder)
    return folder


@pytest.fixture(autouse=True)
def workspace(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "here"))


@pytest.mark.parametrize(("command", "source"), WRITERS.items())
def test_a_named_file_is_replaced_only_if_the_command_wrote_it(command, source):
    os.symlink(source, "soft")
    os.link(source, "hard")
    os.symlink(".", "again")
    for alias in (source, "soft", "hard", f"again/run/../{source}", os.path.abspath(source)):
        assert "being read" in refusal(command, alias)
    np.save("mine.npy", np.zeros((2, 3), np.float32))
    Path("mine.html").write_text("<!DOCTYPE html><title>mine</title>")
    for path in ("mine.npy", "mine.html", "hf/model.safetensors", "hf/tokenizer.json", "a/val_000000.bin", "run"):
        assert path in refusal(command, path)

    Path("empty").touch()
    os.symlink("empty", "link")
    for _ in range(2):
        llmx(command, "link")
    assert Path("link").is_symlink() and Path("empty").stat().st_size > 0


@pytest.mark.parametrize(
    "command", [*WRITERS, "convert run --to gguf", "convert run --to llmc", "convert run --to llmx"]
)
def test_pipes_and_devices_are_written_to(command):
    name = "out.safetensors" if command.endswith("llmx") else "out"
    llmx(command, name)
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(Path("pipe").read_bytes)
        try:
            llmx(command, "pipe")
        finally:
            os.close(os.open("pipe", os.O_RDWR))  # lets the reader go if nothing was written
    assert received.result() == Path(name).read_bytes() and stat.S_ISFIFO(os.stat("pipe").st_mode)
    os.symlink("/dev/full", "full")
    assert "No space left" in llmx(command, "full", fails=True) and Path("full").is_symlink()


@pytest.mark.parametrize(
    "command",
    [
        "generate -m hf -n 2 --ids",
        "eval -m hf --text short.txt",
        "eval -m hf --text short.txt --json",
        "tokenize --tokenizer hf short.txt",
        "prepare a.txt --tokenizer a --out new",
        "plot run --out -",
        "completion bash",
        "train --help",
        "--version",
        f"train --data a --out new -x 1 {SMALL}",
    ],
)
def test_losing_stdout_is_an_error(command):
    with open("/dev/full", "w") as full:
        assert "cannot write to stdout" in llmx(command, stdout=full, fails=True)
    assert "cannot write to stdout" in llmx(command, preexec_fn=lambda: os.close(1), fails=True)
    assert Path("new/DONE_00000001").exists() == command.startswith("train --data")  # the run itself is not lost


def test_a_redirection_onto_an_input_or_a_log_is_refused():
    with open("short.txt", "a") as appended:
        for command in ("tokenize --tokenizer hf", "eval -m hf --text", "prepare --tokenizer a --out new"):
            assert "being read" in refusal(command, "short.txt", stdout=appended)
    with open("short.txt") as text:
        assert "being read" in refusal("eval -m hf --text - --logits short.txt", stdin=text)
    os.mkdir("new")
    with open("new/main.log", "w") as log:
        assert "stdout" in refusal(f"train --data a --out new -x 1 {SMALL}", stdout=log)


@pytest.mark.parametrize("name", ["main.log", "metrics.jsonl", "tokenizer.json", "tokenizer_config.json"])
def test_a_run_refuses_to_replace_a_users_file(name):
    os.mkdir("mine")
    shutil.copy(f"b/{name}" if name.startswith("tokenizer") else "rows.jsonl", f"mine/{name}")
    assert f"mine/{name}" in refusal(f"train --data a --out mine -x 1 {SMALL}")


def test_a_run_keeps_models_and_tokenizers_that_it_finds():
    assert "Hugging Face model" in refusal("train --model hf --text a.txt --out hf -x 1")
    llmx("convert run run/final.bin --no-tokenizer")
    assert "run/final.bin would lose its tokenizer" in refusal(f"train --data b --out run -x 1 {SMALL}")

    os.mkdir("kept")  # weights without the rest of their checkpoint, and then a tokenizer without a model
    for name in ("model_00000002.bin", "tokenizer.json", "main.log"):
        shutil.copy(f"run/{name}", "kept")
    for data, name, aside in (("a", "model_00000002.bin", "previous_1"), ("b", "tokenizer.json", "previous_2")):
        assert aside in llmx(f"train --data {data} --out kept -x 2 -n 0 {SMALL}")
        assert Path("kept", aside, name).read_bytes() == Path("run", name).read_bytes()


def test_resuming_changes_only_the_runs_own_files():
    shutil.copytree("run", "linked", copy_function=os.link)
    llmx("convert linked/model_00000002.bin linked/model_00000002.safetensors")
    Path("linked/state_00000002_notes.bin").write_text("mine")
    before = contents("run")
    llmx("train --resume linked -x 8 -nk 1")
    assert contents("run") == before
    left = sorted(path.name for path in Path("linked").glob("*_00000002[._]*") if path.suffix != ".json")
    assert left == ["model_00000002.safetensors", "state_00000002_notes.bin"]
    llmx("convert run linked/best.safetensors")
    assert "best.safetensors" in refusal("train --resume linked -x 9 --keep-best 1")


def test_logs_may_be_devices_and_a_failed_write_leaves_whole_lines():
    os.mkdir("quiet")
    for name in ("main.log", "metrics.jsonl"):
        os.symlink("/dev/null", f"quiet/{name}")
    for _ in range(2):
        assert "cannot write" not in llmx(f"train --data a --out quiet -x 1 {SMALL}")
    assert Path("quiet/main.log").is_char_device() and Path("quiet/metrics.jsonl").is_char_device()

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    assert "training goes on" in llmx(f"train --data a --out cut -x 150 -n 0 -v 0 {SMALL}", preexec_fn=limit)
    assert 50 < len([json.loads(line) for line in Path("cut/metrics.jsonl").read_text().splitlines()]) < 150


def test_prepare_keeps_what_is_not_its_own():
    llmx(f"train --data a --out a -x 1 {SMALL}")
    assert "would lose its tokenizer" in refusal("prepare b.txt --vocab-size 270 --out a")
    llmx("prepare b.txt --tokenizer a --out a")
    llmx("prepare a.txt --vocab-size 270 --out a")  # which gives the same tokenizer again
    assert "being read" in refusal("prepare b/tokenizer.json --format text --vocab-size 270 --out b")

    for name in ("prepared.json", "train_000007.bin", "tokenizer.json", "hellaswag_val.bin", ".replaced/notes"):
        mine = Path(shutil.copytree("b", "copy"), name)
        mine.parent.mkdir(exist_ok=True)
        shutil.copy("a/tokenizer.json", mine)
        assert name.split("/")[0] in refusal("prepare b.txt --vocab-size 270 --hellaswag rows.jsonl --out copy")
        shutil.rmtree("copy")

    os.mkdir("mine")
    shutil.copy("a/tokenizer.json", "mine")
    llmx("prepare a.txt --tokenizer mine --out mine")
    assert "mine/tokenizer.json was not written by" in refusal("prepare b.txt --vocab-size 270 --out mine")


def test_force_does_not_reach_inputs_or_other_models():
    os.symlink("hf/model.safetensors", "link.safetensors")
    for arguments in ("hf link.safetensors", "hf hf/config.json --to gguf", "run run/model_00000002.bin"):
        assert "being read" in refusal(f"convert {arguments} --force")
    assert "holds a run" in refusal("convert other run --to hf --force")
    assert "lose their tokenizer" in refusal("convert other a --to hf --force")
    for _ in range(2):
        llmx("convert run run/x.safetensors --force")
    assert "run/x.safetensors would lose its tokenizer" in refusal("convert other run/x.bin --force")
    Path("run/x_generation_config.json").write_text('{"eos_token_id": 5}')
    assert "belongs to run/x.safetensors too" in refusal("convert run run/x.bin --force")
    Path("run/x_generation_config.json").unlink()
    llmx("convert run hf/lone.bin --no-tokenizer")
    assert "hf/lone.bin would lose its tokenizer" in refusal("convert other hf --to hf --force")

    Path("run/x_tokenizer.json").write_text(Path("run/x_tokenizer.json").read_text() + "\n\n")
    before = Path("run/x_tokenizer.json").read_bytes()
    llmx("convert run/x.safetensors run/x.bin --force")
    assert Path("run/x_tokenizer.json").read_bytes() == before

    snapshot = "cache/models--own--tiny/snapshots/1"
    shutil.copytree("hf", snapshot)
    for command in ("convert other --to hf --force", f"train --data a -x 1 {SMALL} --out"):
        assert "cache of downloads" in refusal(command, snapshot)


def test_a_live_runs_data_and_folder_are_left_alone():
    os.symlink("a", "alias")
    command = [*LLMX, *f"train --data alias --out live -x 100000000 -n 0 {SMALL}".split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as live:
        try:
            assert live.stdout.readline()  # it then blocks on this pipe, once that is full
            before = contents("a")
            for words, reason in {
                "prepare b.txt --vocab-size 270 --out a": "in use by a run",
                "convert run a/train_000000.bin --force": "in use by a run",
                "convert run live/tokenizer.json --to gguf --force": "training now",
                "convert run live --to hf --force": "another run",
                "prepare b.txt --vocab-size 270 --out live": "another run",
            }.items():
                assert reason in llmx(words, fails=True)
            assert contents("a") == before
            llmx("plot run --out live/plot.html")  # a new file there costs nothing
        finally:
            live.kill()
    llmx("prepare b.txt --vocab-size 270 --out a")


@pytest.mark.parametrize("name", ["it's a $HOME; (run)*", "\x1b[31mred\nline\u202e\x9b\udcff"])
def test_names_are_escaped_and_suggested_commands_can_be_pasted(name):
    shutil.copy("a.txt", f"{name}.txt")
    with open("stdout", "w") as out:
        said = llmx(f"train -x 2 --vocab-size 270 {SMALL} --text", f"{name}.txt", "--out", name, stdout=out)
        (suggested,) = re.findall(r"next: llmx (.*)", said)
        said += llmx("prepare --vocab-size 270 --hellaswag rows.jsonl a.txt --out", f"{name}.data", stdout=out)
        said += llmx("prepare --vocab-size 270 a.txt --out", f"{name}.data", stdout=out)
        said += llmx("convert", name, f"{name}.bin") + llmx("plot", name, "--out", f"{name}.html")
        said += llmx("eval -m hf --text", f"{name}.missing", fails=True)
        Path(name, "best.safetensors").write_text("cut short")
        said += llmx("generate -n 1 -m", name)
        said += (refused := llmx("train -t 8 --resume", name, fails=True))
    shown = said + Path("stdout").read_text()
    assert all(line.isprintable() and not line.startswith("line") for line in shown.split("\n"))

    again = re.findall(r"use (-e .*)", refused)[0]
    for words in (f"{suggested} -n 1", f"train -x 1 -b 2 -s 0 --data {shlex.quote(name + '/tokens')} {again}"):
        subprocess.run(["bash", "-c", f"{shlex.join(LLMX)} {words}"], check=True, capture_output=True)


def test_surprises_get_a_notice():
    text = f"train --text a.txt --vocab-size 270 {SMALL}"
    assert "will overrun --time-budget" in llmx(f"{text} --out brief --time-budget 0.001 -d 4096 -t 16")
    assert "overrun" not in llmx(f"{text} --out set --time-budget 0.001 -x 2")

    shutil.copytree("run", "gentle")
    said = llmx("train --resume run -x 40")  # its last step had a quarter of the peak, and the next has 0.9 of it
    assert "a finished run from 4 to 40 steps" in said and "jump from 7.5e-05 to 0.00027" in said
    assert "jump" not in llmx("train --resume gentle -x 40 -l 1e-4") + llmx("train --resume other -x 4")
