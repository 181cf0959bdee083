"""Our own model file, for configurations that neither llm.c's nor Hugging Face's formats hold."""

from __future__ import annotations

import json
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional

from dev.reference.model import Transformer


def write_model(path: Path, model: Transformer, dtype: torch.dtype) -> None:
    config = model.config
    fields = {"version": 1, "padded_vocab_size": config.padded_vocab_size, **asdict(config)}
    fields.pop("rope_scaling")
    fields.update({f"rope_{key}": value for key, value in asdict(config.rope_scaling).items()})
    tensors = {}
    for (name, is_vocabulary), layers in groupby(model.tensors(), lambda tensor: (tensor.name, tensor.is_vocabulary)):
        stacked = torch.stack([layer.value.data.view(len(layer.value), -1) for layer in layers])  # (layers, rows, cols)
        padding = config.padded_vocab_size - config.vocab_size if is_vocabulary else 0
        tensors[name] = functional.pad(stacked, (0, 0, 0, padding)).to("cpu", dtype)
    save_file(tensors, path, metadata={"llmx.config": json.dumps(fields)})
