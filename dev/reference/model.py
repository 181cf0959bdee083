"""The model in PyTorch: the reference for tests and the baseline in benchmarks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dev.reference.config import Config

QK_GAIN = 1.203125


def kept_share(config: Config, frequency: Tensor) -> Tensor:
    """For each pair that turns: 1 keeps its frequency, and 0 divides it by the scaling's factor."""
    scaling = config.rope_scaling
    if scaling.type == "linear":
        return torch.zeros_like(frequency)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    if scaling.type == "llama3":
        return ((scaling.original_seq_len * frequency / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
    pairs = len(frequency)
    first, last = (pairs * math.log(scaling.original_seq_len / math.tau / n, config.rope_theta) for n in (high, low))
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return 1 - ((torch.arange(pairs) - first) / (last - first or 1e-3)).clamp(0, 1)


def rope_angles(config: Config) -> Tensor:
    """(maxT, HS/2)"""
    turned = config.head_size // 2 if config.key_shift else config.head_size
    frequency = 1 / config.rope_theta ** (torch.arange(0, turned, 2) / turned)
    frequency = torch.lerp(frequency / config.rope_scaling.factor, frequency, kept_share(config, frequency))
    frequency = functional.pad(frequency, (0, (config.head_size - turned) // 2))
    return torch.outer(torch.arange(config.max_seq_len), frequency)


def rotate(heads: Tensor, angles: Tensor, magnitude: float) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    if magnitude != 1:
        cos, sin = magnitude * cos, magnitude * sin
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


def shift_keys(keys: Tensor) -> Tensor:
    """(B, NKV, T, HS): the columns that RoPE leaves still become those of the position before."""
    still = torch.arange(keys.shape[-1], device=keys.device) // (keys.shape[-1] // 4) % 2 == 1
    return torch.where(still, functional.pad(keys, (0, 0, 1, -1)), keys)


def alibi_slopes(heads: int) -> Tensor:
    regular = 1 << (heads.bit_length() - 1)
    steps = torch.cat([torch.arange(regular) + 1.0, torch.arange(heads - regular) + 0.5])
    return torch.exp2(-8 * steps / regular)


def alibi_mask(heads: int, length: int, device: torch.device) -> Tensor:
    """(NH, T, T), causal."""
    positions = torch.arange(length, device=device)
    ahead = positions[None, :] - positions[:, None]
    return (alibi_slopes(heads).to(device)[:, None, None] * ahead).masked_fill(ahead > 0, -math.inf)


def visible_keys(config: Config, layer: int, tokens: Tensor) -> Tensor | None:
    """(B, 1, T, T): whether a query sees a key. None if it sees all up to its own."""
    if not config.window_of(layer) and not config.document_masks:
        return None
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    back = positions[:, None] - positions[None, :]
    in_window = (back >= 0) & (back < (config.window_of(layer) or config.max_seq_len))
    documents = ((tokens == config.document_token) & config.document_masks).cumsum(1)
    return (in_window & (documents[:, :, None] == documents[:, None, :]))[:, None]


def make_norm(config: Config) -> nn.Module:
    return (nn.LayerNorm if config.norm == "layer" else nn.RMSNorm)(config.channels, eps=config.norm_eps)


class Block(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        from_last = config.num_layers - 1 - layer
        self.shifts_keys = config.key_shift and from_last % 4 == 0
        has_table = from_last % 2 == 0 and from_last // 2 < config.value_embeddings
        self.values = nn.Embedding(config.vocab_size, config.qkv_widths[2]) if has_table else None
        fc_width = config.hidden * (2 if config.activation == "swiglu" else 1)
        self.ln1 = make_norm(config)
        self.qkv = nn.Linear(config.channels, sum(config.qkv_widths), config.qkv_bias)
        self.attproj = nn.Linear(config.qkv_widths[0], config.channels, config.attproj_bias)
        self.ln2 = make_norm(config)
        self.fc = nn.Linear(config.channels, fc_width, config.mlp_bias)
        self.fcproj = nn.Linear(config.hidden, config.channels, config.mlp_bias)
        self.qk_gains = nn.Parameter(torch.ones(2 * config.head_size)) if config.qk_norm == "learned" else None

    def attend(self, qkv: Tensor, angles: Tensor, tokens: Tensor) -> Tensor:
        config = self.config
        parts = list(torch.split(qkv, config.qkv_widths, dim=-1))
        if self.values is not None:
            parts[2] = parts[2] + self.values(tokens)
        q, k, v = (part.view(*qkv.shape[:2], -1, config.head_size).transpose(1, 2) for part in parts)
        if config.qk_norm != "none":
            q_gain, k_gain = (QK_GAIN, QK_GAIN) if self.qk_gains is None else self.qk_gains.chunk(2)
            q, k = (functional.rms_norm(x, [config.head_size], eps=config.norm_eps) for x in (q, k))
            q, k = q * q_gain, k * k_gain
        if config.has_rope(self.layer):
            q, k = (rotate(x, angles, config.rope_scaling.magnitude) for x in (q, k))
        if self.shifts_keys:
            k = shift_keys(k)
        mask = alibi_mask(config.num_heads, q.shape[2], q.device).to(q.dtype) if config.positions == "alibi" else None
        if (visible := visible_keys(config, self.layer, tokens)) is not None:
            mask = visible if mask is None else mask.masked_fill(~visible, -math.inf)
        grouped = config.num_kv_heads != config.num_heads
        out = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=grouped)
        return out.transpose(1, 2).flatten(2)

    def activate(self, pre: Tensor) -> Tensor:
        if self.config.activation == "gelu":
            return functional.gelu(pre, approximate="tanh")
        if self.config.activation == "relu2":
            return functional.relu(pre).square()
        gate, up = pre.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def forward(self, x: Tensor, angles: Tensor, tokens: Tensor) -> Tensor:
        x = x + self.attproj(self.attend(self.qkv(self.ln1(x)), angles, tokens))
        out: Tensor = x + self.fcproj(self.activate(self.fc(self.ln2(x))))
        return out


class NamedTensor(NamedTuple):
    name: str  # as in the tensor table of train_gpt2.cu
    layer: int
    value: nn.Parameter

    @property
    def is_vocabulary(self) -> bool:
        return self.name in ("wte", "headw", "valuew")


class Transformer(nn.Module):
    angles: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.channels)
        self.wpe = nn.Embedding(config.max_seq_len, config.channels) if config.positions == "learned" else None
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.num_layers))
        self.lnf = make_norm(config)
        self.head = None if config.tied_head else nn.Linear(config.channels, config.vocab_size, bias=False)
        self.register_buffer("angles", rope_angles(config), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, T) ids to (B, T, V) logits."""
        length = tokens.shape[1]
        x = self.wte(tokens)
        if self.wpe is not None:
            x = x + self.wpe.weight[:length]
        if self.config.embedding_norm:
            x = functional.rms_norm(x, [self.config.channels], eps=self.config.norm_eps)
        for block in self.blocks:
            x = block(x, self.angles[:length], tokens)
        logits, cap = functional.linear(self.lnf(x), (self.head or self.wte).weight), self.config.logit_cap
        return cap * torch.tanh(logits / cap) if cap else logits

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
        for layer in range(self.config.num_layers if self.config.qk_norm == "learned" else 0):
            yield NamedTensor("qknormw", layer, self.get_parameter(f"blocks.{layer}.qk_gains"))
        for table, layer in enumerate(range(self.config.num_layers - 1, -1, -2)[: self.config.value_embeddings]):
            yield NamedTensor("valuew", table, self.get_parameter(f"blocks.{layer}.values.weight"))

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
