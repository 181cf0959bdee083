"""The norms as functions, with the arguments of torch.nn.functional."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from llmx import _kernels
from llmx._autograd import Norm, norm_operator
from llmx._library import LAYER, RMS, TYPES
from llmx._repeats import remember, repeated
from llmx._routing import AUTOCAST_TO_FP32, is_transformed, kernel_width

Shape = int | Sequence[int]

_RMS_EPS = torch.finfo(torch.float32).eps  # PyTorch's default for every type that it computes in fp32


def layer_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """torch.nn.functional.layer_norm."""
    out = None if is_compiling() else repeated(LAYER, input, normalized_shape, weight, bias, eps)
    return _norm(LAYER, input, None, normalized_shape, weight, bias, eps)[0] if out is None else out


def rms_norm(input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """torch.nn.functional.rms_norm."""
    rms_eps = _RMS_EPS if eps is None else eps
    out = None if is_compiling() else repeated(RMS, input, normalized_shape, weight, None, rms_eps)
    return _norm(RMS, input, None, normalized_shape, weight, None, eps)[0] if out is None else out


def fused_add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns layer_norm(input + residual) and input + residual. `inplace` leaves them in input and residual."""
    return _fused(LAYER, input, residual, normalized_shape, weight, bias, eps, inplace)


def fused_add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns rms_norm(input + residual) and input + residual. `inplace` leaves them in input and residual."""
    return _fused(RMS, input, residual, normalized_shape, weight, None, eps, inplace)


def _fused(
    kind: int,
    x: Tensor,
    residual: Tensor | None,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    in_place: bool,
) -> tuple[Tensor, Tensor]:
    if residual is None:
        raise TypeError("residual must be a Tensor, not None")
    if isinstance(shape, Tensor):
        raise TypeError("normalized_shape must be an int or a sequence of ints, not a Tensor; the weight follows it")
    if in_place and (x is residual or x.shape != residual.shape):
        raise ValueError("inplace=True needs input and residual to be two tensors of one shape")
    out, total = _norm(kind, x, residual, shape, weight, bias, eps, in_place)
    if in_place and out is not x:
        return x.copy_(out), residual.copy_(total)
    return out, total


def _norm(
    kind: int,
    x: Tensor,
    residual: Tensor | None,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    may_overwrite: bool = False,
) -> tuple[Tensor, Any]:
    """The norm and, given a residual, the sum."""
    can_repeat = type(shape) is tuple and type(x) is Tensor and residual is None
    if type(shape) is not tuple:
        shape = (shape,) if isinstance(shape, int | torch.SymInt) else tuple(shape)
    compiling = is_compiling()
    transformed = torch._C._are_functorch_transforms_active() if compiling else is_transformed()
    if transformed:
        return _by_pytorch(kind, x, residual, shape, weight, bias, eps)
    if torch._C._is_any_autocast_enabled() and _autocast_would_widen(kind, x):
        total = x if residual is None else x + residual
        return _norm(kind, _widened(total), None, shape, _widened(weight), _widened(bias), eps)[0], total
    width = kernel_width(x, residual, shape, weight, bias)
    if eps is None and kind == RMS and width:
        eps = _RMS_EPS
    if not width or not isinstance(eps, float | int):
        return _by_pytorch(kind, x, residual, shape, weight, bias, eps)
    if compiling:
        out, total, _ = norm_operator(x, residual, weight, bias, kind, width, eps)
        return out, total
    if torch.is_grad_enabled() and (
        x.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
        or (residual is not None and residual.requires_grad)
    ):
        return Norm.apply(x, residual, weight, bias, kind, width, eps)  # type: ignore[no-any-return, no-untyped-call, unused-ignore]
    if may_overwrite and residual is not None and x.is_contiguous() and residual.is_contiguous():
        torch.autograd.graph.increment_version((x, residual))
        return _kernels.forward(kind, x, residual, weight, bias, width, eps, in_place=True)
    if can_repeat and weight is not None:
        remember(kind, x, shape, weight, bias, width)
    return _kernels.forward(kind, x, residual, weight, bias, width, eps)


def _autocast_would_widen(kind: int, x: Tensor) -> bool:
    if not isinstance(x, Tensor) or x.dtype not in (torch.bfloat16, torch.float16):
        return False
    device = x.device.type
    return device in AUTOCAST_TO_FP32[kind] and torch.is_autocast_enabled(device)


def _widened(tensor: Any) -> Any:
    return tensor.float() if tensor is not None and tensor.dtype in TYPES else tensor


def _by_pytorch(
    kind: int,
    x: Tensor,
    residual: Tensor | None,
    shape: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Any,
) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    if kind == LAYER:
        return torch.nn.functional.layer_norm(total, shape, weight, bias, eps), total
    return torch.nn.functional.rms_norm(total, shape, weight, eps), total
