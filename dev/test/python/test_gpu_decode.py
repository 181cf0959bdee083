"""Cached decoding by the CUDA kernels against PyTorch's logits: on a GPU if there is one, and on the emulator."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from dev.reference.config import RopeScaling, family_config
from dev.reference.model import random_model
from dev.reference.native_file import write_model

PROGRAMS = Path(__file__).resolve().parents[3] / os.environ.get("BUILD", "build") / "tests"
# family, query heads, KV heads
FAMILIES = [("gpt2", 2, 2), ("llama", 3, 1), ("qwen2", 4, 2), ("alibi", 2, 1), ("speedrun", 2, 1), ("masked", 2, 1)]
ROWS = {"fused": 3, "plain": 9}


def decode(program, model, tokens, lengths, steps, folder):
    """Which path ran, and its (steps, rows, V) logits."""
    write_model(folder / "model.safetensors", model, torch.bfloat16)
    tokens.numpy().astype(np.int32).tofile(folder / "tokens")
    files = [folder / name for name in ("model.safetensors", "tokens", "logits")]
    done = subprocess.run([program, *files, *map(str, [steps, *lengths])], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    logits = torch.from_numpy(np.fromfile(folder / "logits", np.float32))
    return done.stdout.strip(), logits.view(steps, len(lengths), -1)


@torch.no_grad()
def check(build, config, path, steps, folder, rows=None):
    program = PROGRAMS / f"decode_logits-{build}"
    if not program.exists():
        pytest.skip(f"{program.name} is not built")
    model, rows, length = random_model(config, seed=5), rows or ROWS[path], config.max_seq_len
    tokens = torch.randint(config.vocab_size, (rows, length), generator=torch.Generator().manual_seed(6))
    tokens[::2, length // 2] = tokens[1::2, -2] = config.document_token  # in a prompt, and among the steps
    lengths = torch.linspace(1, length - steps + 1, rows).long()
    ran, got = decode(program, model, tokens, lengths.tolist(), steps, folder)
    assert ran == path

    def their_logits(dtype):
        positions = lengths - 1 + torch.arange(steps)[:, None]
        return model.to(dtype)(tokens)[torch.arange(rows), positions].float()

    want = their_logits(torch.float32)
    if build.endswith("FP32"):
        torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
    else:  # as near to the exact logits as PyTorch's own bf16 is
        ours, theirs = got - want, their_logits(torch.bfloat16) - want
        assert ours.norm() < 1.25 * theirs.norm()
        assert ours.abs().max() < 2 * theirs.abs().max()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["BF16", "FP32"])
@pytest.mark.parametrize("path", ROWS)
@pytest.mark.parametrize("head_size", [32, 64, 128])
@pytest.mark.parametrize(("family", "heads", "kv_heads"), [*FAMILIES[:2], *FAMILIES[4:]])
def test_on_gpu(family, heads, kv_heads, head_size, path, precision, tmp_path):
    if path == "fused" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the fused decoder needs compute capability 8.0")
    config = family_config(family, 2, heads * head_size, heads, 1001, 340, kv_heads=kv_heads)
    check(f"cuda-{precision}", config, path, 24, tmp_path)


@pytest.mark.parametrize("path", ROWS)
@pytest.mark.parametrize(
    ("family", "heads", "kv_heads", "head_size", "precision"),
    [
        (*FAMILIES[0], 64, "BF16"),
        (*FAMILIES[1], 128, "FP32"),
        (*FAMILIES[2], 32, "BF16"),
        (*FAMILIES[3], 32, "FP32"),
        (*FAMILIES[4], 64, "FP32"),
        (*FAMILIES[5], 32, "FP32"),
    ],
)
def test_on_emulator(family, heads, kv_heads, head_size, precision, path, tmp_path):
    config = family_config(family, 2, 48, heads, 67, 7, kv_heads=kv_heads, head_size=head_size)
    check(f"emulator-{precision}", config, path, 2, tmp_path)


@pytest.mark.parametrize(("family", "path"), [("llama", "fused"), ("smollm3", "plain")])
def test_fused_decoder_takes_yarn_and_declines_layers_without_rope(family, path, tmp_path):
    yarn = RopeScaling(8.0, original_seq_len=4, type="yarn")
    config = replace(family_config(family, 2, 48, 2, 67, 7, kv_heads=1, head_size=32), rope_scaling=yarn)
    check("emulator-FP32", config, path, 2, tmp_path, rows=ROWS["fused"])
