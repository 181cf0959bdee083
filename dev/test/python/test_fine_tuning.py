"""Fine-tuning against transformers: the loss on completions alone, dropout, and the way back to Hugging Face."""

import json
import os
import re
import subprocess

import pytest
import torch
from inference_support import PROMPTS, ROOT, assert_generates_like_gpt2, generate_rows, llmx, load_theirs, make_folder

T, STEPS, RATE, SEED = 32, 5, 0.003, 42
# Any two are too long to share a row, so each is alone in its own, as it is for transformers.
PAIRS = [
    ("Q: who jumps?\nA:", " a quick brown fox"),
    ("The café on the", " corner sells pies, tarts"),
    ("", "Rivers run down to the sea; fish go up"),
    ("In 1969 three people flew to", " 🚀 Mars"),
    ("Say nothing at all, please.", ""),
    ("x<|endoftext|>y", "z, z, z, z, z."),
]


def write_pairs(path, pairs):
    path.write_text("".join(json.dumps({"prompt": prompt, "completion": rest}) + "\n" for prompt, rest in pairs))
    return path


def figures(output, label):
    return [float(figure) for figure in re.findall(rf"{label} (\d+\.\d+)", output)]


def noise(seed, index):
    """hash_noise of llmc/base/noise.h. Products wrap in int64, which leaves their low 32 bits right."""
    x = (torch.as_tensor(index) * 0x9E3779B1 & 0xFFFFFFFF) ^ seed
    x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ x >> 16


def transformers_losses(folder, dropout):
    model, tokenizer = load_theirs(folder)
    end = tokenizer.eos_token_id
    inputs, labels = torch.zeros(len(PAIRS), T, dtype=int), torch.full((len(PAIRS), T), -100)
    for row, (prompt, completion) in enumerate(PAIRS):
        given = tokenizer(prompt).input_ids or [end]
        ids = torch.tensor([*given, *tokenizer(completion, add_special_tokens=False).input_ids, end])
        assert T / 2 < len(ids) - 1 <= T
        inputs[row, : len(ids) - 1] = ids[:-1]
        labels[row, len(given) - 1 : len(ids) - 1] = ids[len(given) :]

    def drop(site):
        def hook(_module, _inputs, values):
            draws = noise(noise(noise(noise(SEED, len(losses)), 0), site), torch.arange(values.numel()))
            return values * ((draws >> 8) / 2**24 >= dropout).view_as(values) / (1 - dropout)

        return hook

    if dropout:
        branches = [module for block in model.transformer.h for module in (block.attn.resid_dropout, block.mlp.dropout)]
        for site, module in enumerate([model.transformer.drop, *branches]):
            module.register_forward_hook(drop(site))
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.95), weight_decay=0)
    losses, norms = [], []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1), labels.flatten())
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        losses.append(loss.item())
    return losses, norms


@pytest.mark.parametrize(("shape", "B", "dropout"), [("gpt2", 4, 0), ("llama3", 2, 0), ("gpt2", 6, 0.25)])
def test_completions_train_as_in_transformers(tmp_path, shape, B, dropout):
    folder, data = make_folder(tmp_path / "model", shape), tmp_path / "data"
    pairs = write_pairs(tmp_path / "pairs.jsonl", PAIRS)
    subprocess.run(
        [ROOT / "llmx", "prepare", pairs, "--tokenizer", folder, "--val-tokens", "0", "-o", data], check=True
    )
    rows = -(-len(PAIRS) // B) * B
    flags = f"-a 1 -b {B} -t {T} -d {rows * T} -x {STEPS} -k constant -l {RATE} -s 0 --dropout {dropout} --threads 1"
    output = llmx("train", "-e", folder, "-j", data / "train_000000.bin", *flags.split()).stdout
    losses, norms = transformers_losses(folder, dropout)
    assert losses[-1] < losses[0] - 0.3
    assert figures(output, r"\| loss") == pytest.approx(losses, abs=1e-4)
    assert figures(output, "norm") == pytest.approx(norms, abs=1e-3)
    assert figures(output, "val loss")[0] == pytest.approx(transformers_losses(folder, 0)[0][0], abs=1e-5)


def test_examples_teach_it_to_answer_and_stop(tmp_path):
    answers = {"cat": " meows", "dog": " barks, loudly", "café": " sells cakes"}
    pairs = write_pairs(tmp_path / "pairs.jsonl", [(f"The {name}:", rest) for name, rest in answers.items()] * 100)
    flags = ["--text", pairs, "--out", tmp_path / "run", "-x", 150, "-l", 0.01, "-d", 256, "--threads", 1]
    llmx("train", "--model", make_folder(tmp_path / "model", "gpt2"), *flags)
    rows = generate_rows(tmp_path / "run", [f"The {name}:" for name in answers], "--temperature", 0)
    assert [(row["completion"], row["finish"]) for row in rows] == [(rest, "end_of_text") for rest in answers.values()]


@pytest.mark.skipif(not os.environ.get("LLMX_FULL"), reason="takes minutes; set LLMX_FULL=1")
def test_the_real_gpt2_learns_shakespeare_and_exports(tmp_path):
    text = os.path.join(os.environ["LLMX_TEST_DATA"], "data/tinyshakespeare/input.txt")
    run, exported = tmp_path / "run", tmp_path / "exported"
    done = llmx("train", "--model", "openai-community/gpt2", "--text", text, "--out", run, env=os.environ)
    print(done.stderr, losses := figures(done.stdout, "val loss"))
    assert min(losses) < losses[0] - 0.5
    llmx("convert", run, exported, "--to", "hf")
    assert_generates_like_gpt2(run, exported, PROMPTS[10:14], 64, tmp_path)
