"""Loads the shared objects of llmx_norm.h. Nothing is compiled against PyTorch or Python, so one build serves all."""

import ctypes
import struct
from pathlib import Path

import torch

LAYER, RMS = 0, 1
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

# llmx_norm_forward_args and llmx_norm_backward_args. Packing them is several times quicker than a ctypes.Structure.
FORWARD = struct.Struct("N4i2f7q10Pq")
BACKWARD = struct.Struct("N5if7q11PN")

_THREADS_OPENMP = -1


class Library:
    """One back end's functions. The CUDA ones take a stream after the packed arguments."""

    def __init__(self, backend: str, path: Path) -> None:
        self.functions = ctypes.CDLL(str(path))
        self.forward = self.functions[f"llmx_{backend}_norm_forward"]
        self.backward = self.functions[f"llmx_{backend}_norm_backward"]
        self.backward_workspace = self.functions[f"llmx_{backend}_norm_backward_workspace"]
        if backend == "cuda":
            self.forward.argtypes = self.backward.argtypes = [ctypes.c_char_p, ctypes.c_void_p]
        self._last_error = self.functions[f"llmx_{backend}_last_error"]
        self._last_error.restype = ctypes.c_char_p

    def error(self) -> RuntimeError:
        return RuntimeError(f"llmx: {self._last_error().decode(errors='replace')}")


def _load(backend: str) -> Library | None:
    path = Path(__file__).with_name(f"libllmx_{backend}.so")
    return Library(backend, path) if path.exists() else None


def _load_cpu() -> Library:
    library = _load("cpu")
    if library is None:
        raise ImportError("llmx's libraries are not built: run `pip install .` or `make python` in its checkout")
    library.functions.llmx_cpu_set_threads(_THREADS_OPENMP)  # PyTorch's threads, so torch.set_num_threads applies
    return library


CPU = _load_cpu()
CUDA = _load("cuda")


def backends() -> tuple[str, ...]:
    """The device types that this build has kernels for."""
    return ("cpu",) if CUDA is None else ("cpu", "cuda")
