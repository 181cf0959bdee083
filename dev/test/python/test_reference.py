"""Our PyTorch model against transformers, and the CPU build against both."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from dev.reference import hugging_face, llmc_files, write
from dev.reference.config import RopeScaling, family_config
from dev.reference.model import random_model

ROOT = Path(__file__).resolve().parents[3]
TOKENS = torch.randint(67, (2, 24), generator=torch.Generator().manual_seed(1))


def assert_same_logits_and_gradient(ours, theirs):
    want = theirs.eval()(TOKENS, labels=TOKENS)
    torch.testing.assert_close(ours(TOKENS), want.logits, atol=2e-5, rtol=0)
    ours.loss(TOKENS[:, :-1], TOKENS[:, 1:]).backward()
    want.loss.backward()
    torch.testing.assert_close(ours.wte.weight.grad, theirs.get_input_embeddings().weight.grad, atol=1e-5, rtol=0)


def run_test_gpt2(*flags, cwd=ROOT):
    result = subprocess.run([ROOT / "test_gpt2", *flags], cwd=cwd, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0 and result.stdout.endswith("overall okay: 1\n"), result.stdout + result.stderr
    return result.stdout


def test_gpt2_matches_transformers(tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=67, n_positions=32, n_embd=24, n_layer=2, n_head=3)
    theirs = transformers.GPT2LMHeadModel(config)
    with torch.no_grad():
        for weight in theirs.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
    theirs.save_pretrained(tmp_path)
    assert_same_logits_and_gradient(hugging_face.load_gpt2(str(tmp_path)), theirs)


@pytest.mark.parametrize(
    ("family", "scaling"),
    [
        ("llama", RopeScaling()),
        ("llama", RopeScaling(8.0, original_seq_len=24)),
        ("qwen2", RopeScaling()),
        ("mistral", RopeScaling(2.0, type="linear")),
        ("smollm3", RopeScaling(2.0, original_seq_len=16, type="yarn")),
    ],
)
def test_llama_family_matches_transformers(tmp_path, family, scaling):
    config = family_config(family, 2, 48, 6, 67, 32, kv_heads=2, head_size=16)
    ours = random_model(replace(config, rope_scaling=scaling, rope_theta=500.0), seed=0)
    hugging_face.write_llama_folder(tmp_path, ours, torch.float32)
    assert_same_logits_and_gradient(ours, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_alibi_matches_bloom():
    """BLOOM is our ALiBi configuration, but for a norm after the embedding and the order of its QKV rows."""
    heads = 6
    ours = random_model(family_config("alibi", 2, 24, heads, 67, 32), seed=0)
    config = transformers.BloomConfig(vocab_size=67, hidden_size=24, n_layer=2, n_head=heads)
    theirs = transformers.BloomForCausalLM(config)
    body = theirs.transformer
    body.word_embeddings_layernorm = torch.nn.Identity()
    body.word_embeddings.load_state_dict(ours.wte.state_dict())
    body.ln_f.load_state_dict(ours.lnf.state_dict())
    for block, their in zip(ours.blocks, body.h, strict=True):
        by_head = {k: v.unflatten(0, (3, heads, -1)).transpose(0, 1) for k, v in block.qkv.state_dict().items()}
        their.self_attention.query_key_value.load_state_dict({k: v.flatten(0, 2) for k, v in by_head.items()})
        their.input_layernorm.load_state_dict(block.ln1.state_dict())
        their.self_attention.dense.load_state_dict(block.attproj.state_dict())
        their.post_attention_layernorm.load_state_dict(block.ln2.state_dict())
        their.mlp.dense_h_to_4h.load_state_dict(block.fc.state_dict())
        their.mlp.dense_4h_to_h.load_state_dict(block.fcproj.state_dict())
    assert_same_logits_and_gradient(ours, theirs)


@pytest.mark.parametrize(
    "shape",
    [
        "--family gpt2 --channels 33 --heads 3 --vocab-size 259",
        "--family llama --channels 64 --heads 6 --kv-heads 2 --head-size 20 --vocab-size 256 --rope-factor 8",
        "--family qwen2 --channels 16 --heads 2 --kv-heads 1 --vocab-size 70001",
        "--family alibi --channels 48 --heads 6 --kv-heads 3 --vocab-size 66",
        "--family modern --channels 48 --heads 3 --kv-heads 1 --vocab-size 99",
        "--family speedrun --channels 48 --heads 4 --kv-heads 2 --vocab-size 99",
        "--family masked --channels 40 --heads 2 --vocab-size 66",
        "--family masked --channels 40 --heads 2 --vocab-size 66 --rope-type yarn --rope-factor 8",
        "--family mistral --channels 32 --heads 4 --kv-heads 2 --vocab-size 66 --rope-type linear --rope-factor 2",
        "--family smollm3 --channels 32 --heads 2 --kv-heads 1 --vocab-size 66 --rope-type yarn --rope-factor 8",
    ],
)
def test_cpu_build_matches_a_fresh_reference(tmp_path, capsys, shape):
    common = "--layers 3 --context 80 -b 2 -t 33 --learning-rate 0.001 --weight-decay 0.1 --device cpu"
    write.main([*shape.split(), *common.split(), "--out", str(tmp_path / "model")])
    flags = capsys.readouterr().out.split("./test_gpt2 ")[1].split()
    assert "step 10" in run_test_gpt2(*flags, "--resume-steps", "3")


def test_bad_shape_is_refused_before_any_file_is_written(tmp_path):
    with pytest.raises(SystemExit, match="5 heads do not divide 64 channels"):
        write.main(["--channels", "64", "--heads", "5", "--out", str(tmp_path / "model")])
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif("LLMX_TEST_DATA" not in os.environ, reason="LLMX_TEST_DATA is not set")
def test_real_gpt2_gives_the_published_losses(tmp_path):
    name = "openai-community/gpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = Path(os.environ["LLMX_TEST_DATA"], "data/tinyshakespeare/input.txt").read_text()[:2000]
    ids = [i for part in text.split("\n\n") for i in [tokenizer.eos_token_id, *tokenizer.encode(part + "\n\n")]]
    llmc_files.write_shard(shard := tmp_path / "val.bin", torch.tensor(ids))
    write.main(["--pretrained", name, "--tokens", str(shard), "--steps", "0", "--out", str(tmp_path / "gpt2_124M")])
    try:
        assert "published losses apply" in run_test_gpt2("--resume-steps", "0", cwd=tmp_path)
    finally:  # pytest keeps its folders, and these files take 1.3 GB
        for path in tmp_path.iterdir():
            path.unlink()
