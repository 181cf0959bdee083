"""To and from Hugging Face's names and folders."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor

from dev.reference.config import Config, RopeScaling, family_config
from dev.reference.model import Transformer

GPT2_MODULES = {
    "ln1": "h.{}.ln_1",
    "qkv": "h.{}.attn.c_attn",
    "attproj": "h.{}.attn.c_proj",
    "ln2": "h.{}.ln_2",
    "fc": "h.{}.mlp.c_fc",
    "fcproj": "h.{}.mlp.c_proj",
    "lnf": "ln_f",
}
# Where a tensor is kept in parts, they are in row order.
LLAMA_MODULES = {
    "ln1": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attproj": ["self_attn.o_proj"],
    "ln2": ["post_attention_layernorm"],
    "fc": ["mlp.gate_proj", "mlp.up_proj"],
    "fcproj": ["mlp.down_proj"],
}
LLAMA_OUTER_TENSORS = {"wte": "model.embed_tokens.weight", "lnfw": "model.norm.weight", "headw": "lm_head.weight"}
SUFFIXES = {"w": ".weight", "b": ".bias"}


def gpt2_views(model: Transformer) -> Iterator[tuple[str, Tensor]]:
    """Views of the weights, under GPT-2's names and with its block matrices transposed."""
    for name, layer, value in model.tensors():
        if name in ("wte", "wpe"):
            yield name + ".weight", value.data
        else:
            yield GPT2_MODULES[name[:-1]].format(layer) + SUFFIXES[name[-1]], value.data.t()


def llama_views(model: Transformer) -> Iterator[tuple[str, Tensor]]:
    for name, layer, value in model.tensors():
        if name in LLAMA_OUTER_TENSORS:
            yield LLAMA_OUTER_TENSORS[name], value.data
            continue
        modules = LLAMA_MODULES[name[:-1]]
        rows = model.config.qkv_widths if name.startswith("qkv") else [len(value) // len(modules)] * len(modules)
        for module, part in zip(modules, torch.split(value.data, rows), strict=True):
            yield f"model.layers.{layer}.{module}{SUFFIXES[name[-1]]}", part


def load_gpt2(name: str) -> Transformer:
    """From a folder, or from a hub name such as openai-community/gpt2."""
    wanted = ["config.json", "model.safetensors"]
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=wanted))
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] != "gpt2":
        raise ValueError(f"{name} is a {config['model_type']} model, not GPT-2")
    shape = (config[key] for key in ("n_layer", "n_embd", "n_head", "vocab_size", "n_positions"))
    model = Transformer(family_config("gpt2", *shape))
    stored = {key.removeprefix("transformer."): value for key, value in load_file(folder / wanted[1]).items()}
    for key, view in gpt2_views(model):
        view.copy_(stored[key])
    return model


def rope_scaling_json(scaling: RopeScaling) -> dict[str, object] | None:
    if scaling.factor == 1:
        return None
    original = {"original_max_position_embeddings": scaling.original_seq_len}
    options: dict[str, dict[str, object]] = {
        "linear": {},
        "llama3": {
            "low_freq_factor": scaling.low_freq_factor,
            "high_freq_factor": scaling.high_freq_factor,
            **original,
        },
        "yarn": {
            "beta_slow": scaling.low_freq_factor,
            "beta_fast": scaling.high_freq_factor,
            "attention_factor": scaling.attention_factor or None,
            "truncate": scaling.truncate,
            **original,
        },
    }
    return {"rope_type": scaling.type, "factor": scaling.factor, **options[scaling.type]}


def llama_config_json(config: Config) -> dict[str, object]:
    name = "Qwen2" if config.qkv_bias else "Llama"
    own: dict[str, object] = {}
    if config.window:
        name, own = "Mistral", {"sliding_window": config.window}
    if config.no_rope_every:
        name, own = "SmolLM3", {"no_rope_layer_interval": config.no_rope_every, "pad_token_id": None}
    return {
        "architectures": [f"{name}ForCausalLM"],
        "model_type": name.lower(),
        **own,
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.max_seq_len,
        "num_hidden_layers": config.num_layers,
        "hidden_size": config.channels,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_size,
        "intermediate_size": config.hidden,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "rope_scaling": rope_scaling_json(config.rope_scaling),
        "tie_word_embeddings": config.tied_head,
    }


def write_llama_folder(folder: Path, model: Transformer, dtype: torch.dtype) -> None:
    """One of the families llama, qwen2, mistral and smollm3, as transformers' class of that name."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(llama_config_json(model.config), indent=2) + "\n")
    tensors = {name: view.to("cpu", dtype, copy=True) for name, view in llama_views(model)}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
