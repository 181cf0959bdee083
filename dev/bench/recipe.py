"""Measures the modern recipe on a GPU, and prints the tables of docs/benchmarks.md under "Time to quality".

usage: python -m dev.bench.recipe --corpus DIR [quality] [speed] [levers]     after `make llmx`
DIR comes from dev.bench.python_corpus. On an H200 the three parts take about two minutes, one, and two and a half.
"""

from __future__ import annotations

import argparse
import re
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from dev.bench.python_corpus import ROOT
from dev.bench.suite_report import markdown

VALIDATION_ROWS, SEQ_LEN, SEEDS = 1024, 1024, (0, 1, 2)
SMALL = "--layers 6 --channels 512"
LLAMA = "--arch llama --layers 30 --channels 576 --heads 9 --kv-heads 3 --hidden 1536"
QUALITY = [f"--arch modern {SMALL} -x 750", f"--arch speedrun {SMALL} -x 800"]
SPEED = ["--arch modern -x 400", "-e d12 --fp8 -r 0 -d 524288 -x 25", f"{LLAMA} -r 0 -d 524288 -x 14"]
# Each changes one thing in `--arch modern`.
LEVERS = [
    "",
    "--seed 1",
    "--embedding-lr -1 --head-lr -1",
    "--qk-norm none",
    "--embedding-norm 0",
    "--mlp swiglu",
    "--init gpt2 --embedding-lr 0.005",
    "--muon-iteration jordan",
    "--sampled-softmax 1",
    "--short-window 0",
    "--short-window 128",
    "--fp8=0",
    "--document-masks 1",
    "--logit-cap 15",
    "--key-shift 1 --rope-theta 1024",
    "--value-embeddings 3",
    "--arch speedrun",
]


@dataclass(frozen=True)
class Outcome:
    loss: float
    seconds: float  # of every step, with the first, which chooses kernels and records graphs
    tokens: int
    steady_speed: float  # tokens a second without that step


def train(corpus: Path, flags: str, batch: int = 64) -> Outcome:
    """Validation is the first 1,024 rows, with the full softmax."""
    fixed = f"-t {SEQ_LEN} -b {batch} -m {VALIDATION_ROWS // batch} -v 100000 -s 0 --val-order first"
    command = [str(ROOT / "llmx"), "train", "--device", "cuda", "--data", str(corpus), *fixed.split(), *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"error: llmx train {flags} failed:\n{done.stderr}")
    steps = [float(ms) for ms in re.findall(r"^step .*\| ([\d.]+) ms", done.stdout, re.M)]
    step_tokens = int(given[1]) if (given := re.search(r"-d (\d+)", flags)) else batch * SEQ_LEN
    loss = float(re.findall(r"^val loss (\S+)", done.stdout, re.M)[-1])
    outcome = Outcome(
        loss, sum(steps) / 1000, len(steps) * step_tokens, 1000 * step_tokens / statistics.mean(steps[1:])
    )
    print(flags, outcome, file=sys.stderr)
    return outcome


def quality(corpus: Path) -> str:
    rows = []
    for flags in QUALITY:
        runs = [train(corpus, f"{flags} --seed {seed}") for seed in SEEDS]
        losses = f"{statistics.mean(run.loss for run in runs):.3f}"
        each = ", ".join(f"{run.loss:.3f}" for run in runs)
        rows.append([f"`{flags}`", losses, each, f"{statistics.mean(run.seconds for run in runs):.1f}"])
    return markdown(["Trainer", "Validation loss", "By seed", "Seconds"], rows)


def speed(corpus: Path) -> str:
    runs = {flags: train(corpus, flags) for flags in SPEED}
    rows = [
        [f"`{flags}`", *(f"{rate / 1000:,.0f}k" for rate in (run.tokens / run.seconds, run.steady_speed))]
        for flags, run in runs.items()
    ]
    return markdown(["Flags", "tok/s", "After the first step"], rows)


def levers(corpus: Path) -> str:
    base = f"--arch modern {SMALL} -x 600 --short-window 256"
    runs = {flags: train(corpus, f"{base} {flags}", batch=32) for flags in LEVERS}
    rows = [[f"`{flags}`" if flags else "none", f"{run.loss:.3f}", f"{run.seconds:.1f}"] for flags, run in runs.items()]
    return markdown(["Change", "Validation loss", "Seconds"], rows)


def main() -> None:
    parts = {"quality": quality, "speed": speed, "levers": levers}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--corpus", type=Path, required=True)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    for name in args.parts or parts:
        print(parts[name](args.corpus), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
