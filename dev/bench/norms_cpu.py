"""Times the CPU norms beside the scalar loop, a copy, PyTorch and ONNX Runtime, on one thread and on all.

Run it from anywhere; it builds what it needs. Every result is checked against float64 before it is timed.
"""

import argparse
import ctypes
import importlib.util
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

ROOT = Path(__file__).resolve().parents[2]
YARDSTICKS = Path(os.environ.get("BUILD", "build"), "cpu-lab/yardsticks.so")
EPS = 1e-5
SAMPLE_SECONDS = 1e-3
COPIES = ("memcpy", "cached copy", "streamed copy")  # in the order of lab::Copy
COLUMNS = ("copy", "scalar", "kernel", "llmx", "pytorch", "onnxruntime")

Repeated = Callable[[int], object]  # makes this many calls


def repeated(call: Callable[[], object]) -> Repeated:
    def run(calls: int) -> None:
        for _ in range(calls):
            call()

    return run


class Problem:
    def __init__(self, name: str, rows: int, width: int, dtype: torch.dtype) -> None:
        self.name, self.shape = name, (width,)
        self.x = torch.randn(rows, width, dtype=dtype)
        self.parameters = [torch.randn(width, dtype=dtype) for _ in range(2 if name == "layer_norm" else 1)]
        self.out = torch.zeros_like(self.x)
        wide = [p.double() for p in self.parameters]
        self.expected = getattr(torch.nn.functional, name)(self.x.double(), self.shape, *wide, eps=EPS)

    def check(self, result: Tensor) -> None:
        tolerance = max(1e-5, 2 * torch.finfo(self.x.dtype).eps)  # the baselines round more than once
        torch.testing.assert_close(result.double(), self.expected, rtol=tolerance, atol=tolerance)


def native_entrants(problem: Problem, lab: ctypes.CDLL) -> dict[str, Repeated]:
    """Loops in C++, into one output."""
    from llmx._library import FORWARD, LAYER, RMS, TYPES

    x, out = problem.x, problem.out
    (rows, width), dtype = x.shape, TYPES[x.dtype]
    weight, bias, *_ = [*(p.data_ptr() for p in problem.parameters), 0]
    arguments = FORWARD.pack(
        FORWARD.size, LAYER if bias else RMS, dtype, dtype, 0, EPS, 1.0, width, rows, 1, 1, width, 0, 0,
        x.data_ptr(), 0, weight, bias, out.data_ptr(), 0, 0, 0, 0, 0, 1,
    )  # fmt: skip
    entrants: dict[str, Repeated] = {}
    for scalar, name in enumerate(("kernel", "scalar")):
        entrants[name] = partial(lab.llmx_lab_forward, arguments, scalar)
        out.fill_(torch.nan)
        entrants[name](1)
        problem.check(out)
    span = ctypes.c_void_p(out.data_ptr()), ctypes.c_void_p(x.data_ptr()), ctypes.c_size_t(x.nbytes)
    return entrants | {name: partial(lab.llmx_lab_copy, *span, how) for how, name in enumerate(COPIES)}


def python_entrants(problem: Problem) -> dict[str, Repeated]:
    """The calls that a user makes, each of which allocates its output."""
    import llmx

    entrants = {}
    for name, module in (("llmx", llmx), ("pytorch", torch.nn.functional)):
        call = partial(getattr(module, problem.name), problem.x, problem.shape, *problem.parameters, eps=EPS)
        problem.check(call())
        entrants[name] = repeated(call)
    return entrants


def onnx_entrants(problem: Problem, threads: int) -> dict[str, Repeated]:
    """A one-node model, run plainly and with its input and output bound in advance."""
    if problem.x.dtype != torch.float32 or not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        return {}
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    constants = [numpy_helper.from_array(p.numpy(), f"p{i}") for i, p in enumerate(problem.parameters)]
    operator = "LayerNormalization" if problem.name == "layer_norm" else "RMSNormalization"
    node = helper.make_node(operator, ["x", *(c.name for c in constants)], ["y"], epsilon=EPS)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, problem.x.shape) for name in "xy")
    graph = helper.make_graph([node], "norm", [x], [y], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    feed = {"x": problem.x.numpy()}
    problem.check(torch.from_numpy(session.run(None, feed)[0]))
    binding = session.io_binding()
    binding.bind_cpu_input("x", feed["x"])
    binding.bind_output("y", "cpu", 0, feed["x"].dtype, problem.x.shape, problem.out.data_ptr())
    return {
        "onnxruntime": repeated(partial(session.run, ["y"], feed)),
        "onnxruntime bound": repeated(partial(session.run_with_iobinding, binding)),
    }


def outwait_spinning_threads() -> None:
    """Those of the other runtime. This one stays busy: after a sleep, a core is slow for the next milliseconds."""
    deadline = time.perf_counter() + 0.05
    while time.perf_counter() < deadline:
        pass


def time_in_turn(entrants: dict[str, Repeated], repeats: int, threads: int) -> dict[str, float]:
    """The median microseconds of a call. On one thread, that thread's clock leaves out other programs."""
    clock = time.thread_time if threads == 1 else time.perf_counter

    def sample(run: Repeated, calls: int) -> float:
        run(calls)  # wakes its threads and warms the caches
        start = clock()
        run(calls)
        return (clock() - start) / calls

    calls = {name: 1 + int(SAMPLE_SECONDS / sample(run, 2)) for name, run in entrants.items()}
    samples: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(repeats):
        for name, run in entrants.items():
            if threads > 1 and name in ("kernel", "onnxruntime"):
                outwait_spinning_threads()
            samples[name].append(sample(run, calls[name]))
    return {name: statistics.median(values) * 1e6 for name, values in samples.items()}


def report(label: str, times: dict[str, float]) -> None:
    times["copy"] = min(times[name] for name in COPIES)
    if "onnxruntime" in times:
        times["onnxruntime"] = min(times["onnxruntime"], times["onnxruntime bound"])
    cells = [f"{times[name]:.2f}" if name in times else "-" for name in COLUMNS]
    cells += [f"{times['scalar'] / times['kernel']:.1f}x", f"{times['copy'] / times['kernel']:.0%}"]
    cells += [f"{times[name] / times['llmx']:.2f}x" if name in times else "-" for name in ("pytorch", "onnxruntime")]
    print(f"{label:<22}" + "".join(f"{cell:>12}" for cell in cells), flush=True)


def parse_shape(text: str) -> tuple[int, int]:
    rows, _, width = text.partition("x")
    if not (rows.isdigit() and width.isdigit() and int(rows) * int(width) > 0):
        raise argparse.ArgumentTypeError(f"'{text}' is not ROWSxWIDTH, such as 256x768")
    return int(rows), int(width)


def parse_count(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number")
    return int(text)


def parse_flags() -> Any:
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = [(1, 4096), (256, 768), (8192, 768), (32768, 768)]
    parser.add_argument("--shapes", nargs="+", type=parse_shape, default=shapes, metavar="NxC")
    parser.add_argument("--threads", nargs="+", type=parse_count, default=sorted({1, torch.get_num_threads()}))
    parser.add_argument("--precision", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--repeats", type=parse_count, default=9)
    parser.add_argument("--no-build", action="store_true", help="use the libraries that are there")
    return parser.parse_args()


def main() -> None:
    flags = parse_flags()
    if not flags.no_build and subprocess.call(["make", "-s", "python", YARDSTICKS], cwd=ROOT, stdout=sys.stderr):
        sys.exit("error: the libraries did not build")
    sys.path.insert(0, str(ROOT / "bindings/python"))
    lab = ctypes.CDLL(str(ROOT / YARDSTICKS))
    lab.llmx_lab_use_openmp_threads()
    print("Microseconds a call. copy, scalar and kernel are called from C++; the other three from Python.")
    for threads in flags.threads:
        torch.set_num_threads(threads)
        headings = (*COLUMNS, "vs scalar", "of a copy", "vs pytorch", "vs onnxrt")
        print(f"\n{f'{flags.precision}, threads: {threads}':<22}" + "".join(f"{name:>12}" for name in headings))
        for name in ("layer_norm", "rms_norm"):
            for rows, width in flags.shapes:
                problem = Problem(name, rows, width, getattr(torch, flags.precision))
                entrants = native_entrants(problem, lab) | python_entrants(problem) | onnx_entrants(problem, threads)
                report(f"{name} {rows}x{width}", time_in_turn(entrants, flags.repeats, threads))


if __name__ == "__main__":
    main()
