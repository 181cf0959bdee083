"""Hugging Face folders and real checkpoints, against transformers. LLMX_FULL=1 runs the real ones at full length."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from dev.test.python.hellaswag_reference import reference_losses
from dev.test.python.inference_support import (
    LLAMA3_ROPE,
    PROMPTS,
    SHAPES,
    assert_generates_like,
    assert_generates_like_gpt2,
    edit_json,
    llmx,
    load_theirs,
    make_folder,
    refusal,
)

FULL = os.environ.get("LLMX_FULL") == "1"
REAL_PROMPTS, REAL_TOKENS = (PROMPTS, 64) if FULL else (PROMPTS[3:10:2], 8)
REAL = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {shape: make_folder(tmp_path_factory.mktemp(shape), shape) for shape in SHAPES}


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda shape: shutil.copytree(originals[shape], tmp_path / "a modèl")


def greedy_ids(model, **options):
    return llmx("generate", "-m", model, "-p", "The café", "-n", 12, "--temperature", 0, "--ids", **options).stdout


def edit_tensors(folder, edit):
    tensors = {
        name: tensor.clone() for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items()
    }
    safetensors.torch.save_file(edit(tensors), folder / "model.safetensors")


@pytest.mark.parametrize("name", REAL)
def test_real_model_matches_transformers(name, tmp_path):
    worst = assert_generates_like(name, name, REAL_PROMPTS, REAL_TOKENS, tmp_path, tolerance=1e-3)
    print(f"\n{name}: {len(REAL_PROMPTS)} prompts, {REAL_TOKENS} greedy tokens the same, logits within {worst:.1e}")


def test_real_gpt2_matches_transformers(tmp_path):
    assert_generates_like_gpt2("openai-community/gpt2", "openai-community/gpt2", REAL_PROMPTS, REAL_TOKENS, tmp_path)


@pytest.mark.skipif("LLMX_TEST_DATA" not in os.environ, reason="LLMX_TEST_DATA is not set")
def test_hellaswag_choices_match_pytorch(tmp_path):
    name, count = ("openai-community/gpt2", 1000) if FULL else ("distilbert/distilgpt2", 6)
    rows = Path(os.environ["LLMX_TEST_DATA"]) / "data/hellaswag/hellaswag_val_first1000.jsonl"
    lines = rows.read_text().splitlines()[:count]
    load_theirs(name)  # transformers downloads it, and llmx finds it in the cache
    flags = ["--hellaswag", rows, "--limit", count, "--choices", tmp_path / "choices", "--json"]
    result = json.loads(llmx("eval", "--model", name, *flags).stdout)
    ours = [json.loads(line) for line in (tmp_path / "choices").read_text().splitlines()]
    theirs = np.array(reference_losses(name, lines))

    worst = np.abs(np.array([row["losses"] for row in ours]) - theirs).max()
    assert worst < 1e-4
    choices = np.array([row["choice"] for row in ours])
    assert (theirs[np.arange(count), choices] - theirs.min(1) < 2e-4).all()  # the same choice, or a near-tie
    assert result["correct"] == (choices == [json.loads(line)["label"] for line in lines]).sum()
    same = (choices == theirs.argmin(1)).sum()
    print(f"\n{name}: {same} of {count} choices the same, losses within {worst:.1e}, {result['correct']} correct")


@pytest.mark.parametrize("shape", SHAPES)
def test_shape_matches_transformers(shape, originals, tmp_path):
    assert_generates_like(originals[shape], originals[shape], PROMPTS, 16, tmp_path, tolerance=1e-4)


@pytest.mark.parametrize(("shape", "dtype"), [("gpt2", torch.float16), ("llama3", torch.bfloat16)])
def test_sharded_half_precision(shape, dtype, tmp_path):
    folder = make_folder(tmp_path / "model", shape, dtype, max_shard_size="20KB")
    shards = sorted(folder.glob("model-*.safetensors"))
    assert len(shards) > 2
    assert_generates_like(folder, folder, PROMPTS[:3], 8, tmp_path, tolerance=1e-4)

    shards[1].unlink()
    assert shards[1].name in refusal("generate", "-m", folder)
    edit_json(folder / "model.safetensors.index.json", weight_map={"wte.weight": "../model.safetensors"})
    assert "beside its index" in refusal("generate", "-m", folder)


def test_rope_as_transformers_4_spells_it(copy_of, tmp_path):
    folder = copy_of("llama3")
    scaling = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
    edit_json(folder / "config.json", rope_parameters=..., rope_theta=700.0, rope_scaling=scaling)
    assert_generates_like(folder, folder, PROMPTS[:3], 8, tmp_path, tolerance=1e-4)


REFUSED_OPTIONS = [
    ("gpt2", {"activation_function": "gelu"}, "activation_function"),
    ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
    ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}, "architectures"),
    ("gpt2", {"n_head": 0}, "n_head"),
    ("gpt2", {"n_head": 3}, "n_head"),
    ("gpt2", {"n_layer": "2"}, "n_layer"),
    ("gpt2", {"n_layer": 1}, "h.1."),
    ("gpt2", {"n_layer": 3}, "h.2."),
    ("gpt2", {"n_embd": 2**30}, "config.json"),
    ("gpt2", {"vocab_size": 2**31 - 1}, "vocab_size"),
    ("gpt2", {"tie_word_embeddings": False}, "lm_head.weight"),
    ("llama", {"model_type": "mixtral"}, "model_type"),
    ("llama", {"model_type": ...}, "model_type"),
    ("llama", {"hidden_act": "gelu"}, "hidden_act"),
    ("llama", {"rope_parameters": {"rope_type": "longrope", "factor": 4.0}}, "rope_parameters.rope_type"),
    ("llama", {"rope_parameters": ..., "rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_scaling.type"),
    ("llama", {"rope_scaling": LLAMA3_ROPE}, "disagrees"),
    ("llama", {"rope_parameters": {"rope_type": "llama3"}}, "factor"),
    ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
    ("llama", {"rope_interleaved": True}, "rope_interleaved"),
    ("llama", {"sliding_window": 16}, "sliding_window"),
    ("llama", {"is_causal": False}, "is_causal"),
    ("llama", {"attention_chunk_size": 16}, "attention_chunk_size"),
    ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
    ("llama", {"auto_map": {"AutoModelForCausalLM": "custom.Model"}}, "auto_map"),
    ("llama", {"num_key_value_heads": 4}, "heads"),
    ("llama-biased", {"mlp_bias": False}, "proj.bias"),
    ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
    ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
]


@pytest.mark.parametrize(("shape", "changes", "named"), REFUSED_OPTIONS)
def test_option_is_refused_by_name(shape, changes, named, copy_of):
    folder = copy_of(shape)
    edit_json(folder / "config.json", **changes)
    assert named in refusal("generate", "--model", folder)


def test_unknown_option_can_be_waived(originals, copy_of):
    folder = copy_of("llama")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "lab.Config"}, use_mrope=False, unsloth_version="1")
    assert "LLMX_IGNORE_CONFIG" in refusal("generate", "--model", folder)
    assert greedy_ids(folder, env={"LLMX_IGNORE_CONFIG": "other,auto_map"}) == greedy_ids(originals["llama"])


# The last is what llmx must say about it, if anything.
LEFTOVERS = [
    ("gpt2", {"n_special": 0, "n_ctx": 1024, "_num_labels": 1, "output_past": True, "pruned_heads": {}}, ""),
    ("gpt2", {"n_embd": 8, "hidden_size": 32, "activation_function": "gelu_python_tanh"}, ""),
    ("gpt2-untied", {"tie_word_embeddings": True}, "tie_word_embeddings"),
    ("llama", {"architectures": ["LLaMAForCausalLM"], "max_sequence_length": 2048, "pad_token_id": -1}, ""),
    ("llama", {"sliding_window": 4096, "rope_traditional": False, "lab_notes": "tuned twice"}, "lab_notes"),
    ("llama", {"position_embedding_type": "absolute", "normalize_embeddings": True}, "normalize_embeddings"),
    ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 900.0, "factor": 2.0}}, "factor"),
    ("qwen2", {"attention_bias": True, "use_flash_attention_2": True}, "attention_bias"),
]


@pytest.mark.parametrize(("shape", "changes", "said"), LEFTOVERS)
def test_config_that_transformers_loads(shape, changes, said, copy_of, tmp_path):
    folder = copy_of(shape)
    edit_json(folder / "config.json", **changes)
    assert_generates_like(folder, folder, PROMPTS[:2], 4, tmp_path, tolerance=1e-4)
    notices = llmx("generate", "--model", folder, "-n", 1).stderr.splitlines()[:-1]
    assert [said in line for line in notices] == [True] * bool(said)


def test_llama_saved_without_its_head(copy_of, tmp_path):
    folder = copy_of("llama")
    load_theirs(folder)[0].model.save_pretrained(folder)
    assert_generates_like(folder, folder, PROMPTS[:2], 4, tmp_path, tolerance=1e-4)


def test_older_gpt2_files(originals, copy_of):
    def as_first_published(tensors):
        tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
        buffers = {
            "h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool),
            "h.0.attn.masked_bias": torch.tensor(-1e4),
        }
        return {**tensors, **buffers, "lm_head.weight": tensors["wte.weight"].clone()}

    folder = copy_of("gpt2")
    edit_tensors(folder, as_first_published)
    assert greedy_ids(folder) == greedy_ids(folder / "model.safetensors") == greedy_ids(originals["gpt2"])


def test_unusable_weights(copy_of):
    folder = copy_of("llama")
    edit_tensors(folder, lambda tensors: {name: tensor.to(torch.int8) for name, tensor in tensors.items()})
    assert "I8" in refusal("generate", "--model", folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickles" in refusal("generate", "--model", folder)
