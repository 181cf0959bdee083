"""Times our trainer beside PyTorch, taking turns, on the same tokens and the same processors.

python -m dev.bench.train                  the CPU: d12 at 4x64 in fp32, against eager PyTorch
python -m dev.bench.train --device cuda    the GPU: d12 at 64x1024, 524,288 tokens a step, against torch.compile in bf16

PyTorch gets fused attention, fused AdamW and a padded vocabulary. Both sides clip, and wait for each step's loss.
"""

from __future__ import annotations

import argparse
import os
import re
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from dev.reference import llmc_files
from dev.reference.config import Config, family_config
from dev.reference.model import Transformer
from dev.reference.write import positive

ROOT = Path(__file__).resolve().parents[2]
SHAPES = {"d6": (6, 384, 6), "d12": (12, 768, 12), "d24": (24, 1024, 16), "d36": (36, 1280, 20), "d48": (48, 1600, 25)}
LEARNING_RATE, WEIGHT_DECAY = 1e-4, 0.1
WARM_UP_STEPS = 2


@dataclass
class Timings:
    name: str
    rounds: list[list[float]] = field(default_factory=list)  # milliseconds a step
    peak_mib: float = 0

    def row(self, step_tokens: int) -> str:
        steps = [ms for steps in self.rounds for ms in steps]
        median, spread = statistics.median(steps), f"{min(steps):.1f} to {max(steps):.1f}"
        speed = 1000 * step_tokens / median
        return f"| {self.name} | {median:.1f} | {spread} | {speed:,.0f} | {self.peak_mib:,.0f} |"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("-e", "--model", choices=[*SHAPES, "llama-135m"], default="d12")
    add("-b", "--batch-size", type=positive)
    add("-t", "--seq-len", type=positive)
    add("-d", "--step-tokens", type=positive, help="with -b or -t and without this, one micro-batch a step")
    add("--rounds", type=positive, default=3, help="turns that each side takes (%(default)s)")
    add("--steps", type=positive, default=4, help="timed steps in a turn, after two that are not (%(default)s)")
    add("--tokens", type=Path, metavar="SHARD", help="by default, Python's own library as `llmx prepare` encodes it")
    add("--trainer", type=Path, help="by default train_gpt2 or train_gpt2cu in the checkout")
    add("--compile-mode", default="default", help="torch.compile's mode on the GPU, or `eager` (%(default)s)")
    add("flags", nargs="*", help="after --, more flags for our trainer")
    args = parser.parse_args()
    gpu = args.device == "cuda"
    accumulation = 8 if gpu and not (args.batch_size or args.seq_len) else 1
    args.batch_size = args.batch_size or (64 if gpu else 4)
    args.seq_len = args.seq_len or (1024 if gpu else 64)
    args.step_tokens = args.step_tokens or accumulation * args.batch_size * args.seq_len
    args.trainer = (args.trainer or ROOT / ("train_gpt2cu" if gpu else "train_gpt2")).resolve()
    if args.step_tokens % (args.batch_size * args.seq_len):
        parser.error(f"-d {args.step_tokens} is not a multiple of -b times -t")
    if gpu and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch sees no GPU")
    return args


def model_of(name: str) -> tuple[Config, list[str]]:
    """The configuration, and the flags that give it to our trainer."""
    if name in SHAPES:
        return family_config("gpt2", *SHAPES[name]), ["-e", name]
    flags = "-e d12 --arch llama --layers 30 --channels 576 --heads 9 --kv-heads 3 --hidden 1536"
    return replace(family_config("llama", 30, 576, 9, kv_heads=3, hidden=1536), tied_head=True), flags.split()


def run(command: list[str], folder: Path) -> tuple[str, float]:
    """Its output, and its peak resident memory in MiB."""
    if not Path(command[0]).exists():
        sys.exit(f"error: {command[0]} is not built; run make {Path(command[0]).name}")
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as child:
        lines, peak_kib = [], 0
        for line in child.stdout or ():
            lines.append(line)
            peak_kib = max(peak_kib, peak_resident_kib(child.pid))
    if child.returncode != 0:
        sys.exit(f"error: {' '.join(command)} failed:\n{''.join(lines[-10:])}")
    return "".join(lines), peak_kib / 1024


def peak_resident_kib(pid: int) -> int:
    """Not getrusage's figure, which counts the parent's memory from before the exec."""
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) if found else 0


def real_tokens(args: argparse.Namespace, folder: Path) -> Tensor:
    if args.tokens:
        return llmc_files.read_shard(args.tokens)
    sources = sorted(map(str, Path(sysconfig.get_path("stdlib")).glob("*.py")))
    run([str(ROOT / "llmx"), "prepare", *sources, "--out", "prepared", "--vocab-size", "50257"], folder)
    return llmc_files.read_shard(min(folder.glob("prepared/train_*.bin")))


def time_ours(args: argparse.Namespace, shard: Path, timings: Timings) -> None:
    options = {"-i": shard, "-j": shard, "-b": args.batch_size, "-t": args.seq_len, "-d": args.step_tokens}
    options |= {"-x": WARM_UP_STEPS + args.steps, "-l": LEARNING_RATE, "-c": WEIGHT_DECAY, "-r": 0, "-v": 0, "-s": 0}
    options |= {"--threads": torch.get_num_threads()}
    words = [str(word) for pair in options.items() for word in pair]
    output, resident = run([str(args.trainer), *model_of(args.model)[1], *words, *args.flags], shard.parent)
    timings.rounds.append([float(ms) for ms in re.findall(r"^step .*\| ([\d.]+) ms", output, re.M)][WARM_UP_STEPS:])
    on_device = re.search(r"device memory in use.*?(\d+) MiB", output)
    timings.peak_mib = float(on_device[1]) if on_device and args.device == "cuda" else resident


class Rival:
    def __init__(self, args: argparse.Namespace, tokens: Tensor) -> None:
        config = model_of(args.model)[0]
        self.args, self.tokens, self.position = args, tokens.to(args.device), 0
        self.on_gpu = args.device == "cuda"
        self.model = Transformer(replace(config, vocab_size=config.padded_vocab_size))
        for weight in self.model.parameters():
            if weight.dim() == 2:
                torch.nn.init.normal_(weight, std=0.02)
        self.model.to(args.device)
        self.optimizer = self.model.optimizer(LEARNING_RATE, WEIGHT_DECAY)
        compiled = self.on_gpu and args.compile_mode != "eager"
        self.loss = torch.compile(self.model.loss, mode=args.compile_mode) if compiled else self.model.loss
        self.timings = Timings(
            f"PyTorch {torch.__version__}, {f'compiled, {args.compile_mode}' if compiled else 'eager'}"
        )

    def next_batch(self) -> tuple[Tensor, Tensor]:
        count = self.args.batch_size * self.args.seq_len
        first = self.position if self.position + count < len(self.tokens) else 0
        self.position = first + count
        inputs, targets = (self.tokens[start : start + count] for start in (first, first + 1))
        return inputs.view(self.args.batch_size, -1).clone(), targets.view(self.args.batch_size, -1).clone()

    def step(self) -> float:
        began = time.perf_counter()
        micro_batches = self.args.step_tokens // (self.args.batch_size * self.args.seq_len)
        self.optimizer.zero_grad()
        for _ in range(micro_batches):
            with torch.autocast("cuda", torch.bfloat16, enabled=self.on_gpu):
                loss = self.loss(*self.next_batch())
            torch.autograd.backward(loss / micro_batches)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        if not loss.isfinite().item():
            sys.exit("error: PyTorch's loss is not finite")
        return 1000 * (time.perf_counter() - began)

    def take_turn(self) -> None:
        self.timings.rounds.append([self.step() for _ in range(WARM_UP_STEPS + self.args.steps)][WARM_UP_STEPS:])
        if self.on_gpu:
            self.timings.peak_mib = torch.cuda.max_memory_reserved() / 2**20
            torch.cuda.empty_cache()  # room for our turn
        else:
            self.timings.peak_mib = peak_resident_kib(os.getpid()) / 1024


def main() -> None:
    args = parse_arguments()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.set_float32_matmul_precision("high" if args.device == "cuda" else "highest")
    ours = Timings("llmx")
    with tempfile.TemporaryDirectory() as scratch:
        tokens = real_tokens(args, Path(scratch))
        tokens = tokens.repeat(args.step_tokens // len(tokens) + 1)
        llmc_files.write_shard(shard := Path(scratch, "tokens.bin"), tokens)
        rival = Rival(args, tokens)
        for turn in range(args.rounds):
            print(f"round {turn + 1} of {args.rounds}", file=sys.stderr)
            time_ours(args, shard, ours)
            rival.take_turn()

    where = torch.cuda.get_device_name() if args.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{args.model}, {args.batch_size}x{args.seq_len}, {args.step_tokens:,} tokens a step, on {where}\n")
    print("| Trainer | Median ms a step | Range | tok/s | Peak MiB |\n|---|---|---|---|---|")
    print(ours.row(args.step_tokens), rival.timings.row(args.step_tokens), sep="\n")
    turns = zip(rival.timings.rounds, ours.rounds, strict=True)
    ratios = [statistics.median(theirs) / statistics.median(own) for theirs, own in turns]
    by_round = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    print(f"\nllmx runs at {statistics.median(ratios):.2f}x PyTorch's speed (by round: {by_round})")


if __name__ == "__main__":
    main()
