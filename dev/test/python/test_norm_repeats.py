"""A call that repeats an earlier one skips its checks, so anything that differs must be noticed."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import llmx
from dev.test.python.norm_support import assert_rounds, each_dtype, each_norm, exact, parameters, random


@each_norm
@each_dtype
def test_a_repeat_takes_new_values_without_the_checks(name, dtype):
    norm = getattr(llmx, name)
    norm(random(2, 48, dtype=dtype), (48,), *parameters(name, (48,), dtype=dtype), eps=1e-5)
    x, params = random(2, 48, dtype=dtype, seed=5), [2 * p for p in parameters(name, (48,), dtype=dtype)]
    with mock.patch("llmx.functional.kernel_width", side_effect=AssertionError("checked again")):
        first, second = (norm(x, (48,), *params, eps=eps) for eps in (0.5, 1e-5))
    for out, eps in ((first, 0.5), (second, 1e-5)):
        assert_rounds(out, getattr(F, name)(exact(x), (48,), *map(exact, params), eps=eps))


CHANGES = {
    "another shape": lambda x, w, b: (x.view(2, 4, 8), w, b),
    "transposed": lambda x, w, b: (x.t(), w, b),
    "bf16 input": lambda x, w, b: (x.bfloat16(), w, b),
    "float64": lambda x, w, b: (x.double(), w.double(), b.double()),
    "strided weight": lambda x, w, b: (x, x[:, 0], b),
    "no bias": lambda x, w, b: (x, w, None),
    "trained weight": lambda x, w, b: (x, w.clone().requires_grad_(), b),
    "parameter": lambda x, w, b: (x, w, torch.nn.Parameter(b)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_call_is_not_taken_for_a_repeat(change):
    usual = (random(8, 8), *parameters("layer_norm", (8,)))
    changed = CHANGES[change](*usual)
    for x, weight, bias in (usual, changed, changed, usual):
        out, expected = llmx.layer_norm(x, (8,), weight, bias), F.layer_norm(exact(x), (8,), exact(weight), exact(bias))
        assert (out.shape, out.dtype, out.requires_grad) == (x.shape, x.dtype, expected.requires_grad)
        assert_rounds(out, expected)


def test_a_repeat_heeds_modes_and_refuses_what_does_not_fit():
    x, weight = random(4, 8), random(8, grad=True)
    for mode in (torch.no_grad, torch.no_grad, torch.enable_grad, torch.inference_mode, torch.inference_mode):
        with mode():
            out = llmx.rms_norm(x, (8,), weight)
        assert (out.requires_grad, out.is_inference()) == (mode is torch.enable_grad, mode is torch.inference_mode)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs or {})

    seen, weight = [], weight.detach()
    llmx.rms_norm(x, (8,), weight)
    with Watch():
        llmx.rms_norm(x, (8,), weight)
    assert seen
    rows = random(3, 4, 8)
    batched = torch.vmap(lambda row: llmx.rms_norm(row, (8,), weight))(rows)
    assert_rounds(batched, F.rms_norm(exact(rows), (8,), exact(weight), torch.finfo().eps))
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(llmx.rms_norm(forward_ad.make_dual(x, x), (8,), weight)).tangent is not None
    for wrong in (weight[:4], weight.to("meta")):
        with pytest.raises(RuntimeError):
            llmx.rms_norm(x, (8,), wrong)


@pytest.mark.parametrize("widens", [False, True])
def test_a_repeat_heeds_autocast(widens):
    x, weight = random(4, 8, dtype=torch.bfloat16), random(8, dtype=torch.bfloat16)
    assert llmx.layer_norm(x, (8,), weight).dtype == torch.bfloat16
    with mock.patch("llmx.functional.AUTOCAST_TO_FP32", {0: ("cpu",) * widens}), torch.autocast("cpu"):
        assert llmx.layer_norm(x, (8,), weight).dtype == (torch.float32 if widens else torch.bfloat16)
