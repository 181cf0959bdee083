"""The model in PyTorch: the reference for tests and the baseline in benchmarks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dev.reference.config import Config


def rope_angles(config: Config) -> Tensor:
    """(maxT, HS/2)"""
    frequency = 1 / config.rope_theta ** (torch.arange(0, config.head_size, 2) / config.head_size)
    scaling = config.rope_scaling
    turns = scaling.original_seq_len * frequency / (2 * math.pi)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return torch.outer(torch.arange(config.max_seq_len), torch.lerp(frequency / scaling.factor, frequency, kept))


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


def alibi_slopes(heads: int) -> Tensor:
    regular = 1 << (heads.bit_length() - 1)
    steps = torch.cat([torch.arange(regular) + 1.0, torch.arange(heads - regular) + 0.5])
    return torch.exp2(-8 * steps / regular)


def alibi_mask(heads: int, length: int, device: torch.device) -> Tensor:
    """(NH, T, T), causal."""
    positions = torch.arange(length, device=device)
    ahead = positions[None, :] - positions[:, None]
    return (alibi_slopes(heads).to(device)[:, None, None] * ahead).masked_fill(ahead > 0, -math.inf)


def make_norm(config: Config) -> nn.Module:
    return (nn.LayerNorm if config.norm == "layer" else nn.RMSNorm)(config.channels, eps=config.norm_eps)


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        fc_width = config.hidden * (2 if config.activation == "swiglu" else 1)
        self.ln1 = make_norm(config)
        self.qkv = nn.Linear(config.channels, sum(config.qkv_widths), config.qkv_bias)
        self.attproj = nn.Linear(config.qkv_widths[0], config.channels, config.attproj_bias)
        self.ln2 = make_norm(config)
        self.fc = nn.Linear(config.channels, fc_width, config.mlp_bias)
        self.fcproj = nn.Linear(config.hidden, config.channels, config.mlp_bias)

    def attend(self, qkv: Tensor, angles: Tensor) -> Tensor:
        config = self.config
        parts = torch.split(qkv, config.qkv_widths, dim=-1)
        q, k, v = (part.view(*qkv.shape[:2], -1, config.head_size).transpose(1, 2) for part in parts)
        if config.positions == "rope":
            q, k = rotate(q, angles), rotate(k, angles)
        mask = alibi_mask(config.num_heads, q.shape[2], q.device).to(q.dtype) if config.positions == "alibi" else None
        grouped = config.num_kv_heads != config.num_heads
        out = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=grouped)
        return out.transpose(1, 2).flatten(2)

    def activate(self, pre: Tensor) -> Tensor:
        if self.config.activation == "gelu":
            return functional.gelu(pre, approximate="tanh")
        gate, up = pre.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        x = x + self.attproj(self.attend(self.qkv(self.ln1(x)), angles))
        out: Tensor = x + self.fcproj(self.activate(self.fc(self.ln2(x))))
        return out


class NamedTensor(NamedTuple):
    name: str  # as in the tensor table of train_gpt2.cu
    layer: int
    value: nn.Parameter

    @property
    def is_vocabulary(self) -> bool:
        return self.name in ("wte", "headw")


class Transformer(nn.Module):
    angles: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.channels)
        self.wpe = nn.Embedding(config.max_seq_len, config.channels) if config.positions == "learned" else None
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_layers))
        self.lnf = make_norm(config)
        self.head = None if config.tied_head else nn.Linear(config.channels, config.vocab_size, bias=False)
        self.register_buffer("angles", rope_angles(config), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, T) ids to (B, T, V) logits."""
        length = tokens.shape[1]
        x = self.wte(tokens)
        if self.wpe is not None:
            x = x + self.wpe.weight[:length]
        for block in self.blocks:
            x = block(x, self.angles[:length])
        return functional.linear(self.lnf(x), (self.head or self.wte).weight)

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(self(inputs).flatten(0, 1).float(), targets.flatten())

    def tensors(self) -> Iterator[NamedTensor]:
        """In the order of the flat parameter vector."""
        yield NamedTensor("wte", 0, self.get_parameter("wte.weight"))
        if self.wpe is not None:
            yield NamedTensor("wpe", 0, self.get_parameter("wpe.weight"))
        for name in ("ln1", "qkv", "attproj", "ln2", "fc", "fcproj", "lnf", "head"):
            owners = [self] if name in ("lnf", "head") else self.blocks
            for part in ("weight", "bias"):
                for layer, owner in enumerate(owners):
                    if (value := getattr(getattr(owner, name), part, None)) is not None:
                        yield NamedTensor(name + part[0], layer, value)

    def optimizer(self, learning_rate: float, weight_decay: float) -> torch.optim.AdamW:
        """The trainer's AdamW: gains and biases do not decay."""
        groups = [
            {"params": [p for p in self.parameters() if p.dim() == 2], "weight_decay": weight_decay},
            {"params": [p for p in self.parameters() if p.dim() == 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, learning_rate, betas=(0.9, 0.95), eps=1e-8, fused=True)


@torch.no_grad()
def random_model(config: Config, seed: int) -> Transformer:
    """No tensor is trivial, scores and logits are of order 1, and every weight is exact in bf16."""
    model = Transformer(config)
    generator = torch.Generator().manual_seed(seed)
    for name, _, value in model.tensors():
        if value.dim() == 1:
            value.normal_(1.0 if name.endswith("w") else 0.0, 0.1, generator=generator)
        else:
            fan_in = value.shape[1] * (config.num_layers if name.endswith("projw") else 1)
            value.normal_(0.0, fan_in**-0.5, generator=generator)
        value.copy_(value.bfloat16())
    return model
