"""Whole runs of `train_gpt2 --optimizer muon` against torch.optim.Muon and AdamW."""

import subprocess
from pathlib import Path

import pytest
import torch

from dev.reference import llmc_files, native_file
from dev.reference.config import family_config
from dev.reference.model import random_model

ROOT = Path(__file__).resolve().parents[3]
B, T, STEPS, WARMUP, RAMP = 2, 32, 8, 2, 4
RATE, MUON_RATE, DECAY = 0.003, 0.02, 0.1


def separate_matrices(model):
    """(weight, first row, rows) of every matrix that Muon treats on its own."""
    config = model.config
    for block in model.blocks:
        halves = [config.hidden] * (2 if config.activation == "swiglu" else 1)
        whole = [config.channels]
        for layer, heights in (
            (block.qkv, config.qkv_widths),
            (block.fc, halves),
            (block.attproj, whole),
            (block.fcproj, whole),
        ):
            for index, rows in enumerate(heights):
                yield layer.weight, sum(heights[:index]), rows


def pytorch_losses(model, ids):
    parts = list(separate_matrices(model))
    views = [weight.data[first : first + rows] for weight, first, rows in parts]
    muon = torch.optim.Muon(views, weight_decay=DECAY)
    adamw = model.optimizer(RATE, DECAY)
    losses = []
    for step in range(STEPS):
        shape = min((step + 1) / WARMUP, 1, (STEPS - step) / (STEPS / 2))
        muon.param_groups[0].update(lr=MUON_RATE * shape, momentum=0.85 + 0.1 * min(step / RAMP, 1))
        for group in adamw.param_groups:
            group["lr"] = RATE * shape
        model.zero_grad()
        loss = model.loss(ids[:-1].view(B, T), ids[1:].view(B, T))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for view, (weight, first, rows) in zip(views, parts, strict=True):
            view.grad = weight.grad[first : first + rows]
        for weight, _, _ in parts:
            weight.grad = None  # so that AdamW passes it over
        muon.step()
        adamw.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("family", "kv_heads"), [("gpt2", 4), ("llama", 2)])
def test_muon_trains_as_pytorch_does(tmp_path, monkeypatch, family, kv_heads):
    model = random_model(family_config(family, 2, 32, 4, 67, T, kv_heads=kv_heads), seed=0)
    ids = torch.randint(67, (B * T + 1,), generator=torch.Generator().manual_seed(1))
    native_file.write_model(weights := tmp_path / "model.safetensors", model, torch.float32)
    llmc_files.write_shard(shard := tmp_path / "tokens.bin", ids)
    flags = f"--optimizer muon -a 1 -b {B} -t {T} -x {STEPS} -u {WARMUP} -l {RATE} -c {DECAY} -v 0 -s 0"
    flags += f" --muon-lr {MUON_RATE} --muon-ramp-steps {RAMP}"
    command = [ROOT / "train_gpt2", "-e", weights, "-j", shard, *flags.split()]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    ours = [float(line.split()[4]) for line in output.splitlines() if line.startswith("step")]

    # The CPU build iterates in fp32. Releases of PyTorch ask for bf16 in these two ways.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    monkeypatch.setattr(torch, "bfloat16", torch.float32)
    theirs = pytorch_losses(model, ids)
    assert theirs[-1] < theirs[0] - 1
    assert ours == pytest.approx(theirs, abs=2e-5)
