"""llmx's functions against torch.nn.functional: values, gradients, layouts and edge cases."""

import random as python_random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import llmx
from dev.test.python.norm_support import (
    assert_rounds,
    each_device,
    each_dtype,
    each_norm,
    exact,
    kernels_only,
    parameters,
    random,
)


def check_with_gradients(name, x, shape, params, eps=1e-5):
    inputs = [x, *params]
    wide = [exact(t) for t in inputs]
    expected = getattr(F, name)(wide[0], shape, *wide[1:], eps=eps)
    with kernels_only():
        out = getattr(llmx, name)(x, shape, *params, eps=eps)
        with torch.no_grad():
            assert torch.equal(getattr(llmx, name)(x, shape, *params, eps=eps), out)
    assert out.dtype == x.dtype and out.is_contiguous()
    assert_rounds(out, expected)
    dout = random(*x.shape, device=x.device, dtype=x.dtype, seed=3)
    leaves, wide_leaves = ([t for t in group if t is not None and t.requires_grad] for group in (inputs, wide))
    gradients = torch.autograd.grad(out, leaves, dout)
    for got, want in zip(gradients, torch.autograd.grad(expected, wide_leaves, dout.double()), strict=True):
        assert_rounds(got, want)


@each_device
@each_dtype
@each_norm
@pytest.mark.parametrize(
    ("size", "axes"), [((33,), 1), ((1, 4096), 1), ((3, 100, 768), 1), ((5, 3, 7, 11), 2), ((3, 40000), 1)], ids=str
)
def test_values_and_gradients(device, dtype, name, size, axes):
    options = {"device": device, "dtype": dtype, "grad": True}
    check_with_gradients(name, random(*size, **options), size[-axes:], parameters(name, size[-axes:], **options))


@each_device
@each_norm
def test_each_parameter_may_be_absent_or_frozen(device, name):
    x = random(9, 40, device=device, grad=True)
    for frozen in (False, True):
        params = parameters(name, (40,), device=device, grad=not frozen)
        for absent in range(2 ** len(params)):
            check_with_gradients(name, x, [40], [None if absent >> i & 1 else p for i, p in enumerate(params)])
    check_with_gradients(name, x.detach(), (40,), parameters(name, (40,), device=device, grad=True))


@each_device
@each_norm
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fp32_parameters_with_narrow_input(device, name, dtype):
    x = random(17, 136, device=device, dtype=dtype, grad=True)
    check_with_gradients(name, x, (136,), parameters(name, (136,), device=device, grad=True))


@each_device
@each_norm
def test_random_views(device, name):
    choose = python_random.Random(5)
    base = random(3, 4, 3, 5, 24, device=device, grad=True)
    for _ in range(60):
        x = base[tuple(slice(choose.randrange(2), None, choose.choice([1, 1, 2])) for _ in range(5))]
        x = x.permute(*choose.sample(range(4), 4), 4) if choose.random() < 0.8 else x.transpose(-1, 1)
        x = x[choose.choice([(), (0,), (0, 0)])]
        x = x.expand(2, *x.shape) if choose.random() < 0.3 else x
        shape = x.shape[-choose.choice([1, 1, 2]) :]
        if shape.numel() > 2:  # narrower rows have gradients that are all rounding error
            params = [p[..., 0] for p in parameters(name, (*shape, 2), device=device, grad=True)]
            check_with_gradients(name, x, shape, params)


@each_device
@each_dtype
@each_norm
@pytest.mark.parametrize("used", [(0, 1), (0,), (1,)], ids=["both", "norm", "sum"])
def test_fused_add(device, dtype, name, used):
    options = {"device": device, "dtype": dtype, "grad": True}
    x, residual = random(6, 200, **options), random(200, 6, seed=4, **options).T
    params = parameters(name, (200,), **options)
    with kernels_only():
        results = getattr(llmx, "fused_add_" + name)(x, residual, 200, *params, eps=1e-6)
    assert torch.equal(results[1], x + residual)
    assert torch.equal(results[0], getattr(llmx, name)(x + residual, 200, *params, eps=1e-6))

    total, wide = exact(x + residual), [exact(p) for p in params]
    expected = getattr(F, name)(total, (200,), *wide, eps=1e-6), total * 1
    douts = [random(6, 200, device=device, dtype=dtype, seed=5 + i) for i in used]
    got = torch.autograd.grad([results[i] for i in used], [x, residual, *params], douts, allow_unused=True)
    want = torch.autograd.grad([expected[i] for i in used], [total, total, *wide], douts, allow_unused=True)
    for a, b in zip(got, want, strict=True):
        assert (a is None) == (b is None)
        if b is not None:
            assert_rounds(a, b)


@each_device
@pytest.mark.parametrize("form", ["dense", "strided", "tracked", "float64"])
def test_fused_add_in_place(device, form):
    options = {"device": device, "dtype": torch.float64 if form == "float64" else torch.bfloat16}
    x, residual = random(8, 64, **options), random(8, 64, seed=4, **options)
    x = x.T.contiguous().T if form == "strided" else x
    weight = random(64, seed=1, grad=form == "tracked", **options)
    expected = llmx.fused_add_rms_norm(x, residual, 64, weight)
    out, total = llmx.fused_add_rms_norm(x, residual, 64, weight, inplace=True)
    assert out is x and total is residual
    assert torch.equal(x, expected[0]) and torch.equal(residual, expected[1])
    if form == "tracked":
        assert torch.equal(*(torch.autograd.grad(y.sum(), weight)[0] for y in (out, expected[0])))


def test_autograd_notices_an_overwritten_tensor():
    x, scale = random(2, 8), random(8, grad=True)
    product = (x * scale).sum()
    llmx.fused_add_rms_norm(x, random(2, 8), 8, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_fused_add_refuses_mistakes_before_writing():
    x = random(3, 8)
    for residual in (x, random(8)):
        with pytest.raises(ValueError, match="two tensors of one shape"):
            llmx.fused_add_rms_norm(x, residual, 8, inplace=True)
    with pytest.raises(RuntimeError, match="overlaps"):
        llmx.fused_add_rms_norm(x[:2], x[1:], 8, inplace=True)
    with pytest.raises(TypeError, match="normalized_shape"):
        llmx.fused_add_rms_norm(x, x, random(8), 1e-6)
    assert torch.equal(x, random(3, 8))


@each_device
def test_fused_add_promotes_and_broadcasts(device):
    x, residual = random(4, 16, device=device, dtype=torch.bfloat16), random(16, device=device, seed=4)
    out, total = llmx.fused_add_rms_norm(x, residual, 16)
    assert torch.equal(total, x + residual)
    torch.testing.assert_close(out, F.rms_norm(x + residual, (16,)))


@each_device
@each_dtype
def test_default_epsilon(device, dtype):
    x = random(4, 64, device=device, dtype=dtype) * 3e-4  # small enough for epsilon to count
    torch.testing.assert_close(llmx.rms_norm(x, (64,)), F.rms_norm(x, (64,)))
    torch.testing.assert_close(llmx.layer_norm(x, (64,)), F.layer_norm(x, (64,)))


@each_device
@each_norm
@pytest.mark.parametrize(("size", "dtype"), [((0, 8), torch.float32), ((3, 0), torch.float32), ((3, 8), torch.float64)])
def test_empty_and_float64(device, name, size, dtype):
    results = []
    for module in (llmx, F):
        inputs = [random(*shape, device=device, dtype=dtype, grad=True) for shape in (size, size[1:])]
        out = getattr(module, name)(inputs[0], size[1:], inputs[1])
        results.append([out, *torch.autograd.grad(out.sum(), inputs)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@each_norm
@pytest.mark.parametrize(
    "arguments",
    [
        (random(2, 8), (7,)),
        (random(2, 8), ()),
        (random(8), (1, 8)),
        (random(), (1,)),
        (random(2, 8), (8,), random(7)),
        (random(2, 8), (8,), random(1, 8)),
        (random(2, 8), (8,), [1.0] * 8),
        (random(2, 8).long(), (8,)),
        (random(2, 8).to_sparse(), (8,)),
        ([1.0, 2.0], (2,)),
    ],
)
def test_mistakes_get_the_error_that_pytorch_gives(name, arguments):
    with pytest.raises(Exception) as theirs:
        getattr(F, name)(*arguments)
    with pytest.raises(theirs.type) as ours:
        getattr(llmx, name)(*arguments)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.filterwarnings("ignore:.*sparse", "ignore:.*Sparse")
def test_parameters_whose_memory_is_not_their_values():
    x, weight = random(2, 8), random(8, seed=1)
    with pytest.raises(RuntimeError):
        llmx.layer_norm(x, 8, weight.to_sparse())
    negated = torch.complex(x, x).conj().imag
    torch.testing.assert_close(llmx.layer_norm(negated, 8, negated[0]), F.layer_norm(-x, (8,), -x[0]))


@each_device
def test_hard_values(device):
    offset = torch.tensor([40000.0, 40001, 40002, 40003], device=device)
    assert llmx.layer_norm(offset, 4).tolist() == pytest.approx([-1.342, -0.447, 0.447, 1.342], abs=1e-3)
    large = torch.full((768,), 300, dtype=torch.float16, device=device)
    assert torch.equal(llmx.rms_norm(large, 768), torch.ones_like(large))
    flat, bias = torch.full((768,), 1234.0, device=device, requires_grad=True), random(768, device=device)
    out = llmx.layer_norm(flat, 768, None, bias, 1e-12)
    assert torch.equal(out, bias) and torch.autograd.grad(out, flat, bias)[0].isfinite().all()


def test_bits_do_not_depend_on_threads():
    def run(threads):
        torch.set_num_threads(threads)
        x, weight = random(500, 768, grad=True), random(768, seed=1, grad=True)
        out = llmx.layer_norm(x, 768, weight)
        return out, *torch.autograd.grad(out, (x, weight), x.detach())

    before = torch.get_num_threads()
    try:
        alone = run(1)
        with ThreadPoolExecutor(3) as callers:
            for result in callers.map(run, [2, 3, 5] * 3):
                torch.testing.assert_close(result, alone, rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)
