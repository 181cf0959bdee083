"""The kernels with their gradients: as an autograd function for eager mode, and as operators for torch.compile."""

from typing import Any

import torch
from torch import Tensor

from llmx import _kernels
from llmx._library import LAYER
from llmx._routing import is_readable, is_transformed

Gradients = tuple[Tensor | None, ...]


def _save(ctx: Any, inputs: tuple[Any, ...], total: Tensor | None, statistics: Tensor) -> None:
    x, residual, weight, bias, ctx.kind, ctx.width, ctx.eps = inputs
    parameter = bias if weight is None else weight
    ctx.fused = residual is not None
    ctx.grad_dtype, ctx.grad_shape = (x.dtype, None) if parameter is None else (parameter.dtype, parameter.shape)
    ctx.save_for_backward(total if ctx.fused else x, weight, statistics)
    ctx.set_materialize_grads(False)


def _differentiable_backward(
    ctx: Any, dout: Tensor, dtotal: Tensor | None, x: Tensor, weight: Tensor | None
) -> Gradients:
    """The same gradients from PyTorch's operators, for second derivatives and batched gradients."""
    rows, dy = x.reshape(-1, ctx.width).float(), dout.reshape(-1, ctx.width).float()
    g = dy if weight is None else dy * weight.reshape(-1)
    if ctx.kind == LAYER:
        rows, g = rows - rows.mean(1, keepdim=True), g - g.mean(1, keepdim=True)
    rstd = (rows.square().mean(1, keepdim=True) + ctx.eps).rsqrt()
    normal = rows * rstd
    dx = (rstd * (g - normal * (g * normal).mean(1, keepdim=True))).reshape(x.shape)
    dx = dx if dtotal is None else dx + dtotal
    return dx.to(x.dtype), (dy * normal).sum(0).to(ctx.grad_dtype), dy.sum(0).to(ctx.grad_dtype)


def _backward(ctx: Any, dout: Tensor | None, dtotal: Tensor | None, kernel: Any) -> Gradients:
    """`kernel` has the arguments of _kernels.backward, or is None if the gradients are not plain tensors."""
    wanted = ctx.needs_input_grad
    dx = dtotal = dtotal if ctx.fused else None
    dweight = dbias = None
    if dout is not None:
        x, weight, statistics = ctx.saved_tensors
        if kernel is None or torch.is_grad_enabled():
            dx, dweight, dbias = _differentiable_backward(ctx, dout, dtotal, x, weight)
        else:
            dx, dweight, dbias = kernel(
                ctx.kind, dout, dtotal, x, weight, statistics, ctx.width, ctx.grad_dtype, wanted[2], wanted[3]
            )
    return (
        dx if wanted[0] else None,
        dx if wanted[1] else None,
        dweight.view(ctx.grad_shape) if wanted[2] and dweight is not None else None,
        dbias.view(ctx.grad_shape) if wanted[3] and dbias is not None else None,
        None,
        None,
        None,
    )


class Norm(torch.autograd.Function):
    """Takes the arguments of norm_operator, at a fraction of an operator's cost for each call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        x, residual, weight, bias, kind, width, eps = inputs
        statistics = _kernels.new_statistics(kind, x, width)
        out, total = _kernels.forward(kind, x, residual, weight, bias, width, eps, statistics)
        _save(ctx, inputs, total, statistics)
        return out, total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        dout, dtotal = grads
        if torch.compiler.is_compiling():
            return _backward(ctx, dout, dtotal, _backward_operator)
        plain = not is_transformed() and (dout is None or is_readable(dout)) and (dtotal is None or is_readable(dtotal))
        return _backward(ctx, dout, dtotal, _kernels.backward if plain else None)


# An operator cannot return None, so an absent result is an empty tensor.


@torch.library.custom_op("llmx::norm", mutates_args=())
def norm_operator(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, kind: int, width: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    statistics = _kernels.new_statistics(kind, x, width)
    out, total = _kernels.forward(kind, x, residual, weight, bias, width, eps, statistics)
    return out, x.new_empty(0) if total is None else total, statistics


@norm_operator.register_fake
def _norm_shapes(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, kind: int, width: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        x.new_empty(x.shape),
        x.new_empty(0 if residual is None else x.shape),
        _kernels.new_statistics(kind, x, width),
    )


@torch.library.custom_op("llmx::norm_backward", mutates_args=())
def _backward_operator(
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
) -> tuple[Tensor, Tensor, Tensor]:
    dx, *sums = _kernels.backward(
        kind, dout, dtotal, x, weight, statistics, width, grad_dtype, wants_dweight, wants_dbias
    )
    dweight, dbias = (x.new_empty(0, dtype=grad_dtype) if column is None else column for column in sums)
    return dx, dweight, dbias


@_backward_operator.register_fake
def _backward_shapes(*inputs: Any) -> tuple[Tensor, ...]:
    _, dout, *_, width, grad_dtype, wants_dweight, wants_dbias = inputs
    sums = (dout.new_empty(width if wanted else 0, dtype=grad_dtype) for wanted in (wants_dweight, wants_dbias))
    return dout.new_empty(dout.shape), *sums


def _operator_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    _, total, statistics = output
    ctx.mark_non_differentiable(statistics)
    _save(ctx, inputs, total, statistics)


def _operator_gradients(ctx: Any, dout: Tensor | None, dtotal: Tensor | None, _: Tensor | None) -> Gradients:
    return _backward(ctx, dout, dtotal, _backward_operator)


norm_operator.register_autograd(_operator_gradients, setup_context=_operator_context)
