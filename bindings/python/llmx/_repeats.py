"""Small CPU calls that repeat an earlier one, as in decoding. Checking their tensors from Python would take longer than
the kernel, so they use the guard and the allocator that torch.compile's own code uses.
"""

import struct
from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.autograd import forward_ad

from llmx._library import CPU, FORWARD, TYPES

_GUARDS: Any = getattr(torch._C._dynamo, "guards", None)
_allocate: Any = getattr(_GUARDS, "_empty_strided_cpu", None) if hasattr(_GUARDS, "TensorGuards") else None
_MAX_ELEMENTS = 1 << 20  # beyond this the checks are under 2% of a call
_MOST_KEPT = 256

# FORWARD with the runs of fields that do not change as bytes: those, eps, those, inp, weight, bias, out, those.
_pack = struct.Struct("24sf60sP8xPPP48s").pack
_UNCHANGING = struct.Struct("24s4x60s40x48s")
_forward = CPU.forward
_known: dict[tuple[int, tuple[int, ...], int], Any] = {}  # by kind, normalized_shape and the elements of x


def remember(kind: int, x: Tensor, shape: tuple[int, ...], weight: Tensor, bias: Tensor | None, width: int) -> None:
    """For a call that has passed every check."""
    if not x.is_cpu or _allocate is None or x.numel() > _MAX_ELEMENTS:
        return
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if not all(tensor.is_contiguous() for tensor in tensors):
        return
    # It compares classes, types, devices, sizes, strides, requires_grad and dispatch keys, and keeps no tensor. The
    # keys include the thread's own, which autocast, torch.func, tracing and inference mode change.
    guard = _GUARDS.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    arguments = FORWARD.pack(
        FORWARD.size, kind, TYPES[x.dtype], TYPES[weight.dtype], 0, 0, 1.0,
        width, x.numel() // width, 1, 1, width, 0, 0, *[0] * 10, 1,
    )  # fmt: skip
    if len(_known) >= _MOST_KEPT:
        _known.clear()
    layout, needs_no_grad = (tuple(x.shape), x.stride(), x.dtype), any(tensor.requires_grad for tensor in tensors)
    _known[kind, shape, x.numel()] = (guard.check, bias is None, needs_no_grad, layout, *_UNCHANGING.unpack(arguments))


def repeated(kind: int, x: Tensor, shape: Any, weight: Any, bias: Any, eps: Any) -> Tensor | None:
    """The norm, or None unless the call is like one that was remembered."""
    if type(x) is not Tensor or type(shape) is not tuple or type(eps) is not float:
        return None
    known = _known.get((kind, shape, x.numel()))
    if known is None or forward_ad._current_level >= 0 or _len_torch_dispatch_stack():
        return None
    are_alike, unbiased, needs_no_grad, layout, head, middle, tail = known
    if (bias is None) is not unbiased or (needs_no_grad and torch.is_grad_enabled()):
        return None
    if not (are_alike(x, weight) if unbiased else are_alike(x, weight, bias)):
        return None
    out: Tensor = _allocate(*layout)
    bias_at = 0 if unbiased else bias.data_ptr()
    if _forward(_pack(head, eps, middle, x.data_ptr(), weight.data_ptr(), bias_at, out.data_ptr(), tail)):
        raise CPU.error()
    return out
