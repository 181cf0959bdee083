"""What comes with a model's weights: its chat template, end tokens, sampling settings and tokenizer."""

import json
import shlex
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from dev.test.python.inference_support import (
    END,
    corpus,
    edit_json,
    generate_rows,
    llmx,
    load_theirs,
    make_folder,
    make_tokenizer,
    refusal,
)
from dev.test.python.llama_server import LLAMA_SERVER, llama_server

SMALL = shlex.split("--layers 1 --channels 16 --context 32 --vocab-size 300 -x 2 -s 0 --threads 1")
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(corpus(200))
    return path


@pytest.fixture(scope="module")
def runs(text):
    for arch in ("gpt2", "llama"):
        llmx("train", "--text", text, "--out", text.parent / arch, "--arch", arch, *SMALL)
    return {arch: text.parent / arch for arch in ("gpt2", "llama")}


def drawn(model, *flags):
    return llmx("generate", "-m", model, "-p", "The", "-n", 20, "--ids", "--ignore-eot", "--threads", 1, *flags).stdout


def test_a_new_model_keeps_sampling_settings_that_suit_it(runs, tmp_path):
    run, plain = runs["llama"], drawn(runs["llama"], "--generation-config", "none")
    assert drawn(run) == drawn(run, "--temperature", 0.7, "--top-k", 40) != plain
    assert drawn(run, "--temperature", 1) == plain
    assert drawn(runs["gpt2"]) == drawn(runs["gpt2"], "--temperature", 1)

    llmx("convert", run, tmp_path / "hf", "--to", "hf")
    llmx("convert", tmp_path / "hf", tmp_path / "one.safetensors")
    assert drawn(tmp_path / "hf") == drawn(tmp_path / "one.safetensors") == drawn(run)
    theirs = transformers.GenerationConfig.from_pretrained(tmp_path / "hf")
    assert (theirs.do_sample, theirs.temperature, theirs.top_k) == (True, 0.7, 40)


def test_published_settings_are_followed_only_when_asked(text, tmp_path):
    base = make_folder(tmp_path / "base", "llama")
    settings = {"temperature": 0.3, "top_p": 0.8, "repetition_penalty": 1.1, "typical_p": 0.9}
    edit_json(base / "generation_config.json", do_sample=True, **settings)
    as_flags = ["--temperature", 0.3, "--top-p", 0.8, "--repetition-penalty", 1.1]
    llmx("train", "--model", base, "--text", text, "--out", tmp_path / "run", "-x", 1, "-s", 0, "--threads", 1)
    for model in (base, tmp_path / "run"):
        assert drawn(model) == drawn(model, "--temperature", 1)
        assert drawn(model, "--generation-config", "model") == drawn(model, *as_flags)
    assert "typical_p" in llmx("generate", "-m", base, "-n", 1, "--generation-config", "model").stderr


@pytest.mark.parametrize("arch", ["gpt2", "llama"])
def test_the_default_pipeline_stays_within_the_context(arch, runs, tmp_path):
    llmx("convert", runs[arch], tmp_path / "hf", "--to", "hf")
    pipeline = transformers.pipeline("text-generation", tmp_path / "hf", device="cpu")
    (answer,) = pipeline("The café", return_tensors=True, suppress_tokens=[pipeline.tokenizer.eos_token_id])
    assert len(answer["generated_token_ids"]) == 32


@pytest.mark.skipif(not LLAMA_SERVER, reason="llama-server is not on PATH or in LLMX_LLAMA_CPP")
def test_llama_cpp_renders_the_chat_and_stops_at_every_end_token(tmp_path):
    folder = make_folder(tmp_path / "model", "llama")
    model, tokenizer = load_theirs(folder)
    for token, row in enumerate(model.lm_head.weight.data):  # llama.cpp refuses to return text that is not UTF-8
        row *= token < tokenizer.eos_token_id and tokenizer.decode(token).isascii()
    model.save_pretrained(folder)
    prompts = ["The", "In 1969", "A quick", "Rivers", "cakes", "x", "on the", "?"]
    stops = list({row["ids"][0] for row in generate_rows(folder, prompts, "-n", 1, "--temperature", 0)})[:5]
    assert len(stops) > 3  # more than GGUF's roles for the ends of texts, turns and messages
    edit_json(folder / "generation_config.json", eos_token_id=stops)
    edit_json(folder / "tokenizer_config.json", bos_token="<|begin|>", chat_template=TEMPLATE)
    llmx("convert", folder, tmp_path / "model.gguf")

    chat = [{"role": "user", "content": "The café?"}]
    with llama_server(tmp_path / "model.gguf") as ask:
        assert ask("/apply-template", messages=chat)["prompt"] == f"<|begin|>user: The café?{END}"
        for row in generate_rows(folder, prompts, "-n", 4, "--temperature", 0):
            answer = ask("/completion", prompt=row["prompt_ids"], n_predict=4, temperature=0, return_tokens=True)
            assert answer["tokens"] == row["ids"]


@pytest.mark.parametrize("change", ["ids", "merges", "splitting"])
def test_a_run_refuses_another_tokenizer_of_its_size(change, runs, tmp_path):
    run = shutil.copytree(runs["gpt2"], tmp_path / "run")
    expected = drawn(run)
    whole = json.loads((run / "tokenizer.json").read_text())
    vocab = whole["model"]["vocab"]
    if change == "ids":
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    elif change == "merges":
        whole["model"]["merges"].pop()
    else:
        steps = [{"type": "Digits", "individual_digits": True}, whole["pre_tokenizer"]]
        whole["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    (run / "tokenizer.json").write_text(json.dumps(whole))
    for command in [
        ("generate", "--model", run),
        ("generate", "--model", next(run.glob("model_*"))),
        ("convert", run, tmp_path / "hf", "--to", "hf"),
        ("train", "--model", run, "--text", runs["gpt2"].parent / "text.txt", "--out", tmp_path / "next", "-x", 1),
    ]:
        assert "fingerprint" in refusal(*command)
    assert drawn(run, "--tokenizer", runs["gpt2"] / "tokens/gpt2_tokenizer.bin") == expected
    assert "must share one" in refusal("train", "--data", run / "tokens", "--tokenizer", run, "--layers", 1)
    (run / "tokens/tokenizer.json").write_text(json.dumps(whole))
    assert "fingerprint" in refusal("train", "--resume", run, "-x", 3)


def test_a_tokenizer_that_is_named_gains_the_models_template(tmp_path):
    folder = make_folder(tmp_path / "model", "llama")
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    make_tokenizer("smollm").backend_tokenizer.save(str(tmp_path / "bare.json"))
    llmx("convert", folder, tmp_path / "hf", "--to", "hf", "--tokenizer", tmp_path / "bare.json")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template == TEMPLATE


def test_two_models_in_a_folder_are_named(runs, tmp_path):
    folder = shutil.copytree(runs["gpt2"], tmp_path / "both")
    llmx("convert", runs["llama"], tmp_path / "hf", "--to", "hf")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tmp_path / "hf" / name, folder)
    said = refusal("generate", "--model", folder)
    assert "two models" in said and "config.json" in said and "best.safetensors" in said
    assert drawn(folder / "best.safetensors") == drawn(runs["gpt2"])
    assert drawn(folder / "config.json") == drawn(runs["llama"], "--temperature", 1)
    for name in ("model.safetensors.index.json", "adapter_config.json"):
        (tmp_path / "hf" / name).write_text("{}")
    said = llmx("generate", "--model", tmp_path / "hf", "-n", 1).stderr
    assert "model.safetensors.index.json" in said and "adapter" in said


@pytest.mark.parametrize(("value", "dtype"), [("nan", torch.float32), ("-inf", torch.bfloat16), ("inf", torch.float16)])
def test_weights_that_are_not_finite_stop_every_command(value, dtype, tmp_path):
    folder = make_folder(tmp_path / "model", "gpt2", dtype)
    tensors = {name: held.clone() for name, held in safetensors.torch.load_file(folder / "model.safetensors").items()}
    tensors["transformer.h.1.mlp.c_fc.weight"][3, 5] = float(value)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (out := tmp_path / "out").mkdir()
    commands = [("generate", "-m", folder, "--weights", "int8"), ("serve", "-m", folder, "--port", 0)]
    commands += [("convert", folder, out / f"a.{extension}") for extension in ("bin", "gguf", "safetensors")]
    for command in [*commands, ("convert", folder, out / "hf", "--to", "hf")]:
        said = refusal(*command)
        assert "damaged" in said and "fcw of layer 1" in said
    assert not list(out.iterdir())
