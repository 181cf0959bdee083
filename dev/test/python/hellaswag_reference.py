"""PyTorch's HellaSwag losses. They take minutes, so they are kept under build/ between runs."""

import hashlib
import json
from pathlib import Path

import torch
import transformers

CACHE = Path(__file__).resolve().parents[3] / "build" / "hellaswag-reference"


@torch.no_grad()
def ending_losses(model, tokenizer, row):
    """The mean loss of each ending. The context goes through the model once."""
    context = tokenizer.encode(row["ctx"])
    endings = [torch.tensor(tokenizer.encode(" " + ending)) for ending in row["endings"]]
    past = model.base_model(torch.tensor([context[:-1]]), use_cache=True).past_key_values
    past.batch_repeat_interleave(len(endings))
    inputs = [torch.cat([torch.tensor(context[-1:]), ending[:-1]]) for ending in endings]
    padded = torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True)
    hidden = model.base_model(padded, past_key_values=past).last_hidden_state
    logits = model.lm_head(torch.cat([states[: len(ending)] for states, ending in zip(hidden, endings, strict=True)]))
    losses = torch.nn.functional.cross_entropy(logits, torch.cat(endings), reduction="none")
    return [part.mean().item() for part in losses.split([len(ending) for ending in endings])]


def reference_losses(name, lines):
    key = hashlib.sha256(json.dumps([name, lines, transformers.__version__, torch.__version__]).encode()).hexdigest()
    kept = CACHE / f"{key}.json"
    if not kept.exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        losses = [ending_losses(model, tokenizer, json.loads(line)) for line in lines]
        CACHE.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(losses))
    return json.loads(kept.read_text())
