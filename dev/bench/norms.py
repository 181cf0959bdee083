"""Times llmx's GPU norms beside a copy, PyTorch eager and torch.compile. Needs `pip install .` or `make python`.

Every candidate is a CUDA graph of many calls that rotate over their inputs and outputs. The graphs take turns, and the
median of 11 replays is shown. The copy is `Tensor.clone` of equal bytes, launched plainly as PyTorch's norms are.
llmx uses programmatic dependent launch (PDL) where the GPU has it. Several processes compile at once, and then time one
at a time.
"""

import argparse
import math
import multiprocessing
import os
import queue
import statistics
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier, Lock
from pathlib import Path
from typing import Any

os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # finding the GPU must not start CUDA before the fork
sys.path.append(str(Path(__file__).parents[2] / "bindings" / "python"))

import torch
from torch import Tensor
from torch.nn import functional

import llmx

SHAPES = ["8192x768", "65536x768", "32768x1600", "16384x4096", "8192x8192", "4096x32768", "1x2816", "1x4096"]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
EPS = 1e-5
REPEATS = 11
GRAPH_BYTES = 6e9  # two milliseconds on an H100, which hides the start of a replay
MAX_CALLS = 512  # in a graph; a tiny shape cannot outgrow the cache within that, and is labelled warm

Form = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, ...]]  # (x, residual, weight, bias)
Call = Callable[[], Sequence[Tensor]]


def torch_layer(x: Tensor, _: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    return (functional.layer_norm(x, weight.shape, weight, bias, EPS),)


def torch_rms(x: Tensor, _: Tensor, weight: Tensor, __: Tensor) -> tuple[Tensor, ...]:
    return (functional.rms_norm(x, list(weight.shape), weight, EPS),)


def torch_add_layer(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    total = x + residual
    return functional.layer_norm(total, weight.shape, weight, bias, EPS), total


def torch_add_rms(x: Tensor, residual: Tensor, weight: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    total = x + residual
    return functional.rms_norm(total, list(weight.shape), weight, EPS), total


def llmx_layer(x: Tensor, _: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    return (llmx.layer_norm(x, weight.shape, weight, bias, EPS),)


def llmx_rms(x: Tensor, _: Tensor, weight: Tensor, __: Tensor) -> tuple[Tensor, ...]:
    return (llmx.rms_norm(x, weight.shape, weight, EPS),)


def llmx_add_layer(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    return llmx.fused_add_layer_norm(x, residual, weight.shape, weight, bias, EPS)


def llmx_add_rms(x: Tensor, residual: Tensor, weight: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    return llmx.fused_add_rms_norm(x, residual, weight.shape, weight, EPS)


@dataclass(frozen=True)
class Op:
    title: str
    passes: int  # over N x C elements
    baseline: Form
    ours: Form
    gradients: int = 0  # how many of x, weight and bias a backward op differentiates


OPS = {
    "layer": Op("LayerNorm forward", 2, torch_layer, llmx_layer),
    "layer-backward": Op("LayerNorm backward", 3, torch_layer, llmx_layer, gradients=3),
    "rms": Op("RMSNorm forward", 2, torch_rms, llmx_rms),
    "rms-backward": Op("RMSNorm backward", 3, torch_rms, llmx_rms, gradients=2),
    "add-layer": Op("Add + LayerNorm", 4, torch_add_layer, llmx_add_layer),
    "add-rms": Op("Add + RMSNorm", 4, torch_add_rms, llmx_add_rms),
}


@dataclass(frozen=True)
class Cell:
    op: str
    rows: int
    width: int
    dtype: str

    @property
    def bytes(self) -> int:
        return OPS[self.op].passes * self.rows * self.width * DTYPES[self.dtype].itemsize

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=DTYPES[self.dtype])


@dataclass(frozen=True)
class Result:
    cell: Cell
    gpu: str
    is_cold: bool
    microseconds: dict[str, float]
    spread: float  # the widest among the candidates, between the quartiles


def bind(op: Op, form: Form, x: Tensor, other: Tensor, weight: Tensor, bias: Tensor) -> Call:
    """One call to time. For a backward op the forward pass runs here, and `other` is the incoming gradient."""
    if not op.gradients:
        return lambda: form(x, other, weight, bias)
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    (out,) = form(leaves[0], other, leaves[1], leaves[2])
    return lambda: torch.autograd.grad(out, leaves[: op.gradients], other, retain_graph=True)


def checked_forms(cell: Cell, with_compile: bool) -> dict[str, Form]:
    """Runs each candidate once, which compiles it, and compares it with PyTorch in double precision."""
    op = OPS[cell.op]
    forms = {"llmx": op.ours, "eager": op.baseline}
    if with_compile:
        forms["compile"] = torch.compile(op.baseline, dynamic=False, fullgraph=True)
    inputs = [cell.random(cell.rows, cell.width) for _ in range(2)] + [cell.random(cell.width) for _ in range(2)]
    results = {name: bind(op, form, *inputs)() for name, form in forms.items()}
    rows = min(cell.rows, 64)  # column sums need all the rows, so only the first result is compared
    exact = bind(op, op.baseline, *(t[-rows:].double() if t.dim() == 2 else t.double() for t in inputs))()[0]
    for name, (first, *_) in results.items():
        error = float((first[-rows:] - exact).norm() / exact.norm())
        if not error < 0.01:
            raise RuntimeError(f"{name} is wrong on {cell}: relative error {error}")
    return forms


def record(calls: Sequence[Call], count: int) -> tuple[torch.cuda.CUDAGraph, object]:
    """Results live until their set comes round again, so that outputs rotate as inputs do."""
    graph = torch.cuda.CUDAGraph()
    results: dict[int, Sequence[Tensor]] = {}
    graph.capture_begin()
    for i in range(count):
        results.pop(i % len(calls), None)
        results[i % len(calls)] = calls[i % len(calls)]()
    graph.capture_end()
    return graph, results


def replay_times(graphs: dict[str, torch.cuda.CUDAGraph]) -> dict[str, list[float]]:
    """In milliseconds. The first round warms up."""
    events = {
        name: [[torch.Event(device="cuda", enable_timing=True) for _ in range(2)] for _ in range(REPEATS + 1)]
        for name in graphs
    }
    for repeat in range(REPEATS + 1):
        for name, graph in graphs.items():
            start, stop = events[name][repeat]
            start.record()
            graph.replay()
            stop.record()
    torch.cuda.synchronize()
    return {name: [start.elapsed_time(stop) for start, stop in pairs[1:]] for name, pairs in events.items()}


def copy_of(source: Tensor) -> Call:
    return lambda: (source.clone(),)


def measure(cell: Cell, forms: dict[str, Form]) -> Result:
    gpu = torch.cuda.get_device_properties(0)
    cold_sets = max(2, math.ceil(4 * gpu.L2_cache_size / cell.bytes))
    sets = min(cold_sets, MAX_CALLS)
    count = sets * math.ceil(min(GRAPH_BYTES / cell.bytes, MAX_CALLS) / sets)
    weight, bias = cell.random(cell.width), cell.random(cell.width)
    inputs = [(cell.random(cell.rows, cell.width), cell.random(cell.rows, cell.width)) for _ in range(sets)]
    calls = {"copy": [copy_of(cell.random(cell.bytes // 2 // weight.itemsize)) for _ in range(sets)]}
    for name, form in forms.items():
        calls[name] = [bind(OPS[cell.op], form, x, other, weight, bias) for x, other in inputs]
    recorded = {name: record(each, count) for name, each in calls.items()}
    times = replay_times({name: graph for name, (graph, _) in recorded.items()})
    quartiles = {name: statistics.quantiles(samples, n=4) for name, samples in times.items()}
    return Result(
        cell,
        gpu.name,
        sets == cold_sets,
        {name: 1e3 * median / count for name, (_, median, _) in quartiles.items()},
        max((high - low) / median for low, median, high in quartiles.values()),
    )


def autotune_alone(gpu_lock: Lock) -> None:
    """Inductor picks its launch shapes by timing them, which another process on the GPU would spoil."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    autotune: Any = CachingAutotuner.autotune_to_one_config

    def locked(*args: Any, **kwargs: Any) -> Any:
        with gpu_lock:
            return autotune(*args, **kwargs)

    setattr(CachingAutotuner, "autotune_to_one_config", locked)  # noqa: B010


def work(cells: list[Cell], with_compile: bool, compiled: Barrier, gpu_lock: Lock, results: Any) -> None:
    try:
        torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]  # graphs need a side stream
        if with_compile:
            autotune_alone(gpu_lock)
            torch._dynamo.config.recompile_limit = 256
            torch._functorch.config.donated_buffer = False  # one forward pass serves many backward ones
        forms = [checked_forms(cell, with_compile) for cell in cells]
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        compiled.wait()
        with gpu_lock:
            for cell, candidates in zip(cells, forms, strict=True):
                results.put(measure(cell, candidates))
                torch.cuda.empty_cache()
        compiled.wait()  # a process that ends would disturb the one that is timing
    except Exception:
        results.put(traceback.format_exc())


def run(cells: list[Cell], with_compile: bool, jobs: int) -> list[Result]:
    context = multiprocessing.get_context("fork")
    compiled, gpu_lock, results = context.Barrier(jobs), context.Lock(), context.Queue()
    workers = [
        context.Process(target=work, args=(cells[i::jobs], with_compile, compiled, gpu_lock, results), daemon=True)
        for i in range(jobs)
    ]
    for worker in workers:
        worker.start()
    done: list[Result] = []
    while len(done) < len(cells):
        try:
            result = results.get(timeout=1)
        except queue.Empty:
            if any(worker.exitcode for worker in workers):
                sys.exit("error: a worker was killed; with fewer --jobs it needs less memory")
            continue
        if isinstance(result, str):
            sys.exit(result)
        done.append(result)
    return sorted(done, key=lambda result: cells.index(result.cell))


def print_table(title: str, results: list[Result]) -> None:
    names = list(results[0].microseconds)
    print(f"\n{title}\n\n| N x C | cache | unit | {' | '.join(names)} | of copy | over best rival | spread |")
    print("|---" * (len(names) + 6) + "|")
    for result in results:
        cell, times = result.cell, result.microseconds
        is_latency = times["copy"] < 4
        figures = [f"{times[name]:.2f}" if is_latency else f"{cell.bytes / times[name] / 1e3:.0f}" for name in names]
        baseline = min(time for name, time in times.items() if name not in ("copy", "llmx"))
        print(
            f"| {cell.rows}x{cell.width} | {'cold' if result.is_cold else 'warm'} | {'us' if is_latency else 'GB/s'} | "
            f"{' | '.join(figures)} | {times['copy'] / times['llmx']:.1%} | {baseline / times['llmx']:.3f} | "
            f"{result.spread:.1%} |"
        )


def parse_shape(text: str) -> tuple[int, int]:
    parts = text.split("x")
    if len(parts) != 2 or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not NxC, such as 8192x768")
    return int(parts[0]), int(parts[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", type=parse_shape, default=list(map(parse_shape, SHAPES)), metavar="NxC")
    parser.add_argument("--ops", nargs="+", choices=OPS, default=["layer", "layer-backward", "rms", "add-rms"])
    parser.add_argument("--precision", choices=DTYPES, default="bf16")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes the time")
    parser.add_argument("--jobs", type=int, help="processes that compile; each takes about 3 GB of the GPU")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: PyTorch finds no GPU; dev/cpu has the benchmark for the CPU")
    if "cuda" not in llmx.backends():
        sys.exit("error: llmx was built without CUDA; put nvcc on PATH and run `make python`")
    cells = [
        Cell(op, rows, width, options.precision)
        for op in options.ops
        for rows, width in options.shapes
        if rows > 1 or not OPS[op].gradients
    ]
    if not cells:
        sys.exit("error: backward is timed only on shapes of more than one row")
    jobs = options.jobs or (1 if options.no_compile else min(16, len(os.sched_getaffinity(0))))
    results = run(cells, not options.no_compile, max(1, min(jobs, len(cells))))
    print(f"{results[0].gpu}, PyTorch {torch.__version__}, {options.precision}")
    for op in options.ops:
        if chosen := [result for result in results if result.cell.op == op]:
            print_table(f"{OPS[op].title}, counted as {OPS[op].passes} N C elements", chosen)


if __name__ == "__main__":
    main()
