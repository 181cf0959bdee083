"""What the tests of the Python package share. PyTorch in float64 is the reference."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
each_norm = pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])


def random(*shape, device="cpu", dtype=torch.float32, seed=0, grad=False):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) + 0.25
    return values.to(device, dtype).requires_grad_(grad)


def parameters(name, shape, **options):
    """The weight, and for layer_norm the bias."""
    return [random(*shape, seed=seed, **options) for seed in ((1, 2) if name == "layer_norm" else (1,))]


def exact(tensor):
    return None if tensor is None else tensor.detach().double().requires_grad_(tensor.requires_grad)


def assert_rounds(actual, expected):
    """`actual` is `expected` rounded once, but for fp32's own errors."""
    slack = 4e-6 * expected.abs().max().item()
    torch.testing.assert_close(actual.double(), expected.double(), rtol=torch.finfo(actual.dtype).eps / 2, atol=slack)


@contextlib.contextmanager
def kernels_only():
    """Fails if the package hands a call to PyTorch's norms."""
    refuse = mock.Mock(side_effect=AssertionError("PyTorch's norm was called"))
    with mock.patch.multiple(F, layer_norm=refuse, rms_norm=refuse):
        yield
