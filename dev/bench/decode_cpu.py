"""Times greedy decoding on the CPU beside llama.cpp, at 16 and at 8 bits, and against the machine's read bandwidth.

    make llmx cpu-benchmarks
    pip install --no-binary llama-cpp-python llama-cpp-python    # compiles llama.cpp for this processor
    python -m dev.bench.decode_cpu [MODEL...]

Both sides get the same model, prompt and threads, and take turns. llama.cpp is given the best of its settings.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib
import os
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("BUILD", "build")
PROMPT = "The rain had stopped by the time that the ship came into the harbour, and the people on the quay could see"
# Our weight formats, and those of llama.cpp that are as wide.
RIVALS = {"bf16": ("fp16", "bf16"), "int8": ("q8_0",)}


def run(*command: str | Path | int) -> subprocess.CompletedProcess[str]:
    if not Path(str(command[0])).exists():
        sys.exit(f"error: {command[0]} is not built; run make llmx cpu-benchmarks")
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return done


def gguf_of(llama_cpp: Any, model: str, form: str) -> Path:
    """Kept in the build folder between runs."""
    path = BUILD / "bench" / f"{re.sub(r'[^A-Za-z0-9.]+', '-', model)}-{form}.gguf"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    if form != "q8_0":
        run(ROOT / "llmx-cpu", "convert", model, path, "--dtype", form)
        return path
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
    partial = path.with_suffix(".partial")
    if llama_cpp.llama_model_quantize(bytes(gguf_of(llama_cpp, model, "fp16")), bytes(partial), ctypes.byref(settings)):
        sys.exit(f"error: llama.cpp could not quantise {model}")
    return partial.rename(path)


def our_speed(model: str, weights: str, tokens: int, threads: int) -> tuple[float, float]:
    """Tokens and bytes a second."""
    flags = ["--weights", weights, "--max-tokens", str(tokens), "--threads", str(threads), "--temperature", "0"]
    report = run(ROOT / "llmx-cpu", "generate", "--model", model, "--prompt", PROMPT, "--ignore-eot", "--ids", *flags)
    seconds, gigabytes = re.findall(r"decode \S+ tokens in ([\d.]+) s .* reading ([\d.]+) GB/s", report.stderr)[0]
    return tokens / float(seconds), float(gigabytes) * 1e9


def their_speed(llama_cpp: Any, llama: Any, tokens: int) -> float:
    llama.reset()
    llama.eval(llama.tokenize(PROMPT.encode()))
    began = time.perf_counter()
    for _ in range(tokens):
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),))
        llama.eval([int(logits.argmax())])
    return tokens / (time.perf_counter() - began)


def spread(values: list[float], spec: str) -> str:
    return f"{statistics.median(values):{spec}} ({min(values):{spec}} to {max(values):{spec}})"


def race(llama_cpp: Any, model: str, args: argparse.Namespace) -> None:
    common = {"n_ctx": args.tokens + 64, "n_threads": args.threads, "n_threads_batch": args.threads, "verbose": False}
    rivals = {
        (form, flash): llama_cpp.Llama(str(gguf_of(llama_cpp, model, form)), flash_attn=flash, **common)
        for forms in RIVALS.values()
        for form in forms
        for flash in (False, True)
    }
    speeds: dict[str | tuple[str, bool], list[float]] = defaultdict(list)
    rates: dict[str, list[float]] = defaultdict(list)
    bandwidths = []
    for turn in range(args.rounds):
        print(f"{model}: round {turn + 1} of {args.rounds}", file=sys.stderr)
        bandwidths.append(float(run(BUILD / "dev/cpu/bandwidth", args.threads).stdout))
        for weights, forms in RIVALS.items():
            speed, rate = our_speed(model, weights, args.tokens, args.threads)
            speeds[weights].append(speed)
            rates[weights].append(rate)
            for key, llama in rivals.items():
                if key[0] in forms:
                    speeds[key].append(their_speed(llama_cpp, llama, args.tokens))

    bandwidth = statistics.median(bandwidths)
    for weights, forms in RIVALS.items():
        best = max((key for key in rivals if key[0] in forms), key=lambda key: statistics.median(speeds[key]))
        ours, theirs, rate = (statistics.median(values) for values in (speeds[weights], speeds[best], rates[weights]))
        cells = [model, weights, spread(speeds[weights], ".1f"), f"{rate / 1e9:.1f} of {bandwidth / 1e9:.1f}"]
        cells += [f"{rate / bandwidth:.0%}", f"{spread(speeds[best], '.1f')}, {best[0]}", f"{ours / theirs:.2f}x"]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["openai-community/gpt2"], metavar="MODEL")
    parser.add_argument("--tokens", type=int, default=128, help="timed in a turn (%(default)s)")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes (%(default)s)")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    if min(args.tokens, args.rounds, args.threads) < 1:
        parser.error("--tokens, --rounds and --threads must be above 0")
    try:
        llama_cpp = importlib.import_module("llama_cpp")
    except ImportError:
        sys.exit("error: llama-cpp-python is not here; run pip install --no-binary llama-cpp-python llama-cpp-python")
    build = llama_cpp.llama_print_system_info().decode().strip()
    print(f"{args.threads} threads; llama-cpp-python {llama_cpp.__version__}, {build}\n")
    print("| Model | Weights | llmx tok/s | GB/s | Of the bandwidth | llama.cpp tok/s | Ratio |\n" + "|---" * 7 + "|")
    for model in args.models:
        race(llama_cpp, model, args)


if __name__ == "__main__":
    main()
