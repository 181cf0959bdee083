"""llmx generate and llmx eval on the command line."""

import json
import math
import os
import pty
import shutil
import subprocess

import numpy as np
import pytest
import torch

from dev.test.python.inference_support import (
    END,
    PROMPTS,
    ROOT,
    corpus,
    edit_json,
    generate_rows,
    llmc_fixtures,
    llmx,
    load_theirs,
    make_folder,
    refusal,
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("model"), "llama")


def generate(model, *flags, **options):
    return llmx("generate", "--model", model, "--ignore-eot", *flags, **options).stdout


def test_stdout_is_only_the_continuation(model):
    theirs, tokenizer = load_theirs(model)
    prompt = tokenizer("The café", return_tensors="pt")
    ids = theirs.generate(**prompt, do_sample=False, max_new_tokens=20)[0, prompt.input_ids.shape[1] :].tolist()
    flags = ["--prompt", "The café", "--max-tokens", 20, "--temperature", 0]
    done = llmx("generate", "--model", model, *flags)
    assert done.stdout == tokenizer.decode(ids)
    assert "prefill" in done.stderr and "decode 20 tokens" in done.stderr
    assert generate(model, *flags, "--ids") == " ".join(map(str, ids)) + "\n"
    for narrowest in (["--top-k", 1], ["--top-p", 1e-6]):
        assert generate(model, *flags, "--temperature", 1, *narrowest) == done.stdout


def test_seed_decides_the_text(model):
    texts = [generate(model, "-n", 20, "--seed", seed) for seed in (0, 0, 1)]
    assert texts[0] == texts[1] != texts[2]


def test_draws_follow_the_models_distribution(model, tmp_path):
    rows = [{"prompt": "A", "seed": seed} for seed in range(2000)]
    drawn = [row["ids"][0] for row in generate_rows(model, rows, "-n", 1, "--temperature", 0.7, "--top-k", 5)]
    generate(model, "-p", "A", "-n", 1, "--logits", tmp_path / "logits.npy")
    top = torch.from_numpy(np.load(tmp_path / "logits.npy")[0]).topk(5)
    expected = len(rows) * (top.values / 0.7).softmax(0).numpy()
    counts = np.array([drawn.count(token) for token in top.indices.tolist()])
    assert counts.sum() == len(rows)
    assert ((counts - expected) ** 2 / expected).sum() < 18.5  # chi-squared with 4 degrees of freedom, at 0.1%


def test_stops_at_any_of_the_models_end_tokens(model, tmp_path):
    ids = [int(word) for word in generate(model, "-n", 9, "--seed", 1, "--ids").split()]
    folder = shutil.copytree(model, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[ids[5], ids[8]])
    (row,) = generate_rows(folder, [""], "--seed", 1)
    assert (row["ids"], row["finish"]) == (ids[:6], "end_of_text")
    assert row["completion"] == generate(model, "-n", 5, "--seed", 1)


def test_stop_string_across_tokens(model):
    text = generate(model, "-n", 60)
    stop = text[20:40]  # longer than any token
    assert generate(model, "-n", 60, "--stop", "never seen", "--stop", stop) == text[:20]
    assert generate(model, "-n", 60, "--stop", text[-5:] + "!") == text


def test_prompts_at_the_edges(model):
    assert generate(model, "-n", 9, "--prompt", "") == generate(model, "-n", 9, "--prompt", END)
    assert "300 tokens" in refusal("generate", "-m", model, "--prompt", "7" * 300)
    assert generate(model, "-p", "7" * 300, "-n", 1, "--slide") == generate(model, "-p", "7" * 256, "-n", 1)
    done = llmx("generate", "-m", model, "-p", "7" * 250, "--ids", "--ignore-eot")
    assert len(done.stdout.split()) == 7 and "context is full" in done.stderr
    assert len(generate(model, "-n", 600, "--ids", "--slide").split()) == 600
    assert generate(model, "-n", 0) == ""


def test_prompt_file_as_windows_saves_it(model):
    piped = generate(model, "--prompt-file", "-", "-n", 9, input="café\r\nau lait".encode("utf-16"))
    assert piped == generate(model, "--prompt", "café\nau lait", "-n", 9)


def test_a_terminal_gets_no_control_characters(model):
    flags = ["generate", "-m", model, "-n", 250, "--temperature", 50, "--ignore-eot"]
    controls = {chr(code) for code in range(32)} - set("\t\n\r")
    assert controls & set(llmx(*flags).stdout)
    screen, terminal = pty.openpty()
    subprocess.run([ROOT / "llmx-cpu", *map(str, flags)], stdout=terminal, check=True, timeout=60)
    shown = os.read(screen, 1 << 16).decode(errors="ignore")
    assert "\\x" in shown and not controls & set(shown)


@pytest.mark.parametrize("weights", ["native", "bf16", "int8", "int4"])
def test_batched_rows_equal_each_alone(model, weights):
    rows = [{"id": n, "prompt": prompt, "max_tokens": 1 + 7 * n % 30, "seed": n} for n, prompt in enumerate(PROMPTS)]
    flags = ["--weights", weights, "--top-p", 0.9, "--ignore-eot"]
    results = generate_rows(model, rows, "--batch", 3, *flags)
    assert results == generate_rows(model, rows, "--batch", 20, *flags)
    for row, result in zip(rows, results, strict=True):
        assert result.items() >= row.items()
        assert result["completion"] == generate(
            model, "-p", row["prompt"], "-n", row["max_tokens"], "--seed", row["seed"], *flags
        )


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ('{"text": "a"}', "prompt"),
        ('{"prompt": 3}', "prompt"),
        ('{"prompt": "a"', "line 3"),
        ('{"prompt_ids": [9999]}', "9999"),
        ('{"prompt": "a", "top_p": 0}', "top-p"),
        ('{"prompt": "a", "stop": ""}', "stop"),
        (json.dumps("7" * 300), "300 tokens"),
    ],
)
def test_a_bad_row_is_named_before_any_output(model, line, named):
    message = refusal("generate", "-m", model, "--prompts", "-", input=f'"fine"\n\n{line}\n'.encode())
    assert named in message and "line 3" in message


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["generate", "--temperature", "-1"], "--temperature"),
        (["generate", "--top-p", "0"], "--top-p"),
        (["generate", "--weights", "int3"], "--weights"),
        (["generate", "--prompt", "a", "--prompts", "b"], "only one"),
        (["eval"], "--text"),
        (["eval", "--text", "-"], "no text"),
        (["eval", "--hellaswag", "x", "--stride", "2"], "--stride"),
        (["eval", "--text", __file__, "--context", "257"], "--context"),
    ],
)
def test_bad_flags(model, arguments, named):
    assert named in refusal(*arguments, "--model", model, input=b"")


@torch.no_grad()
def test_text_scores_match_transformers_at_any_batch_size(model, tmp_path):
    text = corpus(12)
    (tmp_path / "text").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    theirs, tokenizer = load_theirs(model)
    ids = torch.tensor(tokenizer(END + text).input_ids)
    logits = torch.cat([theirs(window[None]).logits[0] for window in ids[:-1].split(50)])
    loss = torch.nn.functional.cross_entropy(logits, ids[1:]).item()
    size = len(text.encode())
    bits = loss * len(logits) / math.log(2) / size
    expected = {"tokens": len(logits), "bytes": size, "loss": loss, "perplexity": math.exp(loss), "bits_per_byte": bits}
    for batch in (1, 3, 8):
        flags = ["--text", tmp_path / "text", "--context", 50, "-b", batch, "--logits", tmp_path / "logits.npy"]
        assert json.loads(llmx("eval", "-m", model, *flags, "--json").stdout) == pytest.approx(expected, rel=1e-5)
        assert np.abs(np.load(tmp_path / "logits.npy") - logits.numpy()).max() < 1e-4


def test_llmc_files(tmp_path):
    fixtures = llmc_fixtures()
    expected = json.loads((fixtures / "expected.json").read_text())["eval"]
    for batch in (1, 3, 8):
        flags = ["--hellaswag", fixtures / "tiny_eval.bin", "-b", batch, "--choices", tmp_path / "choices", "--json"]
        assert json.loads(llmx("eval", "-m", fixtures / "tiny.bin", *flags).stdout)["correct"] == expected["correct"]
        losses = [json.loads(line)["losses"] for line in (tmp_path / "choices").read_text().splitlines()]
        assert np.abs(np.array(losses) - expected["mean_loss_per_ending"]).max() < 1e-4
    mismatched = ["-m", fixtures / "tiny_bf16.bin", "--tokenizer", fixtures / "gpt2_tokenizer.bin"]
    assert "do not belong together" in refusal("generate", *mismatched)
    assert "--tokenizer" in refusal("generate", "-m", fixtures / "llmc_run")
