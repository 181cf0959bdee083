"""llm.c's model, debug-state and shard files."""

from __future__ import annotations

from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from dev.reference.model import Transformer

MODEL_MAGIC, DEBUG_STATE_MAGIC = 20240326, 20240327
SHARD_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by magic number
HEADER_SLOTS = 256


def write_array(file: BinaryIO, values: Tensor, dtype: torch.dtype) -> None:
    file.write(values.detach().to("cpu", dtype).flatten().view(torch.uint8).numpy().data)


def write_header(file: BinaryIO, *slots: int) -> None:
    write_array(file, torch.tensor([*slots, *[0] * (HEADER_SLOTS - len(slots))]), torch.int32)


def write_flat_vector(file: BinaryIO, model: Transformer, dtype: torch.dtype, *, gradients: bool = False) -> None:
    config = model.config
    for tensor in model.tensors():
        values = tensor.value.grad if gradients else tensor.value
        assert values is not None, "the backward pass has not run"
        write_array(file, values, dtype)
        if tensor.is_vocabulary:
            file.write(bytes((config.padded_vocab_size - config.vocab_size) * values.shape[1] * dtype.itemsize))


def write_model(path: Path, model: Transformer, dtype: torch.dtype) -> None:
    c = model.config
    if not c.is_gpt2:
        raise ValueError(f"{path}: llm.c's model file holds GPT-2 alone")
    version = {torch.float32: 3, torch.bfloat16: 5}[dtype]
    shape = (c.max_seq_len, c.vocab_size, c.num_layers, c.num_heads, c.channels, c.padded_vocab_size)
    with path.open("wb") as file:
        write_header(file, MODEL_MAGIC, version, *shape)
        write_flat_vector(file, model, dtype)


def write_debug_state(path: Path, model: Transformer, inputs: Tensor, targets: Tensor) -> None:
    """Runs the batch forward and backward. Gradients follow the tensor table, so any configuration fits."""
    model.zero_grad()
    logits = model(inputs)
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    torch.autograd.backward(loss)
    with path.open("wb") as file:
        write_header(file, DEBUG_STATE_MAGIC, 2, *inputs.shape)
        for ids in (inputs, targets):
            write_array(file, ids, torch.int32)
        for values in (logits, loss):
            write_array(file, values, torch.float32)
        write_flat_vector(file, model, torch.float32, gradients=True)


def read_shard(path: Path) -> Tensor:
    header = np.fromfile(path, "<i4", HEADER_SLOTS)
    if len(header) < HEADER_SLOTS or header[0] not in SHARD_TYPES:
        raise ValueError(f"{path} is not a token shard; `llmx prepare` makes them")
    ids = np.fromfile(path, SHARD_TYPES[header[0]], header[2], offset=header.nbytes)
    return torch.from_numpy(ids.astype(np.int64))


def write_shard(path: Path, ids: Tensor) -> None:
    magic, version = (20240520, 1) if ids.max() < 1 << 16 else (20240801, 7)
    with path.open("wb") as file:
        write_header(file, magic, version, len(ids))
        file.write(ids.numpy().astype(SHARD_TYPES[magic]).tobytes())
