"""A model's shape and options: ModelConfig of llmc/gpt2.h."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

FAMILIES = ("gpt2", "llama", "qwen2", "mistral", "smollm3", "alibi", "modern", "speedrun", "masked")


@dataclass(frozen=True)
class RopeScaling:
    """Stretches RoPE to a longer context. A factor of 1 leaves it as it is."""

    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_seq_len: int = 8192
    type: Literal["llama3", "linear", "yarn"] = "llama3"
    attention_factor: float = 0.0
    truncate: bool = True

    @property
    def magnitude(self) -> float:
        """What RoPE multiplies the length of a query or key by."""
        if self.type != "yarn" or self.factor == 1:
            return 1.0
        return self.attention_factor or 1 + math.log(max(self.factor, 1)) / 10


@dataclass(frozen=True)
class Config:
    """The defaults are GPT-2 124M."""

    max_seq_len: int = 1024
    vocab_size: int = 50257
    num_layers: int = 12
    channels: int = 768
    num_heads: int = 12
    num_kv_heads: int = 12
    head_size: int = 64
    hidden: int = 3072
    norm: Literal["layer", "rms"] = "layer"
    norm_eps: float = 1e-5
    activation: Literal["gelu", "swiglu", "relu2"] = "gelu"
    positions: Literal["learned", "rope", "alibi"] = "learned"
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling = RopeScaling()
    qkv_bias: bool = True
    attproj_bias: bool = True
    mlp_bias: bool = True
    tied_head: bool = True
    qk_norm: Literal["none", "fixed", "learned"] = "none"
    embedding_norm: bool = False
    logit_cap: float = 0.0
    window: int = 0
    full_attention_every: int = 0
    document_masks: bool = False
    document_token: int = 0
    key_shift: bool = False
    value_embeddings: int = 0
    no_rope_every: int = 0

    def has_rope(self, layer: int) -> bool:
        return self.positions == "rope" and not (self.no_rope_every and (layer + 1) % self.no_rope_every == 0)

    def window_of(self, layer: int) -> int:
        """0 if the layer has none."""
        every = self.full_attention_every
        return 0 if every and (self.num_layers - 1 - layer) % every == 0 else self.window

    @property
    def padded_vocab_size(self) -> int:
        return -(-self.vocab_size // 128) * 128

    @property
    def qkv_widths(self) -> list[int]:
        return [heads * self.head_size for heads in (self.num_heads, self.num_kv_heads, self.num_kv_heads)]

    @property
    def is_gpt2(self) -> bool:
        """Whether llm.c's model file can hold it."""
        return self.channels % self.num_heads == 0 and self == family_config(
            "gpt2", self.num_layers, self.channels, self.num_heads, self.vocab_size, self.max_seq_len
        )


def family_config(
    family: str,
    layers: int,
    channels: int,
    heads: int,
    vocab_size: int = 50257,
    max_seq_len: int = 1024,
    *,
    kv_heads: int | None = None,
    head_size: int | None = None,
    hidden: int | None = None,
) -> Config:
    """`alibi` is GPT-2 with ALiBi for positions. `llama` has an untied head; `qwen2` ties it and has a QKV bias.

    `masked` is a Llama with learned QK gains, a cap, windows and document masks, all set to show on a short text.
    So is the window of `mistral`. Every second layer of `smollm3` is without RoPE.
    """
    if heads % (kv_heads or heads):
        raise ValueError(f"{kv_heads} KV heads do not divide {heads} heads")
    if not head_size and channels % heads:
        raise ValueError(f"{heads} heads do not divide {channels} channels")
    gpt2 = Config(
        max_seq_len=max_seq_len,
        vocab_size=vocab_size,
        num_layers=layers,
        channels=channels,
        num_heads=heads,
        num_kv_heads=kv_heads or heads,
        head_size=head_size or channels // heads,
        hidden=hidden or 4 * channels,
    )
    if family in ("gpt2", "alibi"):
        return replace(gpt2, positions="alibi") if family == "alibi" else gpt2
    llama = replace(
        gpt2,
        hidden=hidden or channels // 3 * 8,
        norm="rms",
        activation="swiglu",
        positions="rope",
        qkv_bias=family == "qwen2",
        attproj_bias=False,
        mlp_bias=False,
        tied_head=family == "qwen2",
    )
    if family in ("modern", "speedrun"):
        modern = replace(llama, hidden=gpt2.hidden, activation="relu2", qk_norm="fixed", embedding_norm=True)
        return modern if family == "modern" else replace(modern, logit_cap=15.0, key_shift=True, value_embeddings=4)
    if family == "mistral":
        return replace(llama, window=max(2, max_seq_len // 8))
    if family == "smollm3":
        return replace(llama, no_rope_every=2)
    if family == "masked":
        windowed = replace(llama, window=max(2, max_seq_len // 8), full_attention_every=2)
        return replace(windowed, qk_norm="learned", logit_cap=2.0, document_masks=True, document_token=vocab_size - 6)
    return llama
