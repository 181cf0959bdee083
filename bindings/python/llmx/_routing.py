"""Decides which calls the kernels take. PyTorch gets the rest, and so gives its own results and its own errors."""

import warnings

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from llmx._library import CUDA, LAYER, RMS, TYPES

_PLAIN = (Tensor, torch.nn.Parameter)
_is_tracing = getattr(torch._C, "_is_tracing", bool)  # torch.jit.trace is leaving PyTorch

# Which norms autocast runs in fp32 differs between devices and between versions of PyTorch.
AUTOCAST_TO_FP32 = {
    kind: tuple(
        device
        for device in ("cpu", "cuda")
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", f"Autocast{device.upper()}")
    )
    for kind, name in ((LAYER, "layer_norm"), (RMS, "rms_norm"))
}


def is_transformed() -> bool:
    """Whether something wants to see each operator: a tracer, a dispatch mode, torch.func or forward-mode autograd."""
    return (
        _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
    )


def is_readable(tensor: Tensor) -> bool:
    """Whether the values lie in memory as the strides say."""
    return type(tensor) in _PLAIN and torch._C._has_storage(tensor) and not tensor.is_neg()


def kernel_width(
    x: Tensor, residual: Tensor | None, shape: tuple[int, ...], weight: Tensor | None, bias: Tensor | None
) -> int:
    """The elements in a row if the kernels take these tensors, and otherwise 0."""
    if type(x) not in _PLAIN or x.is_nested or x.layout is not torch.strided or not shape:
        return 0
    dtype, device = x.dtype, x.device
    if dtype not in TYPES or not (x.is_cpu or (x.is_cuda and _has_cuda_kernels())):
        return 0
    size = x.shape
    row = size[-len(shape) :]
    if row != shape or x.numel() == 0:
        return 0
    if residual is not None and not _matches(residual, size, dtype, device):
        return 0
    first = bias if weight is None else weight
    if type(first) in _PLAIN and first.dtype is torch.float32:  # type: ignore[union-attr]
        dtype = torch.float32
    if weight is not None and not _matches(weight, row, dtype, device):
        return 0
    if bias is not None and not _matches(bias, row, dtype, device):
        return 0
    return row.numel()


def _matches(tensor: Tensor, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> bool:
    return type(tensor) in _PLAIN and tensor.dtype is dtype and tensor.shape == shape and tensor.device == device


def _has_cuda_kernels() -> bool:
    if CUDA is None and not torch.compiler.is_compiling():
        warnings.warn("llmx was built without nvcc, so PyTorch's own norms run on CUDA tensors", stacklevel=5)
    return CUDA is not None
