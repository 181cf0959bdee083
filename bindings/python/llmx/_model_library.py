"""The shared objects of llmx_model.h, and its structs."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_float, c_int, c_int32, c_size_t, c_uint64, c_void_p
from pathlib import Path

_INVALID_ARGUMENT = 1


class LoadOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        *((name, c_char_p) for name in ("weights", "tokenizer", "chat_template")),
        ("context", c_int32),
        ("threads", c_int32),
    )


REAL_SETTINGS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


class GenerateOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("max_tokens", c_int32),
        ("ignore_eot", c_int32),
        ("seed", c_uint64),
        ("top_k", c_int32),
        *((name, c_float) for name in REAL_SETTINGS),
        ("stop_count", c_int32),
        ("stop", POINTER(c_char_p)),
        ("bias_count", c_size_t),
        ("bias_ids", POINTER(c_int32)),
        ("bias_values", POINTER(c_float)),
    )


class Piece(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("tokens", POINTER(c_int32)),
        ("token_count", c_size_t),
        ("text", c_void_p),
        ("text_bytes", c_size_t),
        ("reasoning", c_void_p),
        ("reasoning_bytes", c_size_t),
        ("tool_calls", c_char_p),
        ("finish", c_char_p),
    )


# Of the functions that return a status.
_ARGUMENTS: dict[str, tuple[type, ...]] = {
    "load": (c_char_p, c_void_p, c_void_p),
    "tokenize": (c_void_p, c_char_p, c_size_t, c_int, c_void_p, c_void_p),
    "detokenize": (c_void_p, c_void_p, c_size_t, c_void_p, c_void_p),
    "generate": (c_void_p, c_char_p, c_size_t, c_void_p, c_void_p, c_void_p),
    "chat": (c_void_p, c_char_p, c_void_p, c_void_p, c_void_p),
    "next": (c_void_p, c_void_p),
}


class ModelLibrary:
    def __init__(self, device: str) -> None:
        path = Path(__file__).with_name(f"libllmx_model_{device}.so")
        if not path.exists():
            raise OSError(
                f"this llmx was built without its model library for {device}. It needs "
                f"{'nvcc and ' if device == 'cuda' else ''}the llmx command's libraries; see docs/installing.md"
            )
        self.device = device
        self.functions = ctypes.CDLL(str(path))
        self.functions.llmx_model_last_error.restype = c_char_p
        self.functions.llmx_model_free.restype = None
        for name, types in _ARGUMENTS.items():
            getattr(self.functions, f"llmx_model_{name}").argtypes = types

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.functions, f"llmx_model_{name}")(*arguments):
            message = self.functions.llmx_model_last_error().decode(errors="replace")
            raise (ValueError if status == _INVALID_ARGUMENT else RuntimeError)(message)


@functools.cache
def library_for(device: str) -> ModelLibrary:
    if device not in ("auto", "cpu", "cuda"):
        raise ValueError(f"device is {device!r}; expected 'cpu', 'cuda' or 'auto'")
    if device != "auto":
        return ModelLibrary(device)
    try:
        if library_for("cuda").functions.llmx_model_device_count() > 0:
            return library_for("cuda")
    except OSError:
        pass  # it was not built, or this machine lacks cuBLAS
    return library_for("cpu")
