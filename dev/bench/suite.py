"""Times training on a GPU beside torch.compile, and writes the table and the chart of docs/benchmarks.md.

usage: python -m dev.bench.suite --tokenizer GPT2_FOLDER [CASE...]    after `make llmx train_gpt2cu` and
                                                                      `make -C dev/cuda attention`
Results are kept in --results, so cases can be run a few at a time. All of them take about seven minutes on an H100.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dev.bench import python_corpus, suite_report, train
from dev.bench.suite_report import Results
from dev.reference import llmc_files

ROOT = train.ROOT
TRAINER = ROOT / "train_gpt2cu"
STEP_LINE = re.compile(r"step .*\| loss ([\w.]+) .*\| ([\d.]+) ms")
SUSTAINED_SECONDS, RIVAL_SECONDS = 20, 5
SEQ_LEN = 1024
ATTENTION_SHAPE = (64, 12, 1024, 64)


@dataclass(frozen=True)
class Speed:
    model: str
    batch_size: int
    step_tokens: int
    flags: str = "-r 0"
    compile_mode: str | None = None  # of the baseline, if there is one
    seconds: float = SUSTAINED_SECONDS


SPEEDS = {
    "d12": Speed("d12", 64, 524288, compile_mode="default"),
    "fp8": Speed("d12", 64, 524288, "-r 0 --fp8"),
    "b4": Speed("d12", 4, 4096, compile_mode="reduce-overhead"),
    "d48": Speed("d48", 16, 131072),
    "llama": Speed("llama-135m", 16, 65536, compile_mode="default"),
    "small": Speed("d12", 1, 1024, "-r 3 -w 0", seconds=5),
}
CASES = [*SPEEDS, "attention"]


# ---- Ours


def trainer(corpus: Path, flags: str, timed_seconds: float) -> tuple[list[float], str]:
    """Each step's milliseconds, and the whole output. It is stopped after `timed_seconds` of steps past the warm-up."""
    command = [str(TRAINER), "--data", str(corpus), "-t", str(SEQ_LEN), "-s", "0", *flags.split()]
    steps: list[float] = []
    lines, loss, timed_ms = [], math.nan, 0.0
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout or ():
            lines.append(line)
            if timed_ms < 1000 * timed_seconds and (step := STEP_LINE.match(line)):
                loss = float(step[1])
                steps.append(float(step[2]))
                timed_ms += steps[-1] if len(steps) > train.WARM_UP_STEPS else 0
                if timed_ms >= 1000 * timed_seconds:
                    process.terminate()
    output = "".join(lines)
    if "error:" in output or len(steps) <= train.WARM_UP_STEPS or not math.isfinite(loss):
        sys.exit(f"error: train_gpt2cu {flags} failed:\n{output[-1000:]}")
    return steps, output


def our_speed(corpus: Path, case: Speed) -> dict[str, float]:
    shape = " ".join(train.model_of(case.model)[1])
    flags = f"{shape} -b {case.batch_size} -d {case.step_tokens} {case.flags} -v 0 -x 100000 -u 100"
    steps, output = trainer(corpus, flags, case.seconds)
    timed = steps[train.WARM_UP_STEPS :]
    return {
        "speed": 1000 * case.step_tokens / statistics.mean(timed),
        "seconds": sum(timed) / 1000,
        "mib": float(re.findall(r"device memory in use.*?(\d+) MiB", output)[0]),
    }


def our_attention() -> dict[str, float]:
    shape = "x".join(map(str, ATTENTION_SHAPE))
    calls = 1000 * SUSTAINED_SECONDS  # of a millisecond or more; the lab replays eight at a time
    command = [str(ROOT / "dev/cuda/attention"), "both", "3", "--shape", f"{shape}x1", "--repeats", str(calls // 8)]
    began = time.perf_counter()
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return {"ms": float(output.splitlines()[-1].split()[1]) / 1000, "seconds": time.perf_counter() - began}


# ---- PyTorch. Each baseline has a process, so that all compile at once, and then waits for its turn.


def training_step(corpus: Path, case: Speed) -> Callable[[], float]:
    args = argparse.Namespace(**vars(case), device="cuda", seq_len=SEQ_LEN)
    return train.Rival(args, llmc_files.read_shard(min(corpus.glob("train_*.bin")))[: 1 << 24]).step


def attention_step() -> Callable[[], float]:
    q, k, v, dout = (4 * torch.rand(ATTENTION_SHAPE, device="cuda", dtype=torch.bfloat16) - 2 for _ in range(4))
    inputs = [tensor.requires_grad_() for tensor in (q, k, v)]

    def step(calls: int = 100) -> float:
        began = time.perf_counter()
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            for _ in range(calls):
                out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
                torch.autograd.grad(out, inputs, dout)
        torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - began) / calls

    return step


def serve_rival(name: str, corpus: Path, pipe: Connection) -> None:
    torch.set_float32_matmul_precision("high")
    step = attention_step() if name == "attention" else training_step(corpus, SPEEDS[name])
    for _ in range(train.WARM_UP_STEPS + 1):
        step()
    torch.cuda.empty_cache()
    pipe.send("ready")
    pipe.recv()
    step()
    steps, deadline = [], time.perf_counter() + RIVAL_SECONDS
    while time.perf_counter() < deadline:
        steps.append(step())
    pipe.send((statistics.mean(steps), torch.cuda.max_memory_reserved() / 2**20))


def time_rivals(names: list[str], corpus: Path) -> Results:
    """They have all ended on return, so that the GPU's memory in use is then ours alone."""
    context = multiprocessing.get_context("spawn")
    rivals = {}
    for name in names:
        ours, theirs = context.Pipe()
        process = context.Process(target=serve_rival, args=(name, corpus, theirs))
        process.start()
        theirs.close()
        rivals[name] = process, ours
    for name, (_, pipe) in rivals.items():
        print(f"waiting for PyTorch to compile {name}", file=sys.stderr)
        pipe.recv()
    results: Results = {}
    for name, (process, pipe) in rivals.items():
        pipe.send("go")
        ms, mib = pipe.recv()
        process.join()
        speed = {"rival speed": 1000 * SPEEDS[name].step_tokens / ms} if name in SPEEDS else {}
        results[name] = {"rival ms": ms, "rival mib": mib, **speed}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--tokenizer", type=Path, help="GPT-2's; needed until the corpus is made")
    parser.add_argument("--corpus", type=Path, default=ROOT / "build/python-corpus")
    parser.add_argument("--results", type=Path, default=ROOT / "build/benchmarks.json")
    parser.add_argument("--no-rivals", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    if not any(args.corpus.glob("val_*.bin")):
        if not args.tokenizer:
            parser.error("--tokenizer is needed to make the corpus")
        print(python_corpus.make(args.tokenizer, args.corpus, python_corpus.site_packages()), file=sys.stderr)

    cases = args.cases or CASES
    results: Results = json.loads(args.results.read_text()) if args.results.exists() else {}

    def record(name: str, figures: dict[str, float]) -> None:
        print(name, figures, file=sys.stderr)
        results.setdefault(name, {}).update(figures)
        args.results.write_text(json.dumps(results, indent=1))

    with_rivals = [name for name in cases if name == "attention" or (name in SPEEDS and SPEEDS[name].compile_mode)]
    for name, figures in time_rivals([] if args.no_rivals else with_rivals, args.corpus).items():
        record(name, figures)
    for name in cases:
        record(name, our_speed(args.corpus, SPEEDS[name]) if name in SPEEDS else our_attention())
    setting = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    print(suite_report.write(results, setting, ROOT / "docs"))


if __name__ == "__main__":
    main()
