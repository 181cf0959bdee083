"""Writes a Hugging Face folder with the blocks of Llama 3.2 1B, random weights, and a made-up tokenizer.

    python -m dev.bench.random_llama llama-1b

It needs no network. Nearly every token spells letters, so a stream has text to send for each.
"""

import argparse
import itertools
import json
import string
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HEAD_SIZE = 64
END = "<|endoftext|>"


def make_tokenizer(size: int) -> Tokenizer:
    letters = string.ascii_letters
    pairs = list(itertools.product(letters, letters))
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = (pairs + [(a + b, c) for a, b in pairs for c in letters])[: size - len(tokens) - 1]
    tokens += [left + right for left, right in merges]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    return tokenizer


def make_weights(vocabulary: int, layers: int, width: int, kv_width: int) -> dict[str, torch.Tensor]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)

    def matrix(rows: int, columns: int) -> torch.Tensor:
        return torch.randn(rows, columns, device=device).div(columns**0.5).bfloat16().cpu()

    weights = {"model.embed_tokens.weight": matrix(vocabulary, width)}
    weights["model.norm.weight"] = torch.ones(width).bfloat16()
    for layer in range(layers):
        block = {
            "input_layernorm": torch.ones(width).bfloat16(),
            "post_attention_layernorm": torch.ones(width).bfloat16(),
            "self_attn.q_proj": matrix(width, width),
            "self_attn.k_proj": matrix(kv_width, width),
            "self_attn.v_proj": matrix(kv_width, width),
            "self_attn.o_proj": matrix(width, width),
            "mlp.gate_proj": matrix(4 * width, width),
            "mlp.up_proj": matrix(4 * width, width),
            "mlp.down_proj": matrix(width, 4 * width),
        }
        weights |= {f"model.layers.{layer}.{name}.weight": values for name, values in block.items()}
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--vocabulary", type=int, default=49152)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--heads", type=int, default=32, help=f"of {HEAD_SIZE} channels each")
    parser.add_argument("--context", type=int, default=8192)
    options = parser.parse_args()
    width, kv_heads = options.heads * HEAD_SIZE, max(options.heads // 4, 1)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": options.vocabulary,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": options.layers,
        "num_attention_heads": options.heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": options.context,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": True,
        "eos_token_id": options.vocabulary - 1,
    }
    options.folder.mkdir()
    (options.folder / "config.json").write_text(json.dumps(config, indent=2))
    make_tokenizer(options.vocabulary).save(str(options.folder / "tokenizer.json"))
    weights = make_weights(options.vocabulary, options.layers, width, kv_heads * HEAD_SIZE)
    save_file(weights, options.folder / "model.safetensors", metadata={"format": "pt"})


if __name__ == "__main__":
    main()
