"""llmx convert: models trained here in transformers and llama.cpp, and round trips."""

import json
import subprocess

import pytest
import safetensors.torch
import torch

from dev.test.python.inference_support import (
    PROMPTS,
    ROOT,
    SHAPES,
    assert_generates_like,
    assert_same_probabilities_in_llama_cpp,
    corpus,
    edit_json,
    generate_rows,
    llmc_fixtures,
    llmx,
    make_folder,
    make_tokenizer,
    needs_llama_cpp,
    refusal,
)
from dev.test.python.llama_server import llama_server

QWEN2 = "--arch llama --heads 6 --kv-heads 1 --qkv-bias 1"
# name: the trainer's flags, the tokenizer's style (None: trained by llmx), and the class that transformers should get
RUNS = {
    "gpt2": ("--heads 3", None, "GPT2LMHeadModel"),
    "gpt2-bare": ("--heads 3 --bias 0 --tied-head 0 --hidden 96", None, "GPT2LMHeadModel"),
    "llama": ("--arch llama --heads 3 --kv-heads 1 --tied-head 0", None, "LlamaForCausalLM"),
    "qwen2": (QWEN2, "qwen2", "Qwen2ForCausalLM"),
    "qwen2-own-tokenizer": (QWEN2, None, "LlamaForCausalLM"),
    "qwen3": ("--arch llama --heads 3 --kv-heads 1 --qk-norm learned", None, "Qwen3ForCausalLM"),
    "modern": ("--arch modern", None, "ApertusForCausalLM"),
    "modern-swiglu": ("--arch modern --mlp swiglu --tied-head 1 --heads 2", None, "Qwen3ForCausalLM"),
}
# The others' exports have their embedding's norm folded in.
EXACT = [name for name in RUNS if not name.startswith("modern")]


def train(folder, flags, style=None, steps=300):
    (folder / "text.txt").write_text(corpus(600))
    tokenizer = ["--vocab-size", "300"]
    if style:
        make_tokenizer(style).save_pretrained(folder / "tokenizer")
        tokenizer = ["--tokenizer", folder / "tokenizer"]
    prepare = [ROOT / "llmx", "prepare", folder / "text.txt", "--out", folder / "data", *tokenizer]
    subprocess.run(prepare, check=True, capture_output=True)
    common = (
        f"--layers 2 --channels 48 --context 256 -b 4 -t 64 -l 0.01 -u 10 -v 0 -s 0 -x {steps} -n {steps} --threads 1"
    )
    llmx("train", "--data", folder / "data", "--out", folder / "run", *common.split(), *flags.split())
    return folder / "run"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return {name: train(tmp_path_factory.mktemp(name), flags, style) for name, (flags, style, _) in RUNS.items()}


def checkpoint(run):
    (path,) = run.glob("model_*")
    return path


def tensors(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def assert_llama_cpp_agrees(model, gguf, prompts, tokens):
    with llama_server(gguf) as ask:
        for row in generate_rows(model, prompts, "-n", tokens, "--temperature", 0):
            assert ask("/tokenize", content=row["prompt"], add_special=True)["tokens"] == row["prompt_ids"]
            answer = ask("/completion", prompt=row["prompt"], n_predict=tokens, temperature=0, return_tokens=True)
            assert answer["tokens"] == row["ids"]
            assert answer["content"] == row["completion"]


@pytest.mark.parametrize("name", RUNS)
def test_trained_model_runs_in_transformers(name, runs, tmp_path):
    llmx("convert", runs[name], tmp_path / "hf", "--to", "hf")
    assert json.loads((tmp_path / "hf/config.json").read_text())["architectures"] == [RUNS[name][2]]
    worst = assert_generates_like(runs[name], tmp_path / "hf", PROMPTS, 32, tmp_path, tolerance=1e-3)
    print(f"\n{name}: logits within {worst:.1e}")


def test_windows_run_in_transformers(tmp_path):
    run = train(tmp_path, "--arch modern --mlp swiglu --window 5 --full-attention-every 2", steps=60)
    llmx("convert", run, tmp_path / "hf", "--to", "hf")
    assert_generates_like(run, tmp_path / "hf", PROMPTS, 32, tmp_path, tolerance=1e-3)
    assert generate_rows(tmp_path / "hf", PROMPTS, "-n", 20) == generate_rows(run, PROMPTS, "-n", 20)
    assert "a sliding window" in refusal("convert", run, tmp_path / "model.gguf")


def test_modern_model_comes_back_as_the_same_function(runs, tmp_path):
    llmx("convert", runs["modern"], tmp_path / "hf", "--to", "hf")
    assert_generates_like(tmp_path / "hf", tmp_path / "hf", PROMPTS, 32, tmp_path, tolerance=1e-3)


@pytest.mark.parametrize("name", EXACT)
def test_trained_model_comes_back_bit_exact(name, runs, tmp_path):
    original = checkpoint(runs[name])
    back = tmp_path / f"back{original.suffix}"
    llmx("convert", runs[name], tmp_path / "hf", "--to", "hf")
    llmx("convert", tmp_path / "hf", back)
    assert back.read_bytes() == original.read_bytes()
    assert generate_rows(back, PROMPTS, "-n", 5) == generate_rows(runs[name], PROMPTS, "-n", 5)


@needs_llama_cpp
@pytest.mark.parametrize("name", RUNS)
def test_trained_model_runs_in_llama_cpp(name, runs, tmp_path):
    assert generate_rows(runs[name], ["The café on"], "--temperature", 0)[0]["completion"].startswith(" the corner")
    llmx("convert", runs[name], tmp_path / "model.gguf", "--to", "gguf")
    assert_llama_cpp_agrees(runs[name], tmp_path / "model.gguf", ["The café on", "In 1969 three"], 40)


# Random weights make every tensor matter, which a trained model's confidence can hide.
@needs_llama_cpp
@pytest.mark.parametrize("shape", SHAPES)
def test_random_model_has_the_same_probabilities_in_llama_cpp(shape, tmp_path):
    prompts = ["In 1969,\n\n1250 it's<|endoftext|> " * 4, *PROMPTS[:5]]
    tolerance = 5e-3 if SHAPES[shape][0] == "gpt2" else 1e-4  # llama.cpp looks GELU up in a table of fp16
    assert_same_probabilities_in_llama_cpp(make_folder(tmp_path / "model", shape), prompts, tmp_path, tolerance)


@needs_llama_cpp
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["gpt2", "qwen2"])
def test_half_precision_runs_in_llama_cpp(name, dtype, runs, tmp_path):
    llmx("convert", runs[name], tmp_path / "model.gguf", "--dtype", dtype)
    assert_llama_cpp_agrees(runs[name], tmp_path / "model.gguf", ["The café on"], 10)


@pytest.mark.parametrize(
    ("shape", "dtype", "between"),
    [
        ("gpt2", torch.bfloat16, "model.bin"),
        ("gpt2", torch.float16, "model.safetensors"),
        ("llama3", torch.bfloat16, "model.safetensors"),
        ("llama-biased", torch.float32, "model.safetensors"),
        ("qwen2", torch.float16, "model.safetensors"),
    ],
)
def test_their_model_comes_back_bit_exact(shape, dtype, between, tmp_path):
    folder = make_folder(tmp_path / "theirs", shape, dtype)
    llmx("convert", folder, tmp_path / between)
    llmx("convert", tmp_path / between, tmp_path / "back", "--to", "hf")
    torch.testing.assert_close(tensors(tmp_path / "back"), tensors(folder), rtol=0, atol=0)
    assert_generates_like(folder, tmp_path / "back", PROMPTS, 4, tmp_path, tolerance=1e-4)


def test_llmc_files_come_back_byte_for_byte(tmp_path):
    fixtures = llmc_fixtures()
    for name in ("tiny", "tiny_bf16"):
        llmx("convert", fixtures / f"{name}.bin", tmp_path / name, "--to", "hf")
        llmx("convert", tmp_path / name, tmp_path / f"{name}.bin", "--to", "llmc")
        assert (tmp_path / f"{name}.bin").read_bytes() == (fixtures / f"{name}.bin").read_bytes()
        assert (tmp_path / f"{name}_tokenizer.bin").read_bytes() == (fixtures / "tiny_tokenizer.bin").read_bytes()
    llmx("convert", fixtures / "tiny.bin", tmp_path / "rounded.bin", "--dtype", "bf16")
    assert (tmp_path / "rounded.bin").read_bytes() == (fixtures / "tiny_bf16.bin").read_bytes()


def test_biases_trained_in_transformers_are_kept(runs, tmp_path):
    folder = tmp_path / "hf"
    llmx("convert", runs["qwen2-own-tokenizer"], folder, "--to", "hf")
    tuned = {name: tensor + 0.5 * name.endswith("1.self_attn.o_proj.bias") for name, tensor in tensors(folder).items()}
    safetensors.torch.save_file(tuned, folder / "model.safetensors", {"format": "pt"})
    assert_generates_like(folder, folder, PROMPTS[:2], 4, tmp_path, tolerance=1e-3)


def test_chat_template_is_kept(tmp_path):
    folder = make_folder(tmp_path / "theirs", "llama")
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages }}")
    llmx("convert", folder, tmp_path / "copy", "--to", "hf")
    llmx("convert", folder, tmp_path / "model.gguf")
    assert "{{ messages }}" in (tmp_path / "copy/tokenizer_config.json").read_text()
    assert b"{{ messages }}" in (tmp_path / "model.gguf").read_bytes()


def test_what_a_format_cannot_hold_is_refused(runs, tmp_path):
    alibi = train(tmp_path, "--heads 3 --positions alibi", steps=10)
    loud = make_folder(tmp_path / "loud", "gpt2")
    safetensors.torch.save_file(
        {name: tensor * 1e6 for name, tensor in tensors(loud).items()}, loud / "model.safetensors"
    )
    odd_split = make_folder(tmp_path / "odd", "qwen2")
    settings = json.loads((odd_split / "tokenizer.json").read_text())
    edit_json(odd_split / "tokenizer.json", model={**settings["model"], "ignore_merges": True})
    out = tmp_path / "out"
    out.mkdir()
    for source, flags, named in [
        (alibi, ["--to", "hf"], "ALiBi"),
        (alibi, ["--to", "gguf"], "ALiBi"),
        (alibi, ["--to", "llmc"], "ALiBi"),
        (runs["llama"], ["--to", "llmc"], "cannot hold"),
        (runs["gpt2"], ["--to", "llmc", "--dtype", "fp16"], "fp16"),
        (loud, ["--to", "gguf", "--dtype", "fp16"], "fp16 cannot hold"),
        (odd_split, ["--to", "gguf"], "splits text"),
        (runs["gpt2"], [], "--to"),
    ]:
        assert named in refusal("convert", source, out / "model", *flags)
        assert not list(out.iterdir())
    llmx("convert", alibi, out / "model.safetensors")
    assert (out / "model.safetensors").read_bytes() == checkpoint(alibi).read_bytes()


def test_nothing_is_replaced_unasked(runs, tmp_path):
    for out in (tmp_path / "hf", tmp_path / "model.safetensors"):
        flags = [] if out.suffix else ["--to", "hf"]
        llmx("convert", runs["qwen2"], out, *flags)
        assert "--force" in refusal("convert", runs["llama"], out, *flags)
        assert "being read" in refusal("convert", out, out, *flags, "--force")
        assert generate_rows(out, ["The"], "-n", 9) == generate_rows(runs["qwen2"], ["The"], "-n", 9)
        llmx("convert", runs["llama"], out, *flags, "--force")
        assert generate_rows(out, ["The"], "-n", 9) == generate_rows(runs["llama"], ["The"], "-n", 9)
