"""Writes a model, its debug state and its first training steps, for test_gpt2 to check against.

python -m dev.reference.write                                         a random model of the 124M shape
python -m dev.reference.write --pretrained openai-community/gpt2 --tokens tiny_shakespeare_val.bin
python -m dev.reference.write --family llama --layers 4 --kv-heads 4 --out /tmp/llama
"""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from dev.reference import hugging_face, llmc_files, native_file
from dev.reference.config import FAMILIES, Config, RopeScaling, family_config
from dev.reference.model import Transformer, random_model


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--out", default="gpt2_124M", metavar="PREFIX", help="what the files' names start with (%(default)s)")
    add("--pretrained", metavar="NAME", help="a GPT-2 folder or hub name, instead of a random model")
    add("--tokens", type=Path, metavar="SHARD", help="take the batch from the start of this shard, not at random")
    add("-b", "--batch-size", type=positive, default=4)
    add("-t", "--seq-len", type=positive, default=64)
    add("--steps", type=int, default=10, help="training steps to record; 0 records none (%(default)s)")
    add("--learning-rate", type=float, help="(1e-4 as in llm.c; 2e-5 for a random model, which falls smoothly there)")
    add("--weight-decay", type=float, default=0.0)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add = parser.add_argument_group("the random model").add_argument
    add("--family", choices=FAMILIES, default="gpt2")
    for flag, default in (("layers", 12), ("channels", 768), ("heads", 12), ("vocab-size", 50257), ("context", 1024)):
        add(f"--{flag}", type=positive, default=default, help="(%(default)s)")
    for flag in ("kv-heads", "head-size", "hidden"):
        add(f"--{flag}", type=positive)
    add("--rope-factor", type=float, default=1.0, help="stretches RoPE from a context of half the length")
    add("--rope-type", choices=["llama3", "linear", "yarn"], default="llama3")
    add("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    if args.learning_rate is None:
        args.learning_rate = 1e-4 if args.pretrained else 2e-5
    return args


def config_of(args: argparse.Namespace) -> Config:
    shape = (args.layers, args.channels, args.heads, args.vocab_size, args.context)
    config = family_config(args.family, *shape, kv_heads=args.kv_heads, head_size=args.head_size, hidden=args.hidden)
    if args.rope_factor == 1:
        return config
    scaling = RopeScaling(args.rope_factor, original_seq_len=args.context // 2, type=args.rope_type)
    return replace(config, rope_scaling=scaling)


def make_batch(args: argparse.Namespace, config: Config) -> tuple[Tensor, Tensor]:
    count = args.batch_size * args.seq_len + 1
    if args.seq_len > config.max_seq_len:
        raise ValueError(f"--seq-len {args.seq_len} is longer than the model's context of {config.max_seq_len}")
    if args.tokens:
        ids = llmc_files.read_shard(args.tokens)[:count]
        if len(ids) < count or ids.max() >= config.vocab_size:
            raise ValueError(f"{args.tokens} does not start with {count} ids below {config.vocab_size}")
    else:  # by Zipf's law, so that ids repeat as in text; the last id shows a fault at the edge of the padding
        ranks = config.vocab_size ** torch.rand(count, generator=torch.Generator().manual_seed(args.seed))
        ids = config.vocab_size - ranks.long()
    ids = ids.to(args.device)
    return ids[:-1].view(args.batch_size, -1), ids[1:].view(args.batch_size, -1)


def write_weights(prefix: str, model: Transformer) -> Path:
    """In the most common format that holds them. Only random models go beyond GPT-2, and those are exact in bf16."""
    if model.config.is_gpt2:
        llmc_files.write_model(path := Path(f"{prefix}.bin"), model, torch.float32)
        llmc_files.write_model(Path(f"{prefix}_bf16.bin"), model, torch.bfloat16)
    elif model.config.positions == "rope" and model.config.qk_norm == "none":
        hugging_face.write_llama_folder(path := Path(prefix), model, torch.bfloat16)
    else:
        native_file.write_model(path := Path(f"{prefix}.safetensors"), model, torch.bfloat16)
    return path


def train(model: Transformer, batch: tuple[Tensor, Tensor], args: argparse.Namespace) -> list[float]:
    optimizer = model.optimizer(args.learning_rate, args.weight_decay)
    losses = []
    for _ in range(args.steps):
        optimizer.zero_grad()
        loss = model.loss(*batch)
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(round(loss.item(), 6))
    return losses


def write(args: argparse.Namespace) -> None:
    model = hugging_face.load_gpt2(args.pretrained) if args.pretrained else random_model(config_of(args), args.seed)
    batch = make_batch(args, model.config)
    model.to(args.device)
    state_path = Path(f"{args.out}_debug_state.bin")
    steps_path = state_path.with_suffix(".json")
    state_path.parent.mkdir(parents=True, exist_ok=True)
    steps_path.unlink(missing_ok=True)  # it would describe the files that are about to be replaced
    model_path = write_weights(args.out, model)
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernels are less exact
        llmc_files.write_debug_state(state_path, model, *batch)
        losses = train(model, batch, args)
    if losses:
        steps = {"learning_rate": args.learning_rate, "weight_decay": args.weight_decay, "losses": losses}
        steps_path.write_text(json.dumps({**steps, "random_weights": not args.pretrained}, indent=2) + "\n")
        print("losses:", *losses)
    print(f"check with: ./test_gpt2 --model {model_path} --state {state_path}")


def main(arguments: list[str] | None = None) -> None:
    try:
        write(parse_arguments(arguments))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
