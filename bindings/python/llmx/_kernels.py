"""Hands tensors to the C functions. Callers have checked their types, shapes and devices."""

import ctypes
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from llmx._library import BACKWARD, CPU, CUDA, FORWARD, LAYER, TYPES

Layout = tuple[int, ...]  # the fields of llmx_layout


def _strided_rows(x: Tensor, width: int) -> tuple[Tensor, Layout]:
    """The layout of a tensor that is not contiguous, or of a copy if three strides cannot describe it."""
    axes: list[tuple[int, int]] = []  # (extent, stride), innermost first, merged where they run on
    for extent, stride in zip(reversed(x.shape), reversed(x.stride()), strict=True):
        if axes and axes[-1][0] * axes[-1][1] == stride:
            axes[-1] = (axes[-1][0] * extent, axes[-1][1])
        elif extent > 1:
            axes.append((extent, stride))
    if axes and axes[0][1] == 1 and axes[0][0] % width == 0:
        outer = [axis for axis in [(axes[0][0] // width, width), *axes[1:]] if axis[0] > 1]
        if len(outer) <= 3:
            extents, strides = zip(*outer, *[(1, 0)] * (3 - len(outer)), strict=True)
            return x, (*extents, *strides)
    return x.contiguous(), (x.numel() // width, 1, 1, width, 0, 0)


def _on_gpu(function: Callable[[bytes, int], int], arguments: bytes, device: int) -> int:
    if device == torch._C._cuda_getDevice():
        return function(arguments, torch._C._cuda_getCurrentRawStream(device))
    with torch.cuda.device(device):
        return function(arguments, torch._C._cuda_getCurrentRawStream(device))


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def forward(
    kind: int,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    width: int,
    eps: float,
    statistics: Tensor | None = None,
    in_place: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Returns the norm and x + residual. `statistics` comes from new_statistics.

    With `in_place` the two results are x and residual, which must be contiguous. A small call spends most of its
    time here, so the usual case calls no helper.
    """
    rows = x.numel() // width
    if x.is_contiguous():
        layout: Layout = (rows, 1, 1, width, 0, 0)
        out = x if in_place else torch.empty_like(x)
    else:
        x, layout = _strided_rows(x, width)
        out = x.new_empty(x.shape)
    dtype = param_dtype = TYPES[x.dtype]
    residual_at = total_at = weight_at = bias_at = mean_at = rstd_at = 0
    total = None
    if residual is not None:
        residual = residual.contiguous()
        total = residual if in_place else torch.empty_like(out)
        residual_at, total_at = residual.data_ptr(), total.data_ptr()
    if weight is not None:
        weight = weight.contiguous()
        weight_at, param_dtype = weight.data_ptr(), TYPES[weight.dtype]
    if bias is not None:
        bias = bias.contiguous()
        bias_at, param_dtype = bias.data_ptr(), TYPES[bias.dtype]
    if statistics is not None:
        rstd_at = statistics.data_ptr()
        mean_at = rstd_at + 4 * rows if kind == LAYER else 0
    arguments = FORWARD.pack(
        FORWARD.size, kind, dtype, param_dtype, 0, eps, 1.0, width, *layout,
        x.data_ptr(), residual_at, weight_at, bias_at, out.data_ptr(), total_at, mean_at, rstd_at, 0, 0, 1,
    )  # fmt: skip
    if CUDA is not None and x.is_cuda:
        if _on_gpu(CUDA.forward, arguments, x.get_device()):
            raise CUDA.error()
    elif CPU.forward(arguments):
        raise CPU.error()
    return out, total


def new_statistics(kind: int, x: Tensor, width: int) -> Tensor:
    """A row for rstd and, for LayerNorm, one for the mean."""
    return x.new_empty((2 if kind == LAYER else 1, x.numel() // width), dtype=torch.float32)


@lru_cache(maxsize=1024)
def _workspace_bytes(device: int, kind: int, dtype: int, rows: int, width: int, dweight: bool, dbias: bool) -> int:
    """`device` is -1 for the CPU."""
    size = ctypes.c_size_t()
    arguments = BACKWARD.pack(
        BACKWARD.size, kind, dtype, dtype, dtype, 0, 1.0, width, rows, 1, 1, width, 0, 0,
        0, 0, 0, 0, 0, 0, 0, dweight, dbias, 0, 0, 0,
    )  # fmt: skip
    library = CPU if device < 0 or CUDA is None else CUDA
    with torch.cuda.device(device):
        if library.backward_workspace(arguments, ctypes.byref(size)):
            raise library.error()
    return size.value


def backward(
    kind: int,
    dout: Tensor,
    dtotal: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    width: int,
    grad_dtype: torch.dtype,
    wants_dweight: bool,
    wants_dbias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns dx + dtotal, and dweight and dbias as (width) if they are wanted."""
    rows, device, dtype = x.numel() // width, x.get_device(), TYPES[x.dtype]
    x, layout = (x, (rows, 1, 1, width, 0, 0)) if x.is_contiguous() else _strided_rows(x, width)
    dout, statistics = dout.contiguous(), statistics.contiguous()
    dtotal = None if dtotal is None else dtotal.contiguous()
    weight = None if weight is None else weight.contiguous()
    dx = torch.empty_like(dout)
    dweight = x.new_empty(width, dtype=grad_dtype) if wants_dweight else None
    dbias = x.new_empty(width, dtype=grad_dtype) if wants_dbias else None
    workspace_bytes = _workspace_bytes(device, kind, dtype, rows, width, wants_dweight, wants_dbias)
    workspace = x.new_empty(workspace_bytes, dtype=torch.uint8)
    param_dtype = dtype if weight is None else TYPES[weight.dtype]
    rstd_at = statistics.data_ptr()
    mean_at = rstd_at + 4 * rows if kind == LAYER else 0
    arguments = BACKWARD.pack(
        BACKWARD.size, kind, dtype, param_dtype, TYPES[grad_dtype], 0, 1.0, width, *layout,
        dout.data_ptr(), x.data_ptr(), _address(weight), mean_at, rstd_at, _address(dtotal),
        dx.data_ptr(), _address(dweight), _address(dbias), 0, workspace.data_ptr(), workspace_bytes,
    )  # fmt: skip
    if CUDA is not None and device >= 0:
        if _on_gpu(CUDA.backward, arguments, device):
            raise CUDA.error()
    elif CPU.backward(arguments):
        raise CPU.error()
    return dx, dweight, dbias
