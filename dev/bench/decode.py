"""GPT-2 decoding in bf16: ours beside PyTorch, compiled and replayed as one CUDA graph a token.

Both decode positions 32 to 288 from random weights, and sample on the device at temperature 1.
usage: python -m dev.bench.decode [CASE...]    after `make decode-benchmarks`; a case is as for decode_speed
"""

from __future__ import annotations

import argparse
import math
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dev.reference.config import family_config
from dev.reference.model import Block, Transformer

FIRST, STEPS = 32, 256
LAYERS_AND_HEADS = {"124M": (12, 12), "355M": (24, 16), "774M": (36, 20), "1558M": (48, 25)}


def block_step(block: Block, x: Tensor, keys: Tensor, values: Tensor, position: Tensor) -> Tensor:
    """x is (N, C), and the caches are (N, NH, capacity, HS)."""
    q, k, v = (part.view(*keys.shape[:2], 1, -1) for part in block.qkv(block.ln1(x)).chunk(3, dim=-1))
    keys[:, :, position] = k
    values[:, :, position] = v
    future = torch.arange(keys.shape[2], device=x.device) > position
    scores = (q @ keys.mT / math.sqrt(q.shape[-1])).masked_fill(future, -math.inf)
    x = x + block.attproj((scores.softmax(-1) @ values).flatten(1))
    out: Tensor = x + block.fcproj(block.activate(block.fc(block.ln2(x))))
    return out


def draw(model: Transformer, x: Tensor, tokens: Tensor, position: Tensor) -> None:
    """The largest of logit - log(exponential noise) is a sample from the softmax."""
    logits = functional.linear(model.lnf(x), model.wte.weight).float()
    tokens.copy_((logits - torch.empty_like(logits).exponential_().log()).argmax(-1))
    position.add_(1)


def as_graph(step: Callable[[], None]) -> Callable[[], None]:
    step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


@torch.no_grad()
def pytorch_speed(shape: str, rows: int) -> float:
    """Tokens a second. One compiled block serves every layer, which keeps compiling short."""
    layers, heads = LAYERS_AND_HEADS[shape]
    with torch.device("cuda"):
        model = Transformer(family_config("gpt2", layers, 64 * heads, heads, vocab_size=50304)).bfloat16()
        caches = [[torch.randn(rows, heads, FIRST + STEPS, 64).bfloat16() for _ in "kv"] for _ in model.blocks]
        tokens, position = torch.zeros(rows, dtype=torch.long), torch.tensor([FIRST])
    # With one row, this option turns the GEMMs into fused, tuned reductions.
    options: dict[str, Any] = {"coordinate_descent_tuning": rows == 1}
    compiled_block = torch.compile(block_step, fullgraph=True, dynamic=False, options=options)
    compiled_draw = torch.compile(draw, fullgraph=True, dynamic=False, options=options)

    def step() -> None:
        x = model.wte(tokens) + model.get_submodule("wpe")(position)
        for block, (keys, values) in zip(model.blocks, caches, strict=True):
            assert isinstance(block, Block)
            x = compiled_block(block, x, keys, values, position)
        compiled_draw(model, x, tokens, position)

    replay = as_graph(step)
    seconds = []
    for _ in range(5):
        position.fill_(FIRST)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS):
            replay()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return rows * STEPS / statistics.median(seconds)


def our_speed(program: Path, case: str) -> float:
    command = [str(program), "--first", str(FIRST), "--steps", str(STEPS), case]
    return float(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["124M", "1558M", "124Mx64"], metavar="SHAPE[xROWS]")
    parser.add_argument("--program", type=Path, default=Path("build/bench/decode_speed"))
    arguments = parser.parse_args()
    if not arguments.program.exists():
        parser.error(f"{arguments.program} is not built; run `make decode-benchmarks`")
    for case in arguments.cases:
        if case.partition("x")[0] not in LAYERS_AND_HEADS:
            parser.error(f"{case}: choose a shape from {', '.join(LAYERS_AND_HEADS)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, positions {FIRST} to {FIRST + STEPS}, tok/s")
    print(f"{'case':<10} {'llmx':>9} {'PyTorch':>9} {'ratio':>6}", flush=True)
    for case in arguments.cases:
        shape, _, rows = case.partition("x")
        ours = our_speed(arguments.program.resolve(), case)
        theirs = pytorch_speed(shape, int(rows or 1))
        print(f"{case:<10} {ours:9.0f} {theirs:9.0f} {ours / theirs:6.2f}", flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
