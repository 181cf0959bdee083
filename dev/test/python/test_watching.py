"""What a run shows and writes down, read by TensorBoard's own reader, and the page of llmx plot."""

import fcntl
import json
import math
import os
import pty
import random
import re
import shutil
import struct
import subprocess
import termios
from html.parser import HTMLParser
from pathlib import Path

import pytest
from browser import BROWSER

ROOT = Path(__file__).resolve().parents[3]
HOSTILE = "</script><img src=x onerror=alert(1)> @RUNS@ **bold** \x1b[31m"
TRAIN = "train --text text.txt --vocab-size 257 --layers 1 --channels 16 -b 2 -t 16 -g 8 --threads 1"


def llmx(folder, words, *more, fails=False):
    command = [ROOT / "llmx", "--device", "cpu", *words.split(), *more]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
    assert done.returncode == int(fails), done.stderr
    return done


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `run`, which lost steps 11 to 20 and did them again."""
    folder = tmp_path_factory.mktemp("watch")
    (folder / "text.txt").write_text("Rivers run down to the sea, and clouds carry them back.\n" * 200)
    llmx(folder, f"{TRAIN} --out run -x 20 -v 5 -s 10 -n 10 --prompt", HOSTILE)
    (folder / "run/DONE_00000020").unlink()
    (folder / "resumed.txt").write_text(llmx(folder, "train --resume run --threads 1").stdout)
    return folder


def metrics(folder, kind):
    rows = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["kind"] == kind]


def test_metrics_hold_each_step_once_as_it_was_printed(folder):
    steps = metrics(folder, "train")
    assert [(row["step"], row["tokens"]) for row in steps] == [(step, 32 * step) for step in range(1, 21)]
    assert [row["seconds"] for row in steps] == sorted(row["seconds"] for row in steps)
    printed = re.findall(r"\| loss (\S+) .*norm (\S+) .*lr (\S+)", (folder / "resumed.txt").read_text())
    for row, (loss, norm, rate) in zip(steps[10:], printed, strict=True):
        assert row["loss"] == pytest.approx(float(loss), abs=1e-6)
        assert (row["grad_norm"], row["lr"]) == pytest.approx((float(norm), float(rate)), rel=5e-3)
    assert [row["step"] for row in metrics(folder, "val")] == [0, 5, 10, 15, 20]


def test_tensorboard_reads_the_events(folder):
    reader = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    from tensorboard import plugin_util
    from tensorboard.util.tensor_util import make_ndarray

    events = reader.EventAccumulator(str(folder / "run"), {"tensors": 0})
    events.Reload()
    for tag, kind, field in (
        ("train/loss", "train", "loss"),
        ("train/lr", "train", "lr"),
        ("train/grad_norm", "train", "grad_norm"),
        ("speed/tokens_per_second", "train", "tokens_per_second"),
        ("val/loss", "val", "val_loss"),
    ):
        assert events.SummaryMetadata(tag).plugin_data.plugin_name == "scalars"
        found = [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]
        assert found == [(row["step"], pytest.approx(row[field])) for row in metrics(folder, kind)]
    assert events.SummaryMetadata("sample").plugin_data.plugin_name == "text"
    assert [event.step for event in events.Tensors("sample")] == [10, 20]
    shown = plugin_util.markdown_to_safe_html(make_ndarray(events.Tensors("sample")[-1].tensor_proto).item())
    assert "&lt;img src=x" in shown and "**bold** \\x1b[31m" in shown


def test_a_terminal_gets_a_bar_and_no_control_character_of_the_model(folder):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    command = [ROOT / "llmx-cpu", *f"{TRAIN} --out shown -x 1e8 -u 1 -s 50 --prompt".split(), HOSTILE]
    process = subprocess.Popen(command, cwd=folder, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm"})
    os.close(theirs)
    shown, bar = "", r"\r\[[#.]+\] \d+%, ETA \w+, loss [\d.]+, \d+ tok/s, \d+% of peak\x1b\[K"
    try:
        while not (re.search(bar, shown) and "\\x1b[31m" in shown):
            shown += os.read(ours, 65536).decode(errors="replace")
            assert len(shown) < 1e6
    finally:
        process.kill()
        process.wait()
        os.close(ours)
    assert "| loss" not in shown
    assert not re.search(r"\x1b(?!\[K|\[?$)", shown)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.tags and self.tags[-1][1].get("id") == "runs" and data.strip():
            self.runs = json.loads(data)


def plot(folder, *arguments):
    return Page(llmx(folder, "plot --out -", *arguments).stdout)


def test_the_page_holds_its_runs_as_data(folder):
    name = "<b>a&amp;\"'<!--"
    shutil.copytree(folder / "run", folder / name)
    page = plot(folder, name, "run/main.log", "-d", "32")
    assert not [tag for tag, attributes in page.tags if tag in ("img", "b", "link") or "src" in attributes]
    ours, from_log = page.runs
    assert ours["name"] == name and ["--prompt", HOSTILE] in ours["settings"]
    assert [sample["text"] for sample in ours["samples"]] == [row["text"] for row in metrics(folder, "sample")]
    assert ours["series"]["loss"]["mean"] == [row["loss"] for row in metrics(folder, "train")]
    for series in ("loss", "val_loss"):
        assert from_log["series"][series]["tokens"] == ours["series"][series]["tokens"]
        assert from_log["series"][series]["mean"] == pytest.approx(ours["series"][series]["mean"], abs=6e-5)


def test_a_long_log_is_thinned_without_losing_a_spike(tmp_path):
    losses = [3 + math.sin(step) for step in range(50_000)]
    losses[12_345], losses[40_000] = 99, math.nan
    lines = [f"s:{step} trl:{loss:.4f} lr:0.000600 norm:1.00\n" for step, loss in enumerate(losses)]
    # As llm.c leaves it after a resume, and in the middle of a write.
    (tmp_path / "main.log").write_text("".join(lines[:30_000] + lines[25_000:]) + "s:50000 tr")
    loss = plot(tmp_path, ".").runs[0]["series"]["loss"]
    assert len(loss["step"]) <= 4000 and loss["step"] == sorted(set(loss["step"])) and loss["step"][-1] == 50_000
    assert loss["high"][12_345 // loss["width"]] == 99 and loss["broken"] == [40_000 // loss["width"]]


@pytest.mark.parametrize("name", ["metrics.jsonl", "main.log"])
def test_a_torn_line_costs_only_itself_and_the_line_that_it_runs_into(folder, tmp_path, name):
    lines = (folder / "run" / name).read_bytes().splitlines(keepends=True)
    whole = plot(folder, f"run/{name}").runs[0]["series"]["loss"]
    chooser = random.Random(0)
    for rest in (b"", b"\xe2\x82", bytes(4096)):  # nothing, half a character, and what a crash leaves
        for at in (0, *chooser.sample(range(len(lines) - 2), 3)):
            torn = lines[at][: chooser.randrange(2, len(lines[at]) - 1)] + rest
            (tmp_path / name).write_bytes(b"".join([*lines[:at], torn, *lines[at + 1 :]]))
            done = llmx(tmp_path, f"plot --out - {name}")
            assert f"a damaged line: {name} line {at + 1}" in done.stderr
            loss = Page(done.stdout).runs[0]["series"]["loss"]
            assert len(loss["step"]) >= 18
            assert set(zip(loss["step"], loss["mean"], strict=True)) <= set(
                zip(whole["step"], whole["mean"], strict=True)
            )


def test_a_log_that_an_editor_saved_plots_the_same(folder, tmp_path):
    text = (folder / "run/main.log").read_text()
    for encoding, end in (("utf-8", "\r\n"), ("utf-8-sig", "\n"), ("utf-16", "\r\n")):
        (tmp_path / "main.log").write_bytes(text.replace("\n", end).encode(encoding))
        assert plot(tmp_path, ".").runs[0]["series"] == plot(folder, "run/main.log").runs[0]["series"]


def test_plot_refuses_by_name(folder):
    (folder / "odd.log").write_text("\nhello \x1b[31m\n")
    for arguments, words in {
        "": "name one run",
        "nowhere": "nowhere",
        "run/tokens": "holds neither",
        "odd.log": "odd.log line 2",
        "run -o run/metrics.jsonl": "is part of run",
    }.items():
        refusal = llmx(folder, f"plot {arguments}", fails=True).stderr
        assert words in refusal and "\x1b" not in refusal


@pytest.mark.skipif(not BROWSER, reason="neither Chromium nor Chrome is installed")
def test_a_browser_draws_the_page(folder):
    llmx(folder, "plot run run/main.log -d 32")
    command = [BROWSER, "--headless", "--no-sandbox", f"--user-data-dir={folder}/browser", "--dump-dom"]
    drawn = subprocess.run([*command, folder / "plot.html"], capture_output=True, text=True, timeout=120).stdout
    tags = Page(drawn).tags
    lines = [attributes["points"] for tag, attributes in tags if tag == "polyline"]
    assert [tag for tag, _ in tags].count("svg") == 5 and "img" not in dict(tags)
    assert sorted(len(line.split()) for line in lines) == [5] * 3 + [20] * 8 and "NaN" not in "".join(lines)
