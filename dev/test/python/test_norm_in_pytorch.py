"""llmx's modules inside PyTorch's machinery: state dicts, autocast, compile, transforms, streams and CUDA graphs."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import llmx
from dev.test.python.norm_support import (
    assert_rounds,
    each_device,
    each_norm,
    exact,
    kernels_only,
    needs_gpu,
    parameters,
    random,
)


class Block(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.first, self.second = llmx.LayerNorm(64, device=device), llmx.RMSNorm(64, device=device)
        self.plain = llmx.LayerNorm(64, elementwise_affine=False)
        for seed, parameter in enumerate(self.parameters()):
            parameter.data.copy_(random(64, seed=seed))

    def forward(self, x):
        out, total = llmx.fused_add_rms_norm(self.first(x), x, 64, self.second.weight)
        return self.second(out), self.plain(total)


def step(model, x):
    outputs = model(x)
    return *outputs, *torch.autograd.grad(outputs, [x, *model.parameters()], [x.detach()] * 2)


@each_device
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LayerNorm", {}),
        ("LayerNorm", {"bias": False}),
        ("RMSNorm", {"eps": 0.1}),
        ("RMSNorm", {"elementwise_affine": False}),
    ],
)
def test_modules_stand_in_for_pytorch(device, name, options):
    theirs, ours = (getattr(package, name)((3, 8), device=device, **options) for package in (nn, llmx))
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    for parameter in theirs.parameters():
        parameter.data.copy_(random(3, 8, seed=1))
    ours.load_state_dict(theirs.state_dict())
    x = random(5, 3, 8, device=device)
    expected = theirs(x)
    for module in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        with kernels_only(), torch.inference_mode():
            torch.testing.assert_close(module(x), expected)


@each_device
@each_norm
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_gives_the_types_that_pytorch_gives(device, name, compiled):
    ours, theirs = getattr(llmx, name), getattr(F, name)
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    inputs = [random(4, 32, device=device, dtype=torch.bfloat16, grad=True)]
    inputs += parameters(name, (32,), device=device, grad=True)
    with torch.autocast(device, torch.bfloat16):
        out = ours(inputs[0], (32,), *inputs[1:], eps=1e-5)
        assert out.dtype == theirs(inputs[0], (32,), *inputs[1:]).dtype
    wide = [exact(t) for t in inputs]
    expected = theirs(wide[0], (32,), *wide[1:], eps=1e-5)
    assert_rounds(out, expected)
    for got, want in zip(
        torch.autograd.grad(out.sum(), inputs), torch.autograd.grad(expected.sum(), wide), strict=True
    ):
        assert_rounds(got, want)


@each_device
def test_compile_is_one_graph_for_any_batch(device):
    torch.compiler.reset()
    model = Block(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, stance in ((3, "default"), (7, "fail_on_recompile")):
        x = random(batch, 5, 64, device=device, grad=True)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(step(compiled, x), step(model, x))


@each_device
def test_inductor(device):
    """On a GPU, with its CUDA graphs. The model leaves Inductor no kernel to write, which would take it a minute."""
    model = nn.Sequential(llmx.LayerNorm(64, device=device), llmx.RMSNorm(64, device=device))
    compiled = torch.compile(model, fullgraph=True, options={"triton.cudagraphs": True, "cpp.vec_isa_ok": False})
    for seed in range(4):
        x = random(16, 64, device=device, seed=seed, grad=True)
        results = [[out := f(x), *torch.autograd.grad(out, [x, *model.parameters()], x)] for f in (compiled, model)]
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_compile_calls_the_kernels_and_allows_in_place():
    targets = []

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    x, residual = random(3, 64), random(3, 64, seed=1)
    expected = llmx.fused_add_rms_norm(x, residual, 64)
    torch.compile(llmx.fused_add_rms_norm, fullgraph=True, backend=backend)(x, residual, 64, inplace=True)
    assert "llmx.norm.default" in targets
    torch.testing.assert_close((x, residual), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [0, 1])
def test_operator_is_registered_rightly(kind):
    x, residual, weight = random(8, 3, grad=True).T, random(3, 8, seed=1, grad=True), random(8, seed=2, grad=True)
    torch.library.opcheck(torch.ops.llmx.norm, (x.detach().requires_grad_(), residual, weight, None, kind, 8, 1e-5))


@each_device
@each_norm
def test_second_derivatives(device, name):
    results = []
    for module, dtype in ((llmx, torch.float32), (F, torch.float64)):
        options = {"device": device, "dtype": dtype, "grad": True}
        x, params = random(3, 16, **options), parameters(name, (16,), **options)
        out = getattr(module, name)(x, (16,), *params, eps=1e-5)
        first = torch.autograd.grad(out.sin().sum(), [x, *params], create_graph=True)
        results.append([g.float() for g in torch.autograd.grad(sum(g.square().sum() for g in first), [x, *params])])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@each_norm
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.vmap(f)(x),
        lambda f, x: torch.func.jacrev(f)(x),
        lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True, strategy="forward-mode"),
        lambda f, x: torch.autograd.grad(checkpoint(f, x.requires_grad_(), use_reentrant=False).sin().sum(), x),
        lambda f, x: torch.fx.symbolic_trace(f)(x),
        lambda f, x: torch.fx.experimental.proxy_tensor.make_fx(f)(x.cos())(x),
        lambda f, x: torch.compile(torch.func.vmap(f), fullgraph=True, backend="eager")(x),
        lambda f, x: f(x.to("meta")).shape,
    ],
    ids=[
        "vmap",
        "jacrev",
        "jvp",
        "batched_grad",
        "forward_mode",
        "checkpoint",
        "fx",
        "make_fx",
        "compiled_vmap",
        "meta",
    ],
)
def test_transforms(name, transform):
    ours, theirs = getattr(llmx, name), getattr(F, name)
    expected = transform(lambda x: theirs(x, (8,)), random(3, 8))
    torch.testing.assert_close(transform(lambda x: ours(x, (8,)), random(3, 8)), expected)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
def test_jit_trace():
    model, x = Block("cpu"), random(2, 64)
    torch.testing.assert_close(torch.jit.trace(model, x.cos())(x), model(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, x = Block("cpu"), random(2, 64)
    torch.testing.assert_close(torch.export.export(model, (x.cos(),), strict=strict).module()(x), model(x))


@needs_gpu
def test_work_is_queued_on_the_current_stream():
    x = torch.zeros(64, 768, device="cuda")
    values = random(64, 768, device="cuda")
    llmx.layer_norm(x, 768)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), kernels_only():
        torch.cuda._sleep(20_000_000)  # on any other stream the norm would see the zeros
        out = llmx.layer_norm(x.copy_(values), 768)
    torch.cuda.synchronize()
    torch.testing.assert_close(out, F.layer_norm(values, (768,)))


@needs_gpu
def test_cuda_graph_replays_forward_and_backward():
    model, x = Block("cuda"), random(300, 64, device="cuda", grad=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), kernels_only():
        captured = [t.detach() for t in step(model, x)]
    x.data.copy_(random(300, 64, seed=9))
    graph.replay()
    torch.testing.assert_close(captured, step(model, x), rtol=0, atol=0)


@needs_gpu
def test_a_weight_on_another_device_is_refused():
    with pytest.raises(RuntimeError, match="device"):
        llmx.layer_norm(random(2, 8, device="cuda"), 8, random(8))
