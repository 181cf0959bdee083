"""Llama 2, Mistral, Qwen3, SmolLM3 and the scalings of RoPE: read, trained and exported, against their own programs."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from dev.test.python.inference_support import (
    LLAMA,
    PROMPTS,
    assert_generates_like,
    assert_same_probabilities_in_llama_cpp,
    corpus,
    edit_json,
    generate_rows,
    llmx,
    make_folder,
    make_tokenizer,
    needs_llama_cpp,
    refusal,
)

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 4.0}
FOUR_LAYERS = {**LLAMA, "num_hidden_layers": 4, "num_attention_heads": 4, "pad_token_id": None}
# name: as in SHAPES
FAMILIES = {
    "llama2": ("llama", {**LLAMA, "num_key_value_heads": 6, "rope_parameters": LINEAR}, "llama2"),
    "mistral": ("mistral", {**LLAMA, "sliding_window": 48}, "llama2"),
    "mistral-nemo": ("mistral", {**LLAMA, "head_dim": 16, "sliding_window": None}, "tekken"),
    "qwen3": ("qwen3", {**FOUR_LAYERS, "head_dim": 32, "rope_parameters": {**YARN, "attention_factor": 1.3}}, "qwen2"),
    "smollm3": ("smollm3", {**FOUR_LAYERS, "rope_parameters": {**YARN, "rope_theta": 500.0}}, "llama3"),
}
TEXTS = [*PROMPTS[2:8], "</s><s>[INST] Hi", " a space first", PROMPTS[-2]]  # the last is longer than the window


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folders = {name: make_folder(tmp_path_factory.mktemp(name), shape) for name, shape in FAMILIES.items()}
    for name in ("llama2", "mistral"):  # as published; it decides Llama 2's ids, and has no say in Mistral's
        edit_json(folders[name] / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=False)
    return folders


@pytest.fixture
def copy_of(originals, tmp_path):
    def copy(family, **changes):
        folder = shutil.copytree(originals[family], tmp_path / "copy")
        edit_json(folder / "config.json", **changes)
        return folder

    return copy


def tensors(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_transformers_and_so_does_its_export(family, originals, tmp_path):
    folder = originals[family]
    worst = assert_generates_like(folder, folder, TEXTS, 8, tmp_path, tolerance=1e-4)
    print(f"\n{family}: logits within {worst:.1e}")
    llmx("convert", folder, tmp_path / "own.safetensors")
    llmx("convert", tmp_path / "own.safetensors", tmp_path / "back", "--to", "hf")
    torch.testing.assert_close(tensors(tmp_path / "back"), tensors(folder), rtol=0, atol=0)
    assert_generates_like(folder, tmp_path / "back", TEXTS, 4, tmp_path, tolerance=1e-4)


def test_mistral_without_a_window_keeps_its_ids_as_a_llama(copy_of, tmp_path):
    folder = copy_of("mistral", sliding_window=None)
    llmx("convert", folder, tmp_path / "back", "--to", "hf")
    assert json.loads((tmp_path / "back/config.json").read_text())["model_type"] == "llama"
    assert_generates_like(folder, tmp_path / "back", TEXTS, 2, tmp_path, tolerance=1e-4)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "said"),
    [
        ("llama2", "a space before every text"),
        ("mistral", "context is the window, 48 tokens"),
        ("mistral-nemo", "ASCII"),
        ("qwen3", "NFC"),
        ("smollm3", None),
    ],
)
def test_family_has_the_same_probabilities_in_llama_cpp(family, said, copy_of, tmp_path):
    prompts = ["In 1969,\n\n1250 it's camelCase 🚀", "The café  sells 東京", PROMPTS[0]]
    if family == "mistral":  # its normalizers do what llama.cpp does
        prompts.append(" a</s><s>b")
    lines = assert_same_probabilities_in_llama_cpp(copy_of(family), prompts, tmp_path, 1e-4).splitlines()
    assert [said in line for line in lines if "llama.cpp" in line] == [True] * bool(said)


def older(**scaling):
    """As transformers 4 spells it, and as the published files do."""
    return {"rope_parameters": ..., "rope_theta": 900.0, "rope_scaling": scaling or None}


SLIDING = {"use_sliding_window": True, "sliding_window": 5, "layer_types": ...}
UNUSED_WINDOW = {"use_sliding_window": False, "sliding_window": None, "max_window_layers": 28, "layer_types": ...}
CONFIGS = [
    ("llama2", older(type="linear", factor=2.5)),
    ("llama2", older(type="yarn", factor=8.0, beta_fast=4, beta_slow=0.5, truncate=False)),
    ("llama2", older(**YARN, mscale=2.0, mscale_all_dim=0.7)),
    ("llama2", older(**{**YARN, "factor": None})),
    ("llama2", {**older(**YARN), "original_max_position_embeddings": 16}),
    ("mistral", {**older(), "sliding_window": ..., "head_dim": None}),
    ("mistral", {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}),
    ("qwen3", {**older(), **UNUSED_WINDOW, "attention_dropout": 0.0}),
    ("qwen3", {**older(**YARN), **SLIDING, "max_window_layers": 0}),
    ("qwen3", {**SLIDING, "max_window_layers": 28}),
    ("qwen3", {**SLIDING, "sliding_window": None, "max_window_layers": 0}),
    ("smollm3", {**older(), "max_window_layers": 28, "pretraining_tp": 2, "rope_theta": ...}),
    ("smollm3", {"no_rope_layers": ..., "no_rope_layer_interval": 3, "tie_word_embeddings": ...}),
    ("smollm3", {"no_rope_layers": [1, 0, 1, 0, 1, 1]}),
    ("smollm3", {**SLIDING, "no_rope_layers": [0, 0, 0, 0]}),
]


@pytest.mark.parametrize(("family", "changes"), CONFIGS)
def test_config_means_what_it_does_to_transformers(family, changes, copy_of, tmp_path):
    folder = copy_of(family, **changes)
    assert_generates_like(folder, folder, TEXTS[-1:], 2, tmp_path, tolerance=1e-4)
    assert "passing over" not in llmx("convert", folder, tmp_path / "back", "--to", "hf").stderr
    assert_generates_like(folder, tmp_path / "back", TEXTS[-1:], 2, tmp_path, tolerance=1e-4)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama2", older(type="linear"), "factor"),
        ("llama2", older(type="linear", factor=0), "rope_factor"),
        ("llama2", older(**YARN, beta_fast=0.5), "beta_fast"),
        ("llama2", older(**YARN, attention_factor=0), "attention_factor"),
        ("llama2", {**older(**YARN), "rope_theta": 1.0}, "rope_theta"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen3", {**SLIDING, "max_window_layers": 2}, "use_sliding_window"),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 1]}, "no_rope_layers"),
        ("smollm3", {"no_rope_layers": [1, 1]}, "each layer"),
    ],
)
def test_config_is_refused_by_name(family, changes, named, copy_of):
    assert named in refusal("generate", "--model", copy_of(family, **changes))


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama2", older(**YARN, beta_fast=8), "rope_high_freq_factor is 8"),
        ("llama2", older(**YARN, truncate=False), "rope_truncate is 0"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "layers without RoPE"),
    ],
)
def test_what_llama_cpp_cannot_run_is_not_exported(family, changes, named, copy_of, tmp_path):
    assert named in refusal("convert", copy_of(family, **changes), tmp_path / "model.gguf")


def train(folder, *flags):
    (folder / "text.txt").write_text(corpus(200))
    common = "-b 4 -t 32 -l 0.01 -u 5 -v 0 -s 0 -x 20 -n 20 --threads 1"
    return ["train", "--text", folder / "text.txt", "--out", folder / "run", *common.split(), *flags]


NEW = "--layers 4 --channels 32 --heads 2 --kv-heads 1 --context 256 "


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--arch mistral --window 6 --rope-type linear --rope-factor 2", {"model_type": "mistral"}),
        ("--arch qwen3 --rope-type yarn --rope-factor 4", {"rope_scaling": {**YARN, "beta_slow": 1, "beta_fast": 32}}),
        ("--arch smollm3", {"model_type": "smollm3", "no_rope_layers": [1, 1, 1, 0]}),
        ("--arch llama --window 6 --full-attention-every 2 --qkv-bias 1", {"no_rope_layers": [1, 1, 1, 1]}),
    ],
)
def test_new_model_trains_on_text_and_runs_in_transformers(flags, expected, tmp_path):
    make_tokenizer("llama2").save_pretrained(tmp_path / "tokenizer")
    llmx(*train(tmp_path, "--tokenizer", tmp_path / "tokenizer", *(NEW + flags).split()))
    llmx("convert", tmp_path / "run", tmp_path / "hf", "--to", "hf")
    config = json.loads((tmp_path / "hf/config.json").read_text())
    assert {key: config[key] for key in expected} == expected
    assert_generates_like(tmp_path / "run", tmp_path / "hf", TEXTS, 8, tmp_path, tolerance=1e-4)


def test_fine_tuned_llama2_keeps_its_ids(originals, tmp_path):
    llmx(*train(tmp_path, "--model", originals["llama2"]))
    before, after = (generate_rows(model, TEXTS, "-n", 4) for model in (originals["llama2"], tmp_path / "run"))
    assert [row["prompt_ids"] for row in after] == [row["prompt_ids"] for row in before]
    assert after != before


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--no-rope-every 2", "--positions rope"),
        ("--arch llama --rope-type yarn", "needs --rope-factor"),
        ("--arch llama --rope-factor 2 --rope-attention-factor 2", "--rope-type yarn"),
        ("--arch modern --rope-type yarn --rope-factor 2", "qk_norm fixed"),
    ],
)
def test_flags_that_do_not_go_together(flags, named, tmp_path):
    assert named in llmx(*train(tmp_path, *(NEW + flags).split()), fails=True).stderr
