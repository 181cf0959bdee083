"""Seeded properties: a folder means to llmx what it means to transformers, and still does after llmx has had it.

LLMX_SEEDS=N runs each on N seeds.
"""

import os
import random
import shlex

import pytest
import transformers

from dev.test.python.inference_support import corpus, front, generate_rows, llmx, load_theirs
from dev.test.python.random_folders import CHAT, SAMPLING, TEXTS, greedy, write_model_folder, write_tokenizer_folder

GENTLY = shlex.split("-b 2 -t 16 -d 32 -l 1e-9 -s 0 --threads 1")  # too gently to change a greedy token


def seeds(count):
    return range(int(os.environ.get("LLMX_SEEDS", count)))


def meaning_of_tokenizer(tokenizer):
    templates = tokenizer.chat_template or {}
    templates = {"default": templates} if isinstance(templates, str) else templates
    chats = {
        name: tokenizer.apply_chat_template(CHAT, chat_template=source, tokenize=False)
        for name, source in templates.items()
    }
    return {
        "ids": [tokenizer(text).input_ids for text in TEXTS],
        "chats": chats,
        "roles": tokenizer.special_tokens_map,
        "special": set(tokenizer.all_special_tokens),
        "plain text": tokenizer.decode(tokenizer(TEXTS[1]).input_ids, skip_special_tokens=True),
        "settings": (tokenizer.padding_side, tokenizer.model_max_length),
    }


def meaning_of_model(folder):
    model, tokenizer = load_theirs(folder)
    settings = model.generation_config
    return {
        **meaning_of_tokenizer(tokenizer),
        "answer": greedy(model, tokenizer(TEXTS[0]).input_ids),
        "generation": {
            key: getattr(settings, key) for key in [*SAMPLING, "eos_token_id", "bos_token_id", "pad_token_id"]
        },
        "config's end": model.config.eos_token_id,
    }


@pytest.mark.parametrize("seed", seeds(25))
def test_tokenizer_gives_the_ids_of_transformers_and_is_saved_whole(seed, tmp_path):
    write_tokenizer_folder(random.Random(seed), tmp_path / "theirs")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "theirs")
    text = "\n".join(TEXTS)
    (tmp_path / "text.txt").write_text(corpus(5))
    front("prepare", tmp_path / "text.txt", "--tokenizer", tmp_path / "theirs", "--out", tmp_path / "saved")
    for folder in ("theirs", "saved"):
        ids = front("tokenize", "--special", "--tokenizer", tmp_path / folder, text=text).stdout.split()
        assert list(map(int, ids)) == theirs(text, add_special_tokens=False).input_ids
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert meaning_of_tokenizer(saved) == meaning_of_tokenizer(theirs)


def take_step(step, model, out, chooser):
    """Returns what names the model afterwards."""
    text = out.parent / "text.txt"
    if step == "train":
        llmx("train", "--model", model, "--text", text, "--out", out, "-x", 2, *GENTLY)
    elif step == "train on shards":
        beside = [model.with_name(f"{model.stem}_tokenizer{suffix}") for suffix in (".json", ".bin")]
        tokenizer = model if model.is_dir() else next(path for path in beside if path.exists())
        data = chooser.choice([out, out.with_name(f"{out.name}-data")])
        front("prepare", text, "--tokenizer", tokenizer, "--out", data)
        llmx("train", "--model", model, "--data", data, "--out", out, "-x", 2, "-v", 0, *GENTLY)
    elif step == "resume":
        steps = max(int(path.name.removeprefix("DONE_")) for path in model.glob("DONE_*"))
        llmx("train", "--resume", model, "-x", steps + 1, "--threads", 1)
        return model
    else:
        out = out.with_suffix({"hf": "", "llmx": ".safetensors", "llmc": ".bin", "gguf": ".gguf"}[step])
        llmx("convert", model, out, "--to", step)
    return out


def gguf_settings(model, out):
    """All that comes before the list of tensors. test_model_settings.py shows what llama.cpp makes of it."""
    settings, found, _ = take_step("gguf", model, out, None).read_bytes().partition(b"token_embd.weight")
    assert found
    return settings


@pytest.mark.parametrize("seed", seeds(8))
def test_model_comes_through_any_chain_as_it_went_in(seed, tmp_path):
    chooser = random.Random(seed)
    model = tmp_path / "start"
    model_type = write_model_folder(chooser, model)
    (tmp_path / "text.txt").write_text(corpus(60))
    start, as_gguf = meaning_of_model(model), gguf_settings(model, tmp_path / "first")
    stops = start["generation"]["eos_token_id"]
    assert start["answer"][-1] in (stops if isinstance(stops, list) else [stops])
    rows = [{"prompt": TEXTS[0], "temperature": 0, "max_tokens": 8}]
    ours = generate_rows(model, rows, "--threads", 1)
    assert ours[0]["prompt_ids"] == start["ids"][0]
    assert ours[0]["finish"] == "end_of_text"
    assert ours[0]["ids"] == start["answer"][: len(ours[0]["ids"])]  # the tokenizer's end-of-text stops llmx too

    chain = []
    for number in range(chooser.randint(1, 5)):
        choices = ["train", "train on shards", "hf", "llmx", *["llmc"] * (model_type == "gpt2")]
        chain.append(chooser.choice(choices + ["resume"] * 3 * any(model.glob("DONE_*"))))
        model = take_step(chain[-1], model, tmp_path / f"step{number}", chooser)
        assert generate_rows(model, rows, "--threads", 1) == ours, chain
    assert meaning_of_model(take_step("hf", model, tmp_path / "end", chooser)) == start, chain
    assert gguf_settings(model, tmp_path / "last") == as_gguf, chain
